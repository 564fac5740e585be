//! What a publisher signs: a release's manifest, and a channel.
//!
//! Readers ignore fields that they do not know. A writer that adds one that must not be ignored
//! names it in `requires`, which [`crate::Signed`] enforces.

use std::collections::{BTreeMap, BTreeSet};

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::snapshot::{DRIVE_STREAM_PREFIX, MEMORY_STREAM};
use crate::{
    Ancestor, Boot, BootProfile, ChannelName, Delta, Dictionary, Digest, Document, FormatError,
    Geometry, ImageName, Labels, Location, MAX_VERSION, Node, Packs, Pointer, Process, TAG_SIZE,
};

/// The stream that holds a release's disk.
pub const DISK_STREAM: &str = "disk";
pub const PATCH_STREAM: &str = "patch";
/// So that its size says little of an environment or of labels.
const SEALED_PADDING: usize = 1024;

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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<ParentRelease>,
    pub streams: BTreeMap<String, Stream>,
    pub packs: Packs,
    /// What to run, if the disk was a container image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<Boot>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<Ancestor>,
    /// Of an encrypted release: an age file in Base64, which [`Manifest::unseal`] takes the rest from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed: Option<String>,
    #[serde(skip)]
    pub secrets: Option<Secrets>,
}

impl Manifest {
    /// Of a release that holds nothing yet.
    pub fn new(name: ImageName, version: u64) -> Self {
        Self {
            name,
            version,
            min_version: 0,
            expires: None,
            base: None,
            parent: None,
            streams: BTreeMap::new(),
            packs: Packs::default(),
            process: None,
            boot: None,
            labels: Labels::default(),
            ancestors: Vec::new(),
            sealed: None,
            secrets: None,
        }
    }

    pub fn kind(&self) -> ReleaseKind {
        let mut kinds = [ReleaseKind::Disk, ReleaseKind::Snapshot, ReleaseKind::Patch].into_iter();
        kinds.find(|kind| self.streams.contains_key(kind.main_stream())).unwrap_or_default()
    }

    /// Of the packs that it has brought to the repository.
    pub fn added_bytes(&self) -> u64 {
        let own = self.packs.0.iter().skip(self.parent.as_ref().map_or(0, |parent| parent.packs));
        own.fold(0, |total, pack| total.saturating_add(pack.size))
    }

    pub fn main_stream(&self) -> Option<&Stream> {
        self.streams.get(self.kind().main_stream())
    }

    /// The streams that a drive can be opened on, by name.
    pub fn disks(&self) -> impl Iterator<Item = (&String, &Stream)> {
        let is_disk = |name: &str| name == DISK_STREAM || name.starts_with(DRIVE_STREAM_PREFIX);
        self.streams.iter().filter(move |(name, _)| is_disk(name))
    }
}

/// A release in the same repository. As a `base` it cannot be done without, as a snapshot needs its disk.
#[derive(Clone, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display("{name}:{version}")]
pub struct Base {
    pub name: ImageName,
    pub version: u64,
    /// Its [`crate::Signed::id`].
    pub release: Digest,
}

/// The release whose packs another shares. It may be long gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParentRelease {
    #[serde(flatten)]
    pub release: Base,
    /// So many of the packs, from the first on, are that one's.
    pub packs: usize,
    /// Of the frames in them that are used.
    pub shared_bytes: u64,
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
    /// The stream whose frames it shares.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<TreeId>,
    /// The frame of its [`Delta`] from that one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delta: Option<Pointer>,
}

impl Stream {
    pub fn zeros(geometry: &Geometry) -> Self {
        Self {
            size: geometry.size(),
            root_hash: geometry.zero_digest(geometry.root()),
            index: None,
            dictionary: None,
            profile: None,
            parent: None,
            delta: None,
        }
    }

    pub fn tree_id(&self) -> TreeId {
        let index = self.index.map_or(self.root_hash, |index| index.sha256);
        TreeId { size: self.size, root_hash: self.root_hash, index }
    }
}

/// Names a stream's hash tree together with its indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TreeId {
    pub size: u64,
    pub root_hash: Digest,
    pub index: Digest,
}

/// What an encrypted release keeps from the origin.
#[derive(Serialize, Deserialize)]
struct Hidden {
    streams: BTreeMap<String, Stream>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    process: Option<Process>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    boot: Option<Boot>,
    #[serde(default)]
    labels: Labels,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ancestors: Vec<Ancestor>,
    #[serde(flatten)]
    secrets: Secrets,
}

