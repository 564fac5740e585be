//! What `rekindle inspect` shows of a release.

use std::collections::BTreeMap;

use rekindle_format::{
    Ancestor, Base, Boot, Digest, ImageName, Labels, Manifest, Process, ReleaseKind, Signed,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReleaseInfo {
    pub name: ImageName,
    pub version: u64,
    /// The id of the signed manifest.
    pub release: Digest,
    pub kind: ReleaseKind,
    /// In hexadecimal.
    pub signers: Vec<String>,
    pub min_version: u64,
    pub expires: Option<u64>,
    pub labels: Labels,
    /// The release whose packs it shares.
    pub base: Option<Base>,
    /// A release that it cannot be used without.
    pub needs: Option<Base>,
    /// The releases that a VM made it from, the oldest first.
    #[serde(default)]
    pub ancestors: Vec<Ancestor>,
    /// Of its main stream.
    pub size: u64,
    pub root_hash: Option<Digest>,
    /// The size of each.
    pub streams: BTreeMap<String, u64>,
    pub packs: usize,
    /// Of all its packs.
    pub packed_bytes: u64,
    /// Of those that came with it.
    pub added_bytes: u64,
    /// Of the frames that it uses in the others.
    pub shared_bytes: u64,
    pub encrypted: bool,
    pub recipients: Vec<String>,
    pub process: Option<Process>,
    pub boot: Option<Boot>,
}

impl ReleaseInfo {
    /// `manifest` has been unsealed.
    pub fn new(signed: &Signed<Manifest>, manifest: &Manifest) -> Self {
        let main = manifest.main_stream();
        Self {
            name: manifest.name.clone(),
            version: manifest.version,
            release: signed.id(),
            kind: manifest.kind(),
            signers: signed.signers().iter().map(ToString::to_string).collect(),
            min_version: manifest.min_version,
            expires: manifest.expires,
            labels: manifest.labels.clone(),
            base: manifest.parent.as_ref().map(|parent| parent.release.clone()),
            needs: manifest.base.clone(),
            ancestors: manifest.ancestors.clone(),
            size: main.map_or(0, |stream| stream.size),
            root_hash: main.map(|stream| stream.root_hash),
            streams: manifest.streams.iter().map(|(name, it)| (name.clone(), it.size)).collect(),
            packs: manifest.packs.0.len(),
            packed_bytes: manifest.packs.total_size(),
            added_bytes: manifest.added_bytes(),
            shared_bytes: manifest.parent.as_ref().map_or(0, |parent| parent.shared_bytes),
            encrypted: manifest.sealed.is_some(),
            recipients: manifest.secrets.iter().flat_map(|it| it.recipients.clone()).collect(),
            process: manifest.process.clone(),
            boot: manifest.boot.clone(),
        }
    }
}
