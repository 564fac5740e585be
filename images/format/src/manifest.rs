//! What a publisher signs: a release's manifest, and a channel.
//!
//! Readers ignore fields that they do not know. A writer that adds one that must not be ignored
//! names it in `requires`, which [`crate::Signed`] enforces.

use std::collections::BTreeMap;
use std::ops::Range;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::layout::PACK_HEADER;
use crate::snapshot::MEMORY_STREAM;
use crate::{
    Boot, BootProfile, ChannelName, Dictionary, Digest, Document, FormatError, Geometry, ImageName,
    Location, MAX_VERSION, Node, Process,
};

/// The stream that holds a release's disk.
pub const DISK_STREAM: &str = "disk";
pub const PATCH_STREAM: &str = "patch";

/// What a release is, by the streams that it has.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum ReleaseKind {
    #[default]
    Disk,
    Snapshot,
    Patch,
}

impl ReleaseKind {
    /// The stream that a host keeps in the release's disk file.
    pub fn main_stream(self) -> &'static str {
        match self {
            Self::Disk => DISK_STREAM,
            Self::Snapshot => MEMORY_STREAM,
            Self::Patch => PATCH_STREAM,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub name: ImageName,
    pub version: u64,
    pub min_version: u64,
    /// Seconds since 1970, UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Base>,
    pub streams: BTreeMap<String, Stream>,
    pub packs: Packs,
    /// What to run, if the disk was a container image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<Boot>,
}

impl Manifest {
    pub fn kind(&self) -> ReleaseKind {
        let mut kinds = [ReleaseKind::Disk, ReleaseKind::Snapshot, ReleaseKind::Patch].into_iter();
        kinds.find(|kind| self.streams.contains_key(kind.main_stream())).unwrap_or_default()
    }

    pub fn main_stream(&self) -> Option<&Stream> {
        self.streams.get(self.kind().main_stream())
    }
}

/// A release in the same repository that another cannot be used without, as a snapshot needs its disk.
#[derive(Clone, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display("{name}:{version}")]
pub struct Base {
    pub name: ImageName,
    pub version: u64,
    /// Its [`crate::Signed::id`].
    pub release: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stream {
    pub size: u64,
    pub root_hash: Digest,
    /// The root node's frame, and the digest of its index. `None` if the stream is all zeros.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index: Option<Pointer>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dictionary: Option<Pointer>,
    /// The frame of its [`BootProfile`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<Pointer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    #[serde(flatten)]
    pub location: Location,
    pub sha256: Digest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pack {
    pub sha256: Digest,
    pub size: u64,
}

/// A release's packs. Laid end to end, they are the space that a [`Location`] points into.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packs(pub Vec<Pack>);

impl Packs {
    /// The pack that holds the whole of `location`, and the range that this pack covers.
    pub fn find(&self, location: Location) -> Option<(Digest, Range<u64>)> {
        let mut start = 0_u64;
        for pack in &self.0 {
            let end = start.checked_add(pack.size)?;
            if location.offset < end {
                let inside = location.offset - start >= PACK_HEADER.len() as u64;
                return (inside && location.end() <= end).then_some((pack.sha256, start..end));
            }
            start = end;
        }
        None
    }

    pub fn total_size(&self) -> u64 {
        self.0.iter().fold(0, |total, pack| total.saturating_add(pack.size))
    }
}

impl Document for Manifest {
    const KIND: &str = "release";

    fn validate(&self) -> Result<(), FormatError> {
        let refuse = |why: &str| Err(FormatError::malformed(Self::KIND, why));
        if self.version > MAX_VERSION {
            return refuse("its version is too large");
        }
        if self.min_version > self.version {
            return refuse("its min_version is above its version");
        }
        if let Some(base) = &self.base
            && (base.version > MAX_VERSION
                || base.name == self.name && base.version >= self.version)
        {
            return refuse("its base has an impossible version");
        }
        if self.packs.total_size() >= Location::LIMIT {
            return refuse("its packs are too large");
        }
        for stream in self.streams.values() {
            let geometry = Geometry::new(stream.size)?;
            if stream.index.is_none() && stream.root_hash != geometry.zero_digest(geometry.root()) {
                return refuse("a stream that is not all zeros has no index");
            }
            let limits = [
                (stream.index, Node::MAX_FRAME_SIZE),
                (stream.dictionary, Dictionary::MAX_SIZE),
                (stream.profile, BootProfile::MAX_FRAME_SIZE),
            ];
            for (pointer, limit) in limits {
                let Some(Pointer { location, .. }) = pointer else { continue };
                if !(1..=limit).contains(&(location.length as usize)) {
                    return refuse("an index, a dictionary or a profile has an impossible length");
                }
                if self.packs.find(location).is_none() {
                    return refuse("an index, a dictionary or a profile lies outside the packs");
                }
            }
        }
        if let Some(boot) = &self.boot {
            if !self.streams.contains_key(&boot.stream) {
                return refuse("the stream of its boot files is missing");
            }
            boot.check().or_else(refuse)?;
        }
        self.process.as_ref().map_or(Ok(()), Process::validate)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Channel {
    pub name: ImageName,
    pub channel: ChannelName,
    /// Rises each time the channel is pointed, forward or back.
    pub sequence: u64,
    pub version: u64,
    /// The release's [`crate::Signed::id`].
    pub release: Digest,
}

impl Document for Channel {
    const KIND: &str = "channel";

    fn validate(&self) -> Result<(), FormatError> {
        if self.sequence.max(self.version) > MAX_VERSION {
            return Err(FormatError::malformed(Self::KIND, "a number in it is too large"));
        }
        Ok(())
    }
}