/// Who can read an encrypted release, and with what.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secrets {
    pub recipients: BTreeSet<String>,
    /// By the digest of the pack. One that has none is not encrypted.
    pub keys: BTreeMap<Digest, PackKey>,
}

#[derive(Clone, Copy, derive_more::Debug, PartialEq, Eq, Serialize, Deserialize)]
#[debug("PackKey")]
pub struct PackKey(#[serde(with = "hex")] pub [u8; 32]);

impl Manifest {
    /// Whether it is encrypted, and its streams are not known.
    pub fn is_sealed(&self) -> bool {
        self.sealed.is_some() && self.secrets.is_none()
    }

    /// The manifest to sign, in which all that tells of its content has passed through `encrypt`.
    pub fn seal(
        &self,
        encrypt: impl FnOnce(&[u8]) -> Result<String, FormatError>,
    ) -> Result<Self, FormatError> {
        self.check_contents()?;
        let mut public = self.clone();
        let hidden = Hidden {
            streams: std::mem::take(&mut public.streams),
            process: public.process.take(),
            boot: public.boot.take(),
            labels: std::mem::take(&mut public.labels),
            ancestors: std::mem::take(&mut public.ancestors),
            secrets: public.secrets.take().unwrap_or_default(),
        };
        let mut json = serde_json::to_vec(&hidden).map_err(Self::malformed)?;
        json.resize(json.len().next_multiple_of(SEALED_PADDING), b' ');
        public.sealed = Some(encrypt(&json)?);
        Ok(public)
    }

    /// The whole manifest, given what [`Manifest::sealed`] decrypts to.
    pub fn unseal(&self, json: &[u8]) -> Result<Self, FormatError> {
        // A parser's message would quote what it has read.
        let Hidden { streams, process, boot, labels, ancestors, secrets } =
            serde_json::from_slice(json)
                .map_err(|_| Self::malformed("its encrypted part is not understood"))?;
        let whole = Self {
            streams,
            process,
            boot,
            labels,
            ancestors,
            secrets: Some(secrets),
            ..self.clone()
        };
        whole.check_contents().map(|()| whole)
    }

    /// The key of the pack that holds `location`, if that is encrypted.
    pub fn key_at(&self, location: Location) -> Option<&PackKey> {
        self.secrets.as_ref()?.keys.get(&self.packs.find(location)?.0)
    }

    fn check_contents(&self) -> Result<(), FormatError> {
        let refuse = |why: &str| Err(Self::malformed(why));
        for stream in self.streams.values() {
            let geometry = Geometry::new(stream.size)?;
            if stream.index.is_none() && stream.root_hash != geometry.zero_digest(geometry.root()) {
                return refuse("a stream that is not all zeros has no index");
            }
            let limits = [
                (stream.index, Node::MAX_FRAME_SIZE),
                (stream.dictionary, Dictionary::MAX_SIZE),
                (stream.profile, BootProfile::MAX_FRAME_SIZE),
                (stream.delta, Delta::MAX_FRAME_SIZE),
            ];
            for (pointer, limit) in limits {
                let Some(Pointer { location, .. }) = pointer else { continue };
                let tag = self.key_at(location).map_or(0, |_| TAG_SIZE);
                if !(tag + 1..=tag + limit).contains(&(location.length as usize)) {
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
        if self.ancestors.len() > Ancestor::MAX_COUNT {
            return refuse("it is made from over 256 releases; export its disk, and publish that");
        }
        self.labels.check().or_else(refuse)?;
        self.process.as_ref().map_or(Ok(()), Process::validate)
    }

    fn malformed(why: impl ToString) -> FormatError {
        FormatError::malformed(Self::KIND, why)
    }
}

impl Document for Manifest {
    const KIND: &str = "release";
    const NEWEST_FORMAT: u32 = 2;

    fn format(&self) -> u32 {
        if self.packs.are_plain() && self.sealed.is_none() { 1 } else { 2 }
    }

    fn validate(&self) -> Result<(), FormatError> {
        let refuse = |why: &str| Err(Self::malformed(why));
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
        if self.secrets.is_some() || self.sealed.is_some() && !self.streams.is_empty() {
            return refuse("it is encrypted, and shows its streams");
        }
        self.packs.check().or_else(refuse)?;
        self.check_contents()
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
