//! The protocol's rare messages, which are JSON so that fields can be added.

use std::path::PathBuf;

use rekindle_format::{Base, Boot, Digest, ImageName, ImageRef, Process, ReleaseKind};
use serde::{Deserialize, Serialize};

use crate::config::Period;
use crate::protocol::{
    DiskStatus, Grant, HostStatus, ReleaseInfo, ReleaseName, StagingStatus, Traffic,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Control {
    /// Binds the connection to one release, for as long as it lasts.
    Open(OpenRequest),
    /// Comes with two read-only descriptors: the disk file and the hash tree. Those of its
    /// `lenders` follow, and then the link to the pool.
    Opened(Opened),
    /// The disk file has borrowed from more files. Comes with a descriptor for each slot.
    Lenders {
        slots: Vec<u32>,
    },
    Refused(Refusal),
    GetTraffic,
    Traffic(Traffic),
    /// The answer is `Done`, with a read-only descriptor if the host has kept the release's.
    GetBootFiles(OpenRequest),
    /// Comes with a sealed memory file. The answer is `Done`.
    KeepBootFiles(OpenRequest),
    Done,
    /// Comes with a kept overlay's descriptor, and has the host retain the release for as long as
    /// that file exists. The answer is `Done`.
    KeepOverlay {
        release: OpenRequest,
        /// As the client sees it.
        path: PathBuf,
    },
    /// The answer is `Done`, with a nameless file for a throw-away overlay.
    GetScratchFile,
    /// Comes with an overlay's descriptor. Has the cache give way until there is so much room, if
    /// it is on the same file system. The answer is `Freed`.
    MakeRoom {
        bytes: u64,
    },
    Freed {
        bytes: u64,
    },
    Inspect(OpenRequest),
    Release(Box<ReleaseInfo>),
    GetManifest(OpenRequest),
    /// The release's file, with its signatures.
    Manifest {
        text: String,
    },
    /// Has the daemon heal a release by itself. The answer is `Staging`, with that one job.
    Stage(OpenRequest),
    GetStaging,
    Staging {
        jobs: Vec<StagingStatus>,
    },
    // The operator's: each is the only request of its connection.
    GetStatus,
    Status(HostStatus),
    Reload,
    Reloaded(Reloaded),
    Remove(Removal),
    Removed(Removed),
    /// The answer is the same message.
    Grant(Grant),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reloaded {
    /// The settings that have changed, and that a running daemon cannot take up.
    pub needs_restart: Vec<String>,
    /// The disks whose drives run what would no longer start.
    pub revoked: Vec<DiskStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    pub name: ImageName,
    /// By default, every version.
    pub version: Option<u64>,
    pub domain: Option<String>,
    /// Even if a kept overlay needs it.
    #[serde(default)]
    pub force: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removed {
    pub versions: Vec<u64>,
    pub freed_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// To boot or heal: the floor and the expiry apply, and the floor rises.
    Start,
    /// To look at the disk: they apply, nothing rises, and the disk is not written.
    Check,
    /// To fetch ahead of need: they apply, and the floor does not rise.
    Stage,
    /// To go on with what was admitted earlier, or to get data out of an overlay: neither applies.
    Continue,
    /// To compare a file with the tree: neither applies, and no disk is written.
    Identify,
}

impl Purpose {
    pub fn writes_disk(self) -> bool {
        !matches!(self, Self::Check | Self::Identify)
    }

    /// Whether the floor, the expiry and the deny-list apply.
    pub fn is_new(self) -> bool {
        !matches!(self, Self::Continue | Self::Identify)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenRequest {
    pub image: ImageRef,
    pub purpose: Purpose,
    pub domain: Option<String>,
    pub origins: Vec<String>,
    pub disk: Option<PathBuf>,
    /// Take that file whatever it holds.
    #[serde(default)]
    pub overwrite: bool,
    /// Refuse, before anything is changed, a release with other content.
    pub root_hash: Option<Digest>,
    /// Ask the origins where the channel points, even if that is known.
    pub fresh: bool,
    /// How long to wait for an origin that is away.
    #[serde(rename = "patience")]
    pub timeout: Period,
    /// The connection serves a guest, and is listed in the status.
    #[serde(default)]
    pub is_drive: bool,
    /// One of the release's streams, in place of its disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream: Option<String>,
    /// The client may never need the whole image, so its updates need not be staged.
    #[serde(default)]
    pub is_lazy: bool,
    /// The client can read a disk file through its map. For another, the daemon copies the blocks.
    #[serde(default)]
    pub takes_lenders: bool,
    /// The client can read from the pool. Only a drive gets to.
    #[serde(default)]
    pub takes_pool: bool,
}

impl OpenRequest {
    /// With the daemon's own origins and disk file, and no wait for an origin that is away.
    pub fn new(image: ImageRef, purpose: Purpose) -> Self {
        Self {
            image,
            purpose,
            domain: None,
            origins: Vec::new(),
            disk: None,
            overwrite: false,
            root_hash: None,
            fresh: false,
            timeout: Period::seconds(0),
            is_drive: false,
            stream: None,
            is_lazy: true,
            takes_lenders: true,
            takes_pool: false,
        }
    }

    /// Whether it comes from a drive that is running, and has lost its daemon.
    pub fn is_reconnection(&self) -> bool {
        self.purpose == Purpose::Continue && self.is_drive && self.root_hash.is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opened {
    pub name: ImageName,
    pub version: u64,
    /// The id of its manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<Digest>,
    pub domain: String,
    pub size: u64,
    pub root_hash: Digest,
    pub disk: PathBuf,
    /// What the release says to run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<Box<Boot>>,
    #[serde(default, skip_serializing_if = "OverlayLimits::is_default")]
    pub overlay_limits: OverlayLimits,
    #[serde(default)]
    pub kind: ReleaseKind,
    /// The names of all of the release's.
    #[serde(default)]
    pub streams: Vec<String>,
    /// Those of them that a drive can be opened on, with their root hashes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<(String, Digest)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<rekindle_format::Ancestor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Base>,
    /// The slots of the disk file's map and lenders, as [`crate::MappedDisk`] numbers them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lenders: Vec<u32>,
    #[serde(default)]
    pub has_pool: bool,
}

impl Opened {
    pub fn expect(&self, kind: ReleaseKind) -> Result<(), Refusal> {
        let why = || format!("{}:{} is a {}, not a {kind}", self.name, self.version, self.kind);
        (self.kind == kind).then_some(()).ok_or_else(|| Refusal::failed(why()))
    }

    pub fn release_name(&self) -> ReleaseName {
        ReleaseName { domain: self.domain.clone(), name: self.name.clone(), version: self.version }
    }
}

/// The host's limits on overlays, in bytes, which a client keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OverlayLimits {
    pub quota: Option<u64>,
    pub keep_free: Option<u64>,
}

impl OverlayLimits {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    /// A signature, the floor or the expiry.
    Trust,
    #[serde(other)]
    Failed,
}

/// Why an image could not be used, in one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

impl Refusal {
    pub fn failed(message: impl ToString) -> Self {
        Self { kind: RefusalKind::Failed, message: message.to_string() }
    }

    pub fn trust(message: impl ToString) -> Self {
        Self { kind: RefusalKind::Trust, message: message.to_string() }
    }

    /// Says what the refusal is about.
    pub fn about(self, subject: impl std::fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    pub fn exit_status(&self) -> u8 {
        match self.kind {
            RefusalKind::Trust => 4,
            RefusalKind::Failed => 1,
        }
    }
}
