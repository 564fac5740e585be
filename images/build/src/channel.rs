//! Points channels. A channel's sequence rises whenever it is rewritten, and it is rewritten only
//! when it would say something else.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use rekindle_format::{Channel, ChannelName, Digest, ImageName, Manifest, Signed};
use rekindle_repo::{ImageWriter, OriginOptions, Repository};
use serde::Serialize;

use crate::{BuildError, Signer};

#[derive(Clone, Debug)]
pub struct PromoteOptions {
    /// A folder, or an `s3://` or `oci://` URL.
    pub repo: PathBuf,
    pub access: OriginOptions,
    pub name: ImageName,
    pub version: u64,
    pub channel: ChannelName,
}

#[derive(Clone, Debug, Serialize)]
pub struct PromoteReport {
    pub name: ImageName,
    pub version: u64,
    pub channel: ChannelName,
    pub sequence: u64,
    /// Where the channel pointed before.
    pub previous_version: Option<u64>,
    /// False if the channel pointed there already.
    pub changed: bool,
    /// Lines for the user.
    pub warnings: Vec<String>,
}

/// Points a channel to a release, forward or back.
pub fn promote(options: &PromoteOptions, key: &Signer) -> Result<PromoteReport, BuildError> {
    let PromoteOptions { repo, access, name, version, channel } = options.clone();
    let repository = Repository::new(repo, &access)?;
    let refuse = |why: String| BuildError::Promote { name: name.clone(), version, why };
    let missing = |newest: Option<&u64>| match newest {
        Some(newest) => refuse(format!("{repository} has no such version; its newest is {newest}")),
        None => refuse(format!("{repository} has no image of that name; publish one first")),
    };
    let versions = repository.versions(&name)?;
    // Taking the lock creates folders, which a mistyped name should not leave behind.
    let newest = *versions.last().ok_or_else(|| missing(None))?;
    let writer = repository.lock(&name, || {})?;
    let (release, manifest) = writer.release(version)?.ok_or_else(|| missing(Some(&newest)))?;
    let current = writer.channel(&channel)?;

    if !key.has_signed(&release) && !current.as_ref().is_some_and(|(old, _)| key.has_signed(old)) {
        let why = "this key signed neither that release nor the channel; use the image's key";
        return Err(refuse(why.to_owned()));
    }
    if has_expired(manifest.expires) {
        return Err(refuse("it has expired, so no host would start it; publish it again".into()));
    }
    let floor = writer.release(newest)?.map_or(0, |(_, newest)| newest.min_version);
    let warnings = Vec::from_iter((version < floor).then(|| {
        format!(
            "hosts that have run {name}:{newest} refuse versions below its min_version, {floor}"
        )
    }));

    let (pointed, changed) =
        point(&writer, &channel, current.as_ref(), &manifest, release.id(), key)?;
    let previous_version = current.map(|(_, old)| old.version);
    let sequence = pointed.sequence;
    Ok(PromoteReport { name, version, channel, sequence, previous_version, changed, warnings })
}

/// Returns the channel as it now is, and whether it was rewritten.
pub(crate) fn point(
    writer: &ImageWriter,
    channel: &ChannelName,
    current: Option<&(Signed<Channel>, Channel)>,
    manifest: &Manifest,
    release: Digest,
    key: &Signer,
) -> Result<(Channel, bool), BuildError> {
    if let Some((signed, old)) = current
        && old.release == release
        && key.has_signed(signed)
    {
        return Ok((old.clone(), false));
    }
    let last = match current {
        Some((_, old)) => old.sequence,
        None => writer.tombstone()?.sequence,
    };
    let new = Channel {
        name: manifest.name.clone(),
        channel: channel.clone(),
        sequence: last + 1,
        version: manifest.version,
        release,
    };
    writer.set_channel(current, (&key.sign(&new)?, &new))?;
    Ok((new, true))
}

pub(crate) fn has_expired(expires: Option<u64>) -> bool {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    expires.is_some_and(|expires| expires <= now)
}
