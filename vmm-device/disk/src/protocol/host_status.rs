//! What a daemon is doing: the report of `rekindle status`, and the source of its metrics.

use std::path::PathBuf;

use rekindle_format::{ChannelName, Digest, ImageName};
use serde::{Deserialize, Serialize};

use crate::protocol::{HealStatus, Traffic};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostStatus {
    /// The releases that the host knows.
    pub images: Vec<ImageStatus>,
    /// The disk files that are in use.
    pub disks: Vec<DiskStatus>,
    pub staging: Vec<StagingStatus>,
    pub grants: Vec<Grant>,
    pub cache: CacheStatus,
    pub pool: PoolStatus,
    pub origins: Vec<OriginStatus>,
    pub keys: Vec<KeyStatus>,
    pub floors: FloorsStatus,
    /// Since the daemon started.
    pub totals: Totals,
}

/// One release within one trust domain.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReleaseName {
    pub domain: String,
    pub name: ImageName,
    pub version: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageStatus {
    #[serde(flatten)]
    pub release: ReleaseName,
    pub size: u64,
    /// Of its disk file in the state folder, and of its tree.
    pub stored_bytes: u64,
    /// That disk file was healed, and has not changed since.
    pub whole: bool,
    /// Seconds since 1970.
    pub last_used: Option<u64>,
    /// Of its signed manifest.
    pub id: Option<Digest>,
    /// Those from which a VM would start on it.
    pub channels: Vec<ChannelName>,
    pub expires: Option<u64>,
    /// It expires soon or has expired, and a channel or a drive needs it.
    pub expiring: bool,
    /// Why it would not start.
    pub revoked: Option<String>,
    /// Some of the kept overlays for which the host retains it.
    #[serde(default)]
    pub overlays: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskStatus {
    #[serde(flatten)]
    pub release: ReleaseName,
    /// Of its signed manifest.
    pub id: Digest,
    /// Why it would no longer start.
    pub revoked: Option<String>,
    pub disk: PathBuf,
    /// The process of each drive on it.
    pub drives: Vec<i32>,
    /// What its healer last reported, if one has.
    pub healing: Option<HealingPass>,
    pub traffic: Traffic,
}

impl DiskStatus {
    pub fn runs_revoked(&self) -> bool {
        self.revoked.is_some() && !self.drives.is_empty()
    }
}

/// `percent` is how far through the disk the pass is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "pass", rename_all = "snake_case")]
pub enum HealingPass {
    Checking { percent: u8 },
    Fetching { percent: u8 },
    Copying { percent: u8 },
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StagingState {
    Queued,
    Fetching,
    Staged,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagingStatus {
    #[serde(flatten)]
    pub release: ReleaseName,
    /// The host follows it once the release is whole.
    pub channel: Option<ChannelName>,
    /// If one was named.
    pub disk: Option<PathBuf>,
    pub state: StagingState,
    pub repaired_blocks: u64,
    /// Those that are known to be left.
    pub wrong_blocks: u64,
    pub waiting_for: Option<String>,
    pub error: Option<String>,
}

impl StagingStatus {
    pub fn queued(
        release: ReleaseName,
        channel: Option<ChannelName>,
        disk: Option<PathBuf>,
    ) -> Self {
        let (repaired_blocks, wrong_blocks, waiting_for, error) = Default::default();
        let state = StagingState::Queued;
        Self { release, channel, disk, state, repaired_blocks, wrong_blocks, waiting_for, error }
    }

    pub fn advance(&mut self, healer: &HealStatus) {
        self.state = StagingState::Fetching;
        self.repaired_blocks = healer.repaired_blocks;
        self.wrong_blocks = healer.wrong_blocks;
        self.waiting_for.clone_from(&healer.waiting_for);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyStatus {
    pub domain: String,
    /// In hexadecimal, as signatures name it.
    pub key: String,
    /// What it may sign; `None` for anything.
    pub images: Option<Vec<String>>,
    /// Seconds since 1970.
    pub expires: Option<u64>,
    /// It expires soon, or has expired.
    pub expiring: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FloorsStatus {
    pub tpm: bool,
    pub resets: u64,
    /// Why nothing can start.
    pub problem: Option<String>,
}

/// A socket of the daemon's that serves only these images.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub socket: PathBuf,
    pub images: Vec<ImageName>,
    pub domain: Option<String>,
    /// Who may connect, beside root and the daemon's own user.
    pub uid: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheStatus {
    pub used_bytes: u64,
    pub limit_bytes: Option<u64>,
    /// What its file system has above the space that is kept free.
    pub room_bytes: u64,
    pub evicted_bytes: u64,
}

/// The memory of verified blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolStatus {
    pub used_bytes: u64,
    pub limit_bytes: u64,
    pub evicted_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OriginStatus {
    /// `None` for the keys that are in no named domain.
    pub domain: Option<String>,
    pub origin: String,
    /// Why its last request got no answer, if it got none.
    pub away: Option<String>,
    pub requests: u64,
    pub failed_requests: u64,
    pub received_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub admissions: u64,
    pub refusals: u64,
    pub reloads: u64,
    pub last_reload_failed: bool,
    pub traffic: Traffic,
}
