//! All that a repository holds of one image. Taken without the lock it may be a moment old, but a
//! file that cannot be read or understood is an error, never a gap.

use std::collections::BTreeMap;

use rekindle_format::{Base, ChannelName, Digest, ImageName, Labels, Packs, layout};
use serde::Serialize;

use crate::Repository;
use crate::error::Result;

#[derive(Clone, Debug, Serialize)]
pub struct Inventory {
    pub name: ImageName,
    /// The version that each points to.
    pub channels: BTreeMap<ChannelName, u64>,
    /// Oldest first.
    pub releases: Vec<ListedRelease>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ListedRelease {
    pub version: u64,
    /// The id of the signed manifest.
    pub release: Digest,
    /// In hexadecimal.
    pub signers: Vec<String>,
    pub min_version: u64,
    pub expires: Option<u64>,
    pub base: Option<Base>,
    /// The release whose packs it shares.
    pub parent: Option<Base>,
    pub labels: Labels,
    pub encrypted: bool,
    /// Of its disk, if it has one and is not encrypted.
    pub root_hash: Option<Digest>,
    pub size: Option<u64>,
    pub packed_bytes: u64,
    /// Of those of its packs that came with it.
    pub added_bytes: u64,
    pub channels: Vec<ChannelName>,
    pub pinned: bool,
    /// When the last channel or pin let go of it, in seconds since 1970, if that is known.
    pub retired: Option<u64>,
    #[serde(skip)]
    pub(crate) packs: Packs,
}

impl Repository {
    pub fn inventory(&self, name: &ImageName) -> Result<Inventory> {
        // Channels first: a release is there before a channel points to it.
        let channels = self.channels(name)?.into_iter();
        let channels: BTreeMap<_, _> = channels.map(|(_, at)| (at.channel, at.version)).collect();
        let pins = self.numbers(&layout::pins(name))?;
        let mut releases = Vec::new();
        for version in self.versions(name)? {
            let Some((signed, manifest)) = self.release(name, version)? else { continue };
            let pointing = channels.iter().filter(|(_, target)| **target == version);
            let channels: Vec<_> = pointing.map(|(channel, _)| channel.clone()).collect();
            let pinned = pins.contains(&version);
            let is_in_use = pinned || !channels.is_empty();
            let disk = manifest.main_stream();
            releases.push(ListedRelease {
                version,
                release: signed.id(),
                signers: signed.signers().iter().map(ToString::to_string).collect(),
                min_version: manifest.min_version,
                expires: manifest.expires,
                root_hash: disk.map(|disk| disk.root_hash),
                size: disk.map(|disk| disk.size),
                packed_bytes: manifest.packs.total_size(),
                added_bytes: manifest.added_bytes(),
                encrypted: manifest.sealed.is_some(),
                channels,
                pinned,
                retired: if is_in_use { None } else { self.retired(name, version)? },
                base: manifest.base,
                parent: manifest.parent.map(|parent| parent.release),
                labels: manifest.labels,
                packs: manifest.packs,
            });
        }
        Ok(Inventory { name: name.clone(), channels, releases })
    }
}
