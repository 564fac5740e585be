//! What a checkpoint is told, and the keys that it and any other publisher are given.

use std::path::{Path, PathBuf};

use rekindle_build::{BuildError, FreeBlocks, PublishOptions, Signer, read_secret_key};
use rekindle_crypto::Recipient;
use rekindle_disk::config::text_file;
use rekindle_disk::protocol::Refusal;
use rekindle_format::{ChannelName, ImageName, Labels, PublicKey};
use rekindle_repo::OriginOptions;
use serde::Deserialize;

use crate::name::Name;

/// The fields are flags of `rekindle checkpoint`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CheckpointBody {
    pub name: ImageName,
    pub key: PathBuf,
    pub sign_command: Option<String>,
    pub repo: PathBuf,
    #[serde(default)]
    pub ca_certs: Vec<PathBuf>,
    #[serde(default)]
    pub channel: ChannelName,
    #[serde(default)]
    pub labels: Labels,
    #[serde(default)]
    pub encrypt_to: Vec<String>,
    #[serde(default)]
    pub plaintext: bool,
    #[serde(default)]
    pub stop: bool,
}

impl CheckpointBody {
    pub(super) fn options(&self, vm: &Name) -> Result<PublishOptions, Refusal> {
        if self.plaintext && !self.encrypt_to.is_empty() {
            return Err(Refusal::failed("--plaintext does not go with --encrypt-to"));
        }
        self.labels.check().map_err(Refusal::failed)?;
        Ok(PublishOptions {
            access: OriginOptions { ca_certs: self.ca_certs.clone(), credentials: None },
            channel: self.channel.clone(),
            free_blocks: FreeBlocks::Keep,
            labels: self.labels.clone(),
            recipients: read_recipients(&self.encrypt_to).map_err(Refusal::failed)?,
            plaintext: self.plaintext,
            ..PublishOptions::new(vm.as_str(), &self.repo, self.name.clone())
        })
    }
}

/// With a `command`, `key` is the public one.
pub fn read_signer(key: &Path, command: Option<String>) -> Result<Signer, Refusal> {
    Ok(match command {
        Some(line) => Signer::Command { line, key: read_public_key(key)? },
        None => Signer::Key(read_secret_key(key).map_err(Refusal::failed)?),
    })
}

pub fn read_public_key(path: &Path) -> Result<PublicKey, Refusal> {
    text_file::read(path)
        .and_then(|text| PublicKey::from_pem(text.as_bytes()).map_err(|why| why.to_string()))
        .map_err(|why| Refusal::failed(format!("cannot use the key {path:?}: {why}")))
}

/// The error does not quote a text, which may be a secret key that was given by mistake.
pub fn read_recipients(texts: &[String]) -> Result<Vec<Recipient>, String> {
    let parse = |(number, text): (usize, &String)| {
        text.parse().map_err(|why| format!("recipient {number} of --encrypt-to is refused: {why}"))
    };
    (1..).zip(texts).map(parse).collect()
}

pub fn refusal_of(error: BuildError) -> Refusal {
    if error.is_about_trust() { Refusal::trust(error) } else { Refusal::failed(error) }
}
