//! What a daemon is doing: the report of `rekindle status`, and the source of its metrics.

use std::path::PathBuf;

use rekindle_format::ImageName;
use serde::{Deserialize, Serialize};

use crate::Traffic;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostStatus {
    /// The releases that the host knows.
    pub images: Vec<ImageStatus>,
    /// The disk files that are in use.
    pub disks: Vec<DiskStatus>,
    pub warming: Vec<WarmStatus>,
    pub grants: Vec<Grant>,
    pub cache: CacheStatus,
    pub origins: Vec<OriginStatus>,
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
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskStatus {
    #[serde(flatten)]
    pub release: ReleaseName,
    pub disk: PathBuf,
    /// The process of each drive on it.
    pub drives: Vec<i32>,
    /// What its healer last reported, if one has.
    pub healing: Option<HealingPass>,
    pub traffic: Traffic,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WarmStatus {
    #[serde(flatten)]
    pub release: ReleaseName,
    /// Why it failed; `None` while it is queued or under way.
    pub error: Option<String>,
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
    pub traffic: Traffic,
}
