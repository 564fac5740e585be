//! The body of `GET /rekindle/drives/{id}`.

use rekindle_format::{BLOCK_BYTES, Digest, ImageName};
use serde::Serialize;

use crate::verified::{ReadStats, ServedFrom, StatsBySource};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DriveStatus {
    pub name: ImageName,
    pub version: u64,
    pub root_hash: Digest,
    /// Of the drive, in bytes.
    pub size: u64,
    pub healing: HealStatus,
    pub reads: ReadStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HealState {
    #[default]
    Off,
    Delayed,
    /// Another process heals this disk file.
    Standby,
    Checking,
    Healing,
    Whole,
    /// The last attempt failed; there will be another.
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct HealStatus {
    pub state: HealState,
    pub total_blocks: u64,
    pub checked_blocks: u64,
    /// Of the checked blocks, those that are still wrong.
    pub wrong_blocks: u64,
    pub repaired_blocks: u64,
    pub waiting_for: Option<String>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ReadStatus {
    pub requests: u64,
    pub failed_requests: u64,
    pub failed_because: Option<String>,
    pub waiting_requests: u64,
    pub waiting_for: Option<String>,
    pub damaged_blocks: u64,
    pub unstored_repairs: u64,
    pub unstored_because: Option<String>,
    pub sources: SourcesStatus,
}

/// Where the blocks that requests needed came from, and what was waited for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SourcesStatus {
    pub overlay: SourceStatus,
    pub zeros: SourceStatus,
    pub disk: SourceStatus,
    pub host: SourceStatus,
    pub origin: SourceStatus,
    pub tree: SourceStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SourceStatus {
    pub bytes: u64,
    pub stalls: u64,
    pub stalled_us: u64,
}

impl From<StatsBySource> for SourcesStatus {
    fn from(sources: StatsBySource) -> Self {
        let status = |source| {
            let stats = sources.get(source);
            let stalled_us = stats.stalled.as_micros() as u64;
            SourceStatus { bytes: stats.blocks * BLOCK_BYTES, stalls: stats.stalls, stalled_us }
        };
        Self {
            overlay: status(ServedFrom::Overlay),
            zeros: status(ServedFrom::Zeros),
            disk: status(ServedFrom::Disk),
            host: status(ServedFrom::Host),
            origin: status(ServedFrom::Origin),
            tree: status(ServedFrom::Tree),
        }
    }
}

impl From<ReadStats> for ReadStatus {
    fn from(stats: ReadStats) -> Self {
        Self {
            requests: stats.requests,
            failed_requests: stats.failed_requests,
            failed_because: stats.failed_because.clone(),
            waiting_requests: stats.waiting_requests,
            waiting_for: stats.waiting_for,
            damaged_blocks: stats.damaged_blocks,
            unstored_repairs: stats.unstored_repairs,
            unstored_because: stats.unstored_because,
            sources: stats.sources.into(),
        }
    }
}
