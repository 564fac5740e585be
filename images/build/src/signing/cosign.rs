//! Adds a signature to a release and to its channels, so that hosts can move from one key to another.

use std::path::PathBuf;

use rekindle_format::{ChannelName, Digest, ImageName, PublicKey};
use rekindle_repo::{OriginOptions, Repository};
use serde::Serialize;

use crate::{BuildError, Signer};

#[derive(Clone, Debug)]
pub struct SignOptions {
    /// A folder, or an `s3://` or `oci://` URL.
    pub repo: PathBuf,
    pub access: OriginOptions,
    pub name: ImageName,
    pub version: u64,
    /// Only what one of these has signed is signed again: a repository may hold anything.
    pub trust: Vec<PublicKey>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SignReport {
    pub name: ImageName,
    pub version: u64,
    /// The id of the signed manifest.
    pub release: Digest,
    /// Those that point to it, and now carry the signature too.
    pub channels: Vec<ChannelName>,
    /// False if all had it already.
    pub changed: bool,
    /// Lines for the user.
    pub warnings: Vec<String>,
}

pub fn sign(options: &SignOptions, signer: &Signer) -> Result<SignReport, BuildError> {
    let SignOptions { repo, access, name, version, trust } = options.clone();
    let repository = Repository::new(repo, &access)?;
    let refuse = |why: String| BuildError::Cosign { name: name.clone(), version, why };
    let missing = || refuse(format!("{repository} has no such release"));
    // Taking the lock creates folders, which a mistyped name should not leave behind.
    repository.release(&name, version)?.ok_or_else(missing)?;
    let writer = repository.lock(&name, || {})?;
    let (release, manifest) = writer.release(version)?.ok_or_else(missing)?;
    let is_trusted = |signers: Vec<PublicKey>| {
        signers.iter().any(|key| trust.contains(key) || *key == signer.public())
    };
    if !is_trusted(release.signers()) {
        return Err(refuse("no key of --trust has signed it".to_owned()));
    }

    let mut changed = !signer.has_signed(&release);
    if changed {
        writer.set_signatures(&release, (&signer.cosign(&release)?, &manifest))?;
    }
    let mut channels = Vec::new();
    let mut warnings = Vec::new();
    for old in repository.channels(&name)?.iter().filter(|(_, to)| to.release == release.id()) {
        let (signed, channel) = old;
        if !is_trusted(signed.signers()) {
            warnings.push(format!("no key of --trust has signed {name}:{}", channel.channel));
            continue;
        }
        if !signer.has_signed(signed) {
            writer.set_channel(Some(old), (&signer.cosign(signed)?, channel))?;
            changed = true;
        }
        channels.push(channel.channel.clone());
    }
    Ok(SignReport { name, version, release: release.id(), channels, changed, warnings })
}
