//! The body of `GET /rekindle/drives/{id}`.

use std::time::Duration;

use rekindle_format::{BLOCK_BYTES, Digest, ImageName};
use serde::Serialize;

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
    /// Those that were found wrong and are right now, whoever asked for the repair.
    pub repaired_blocks: u64,
    pub waiting_for: Option<String>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ReadStatus {
    pub requests: u64,
    pub failed_requests: u64,
    /// Why the last of them failed.
    pub failed_because: Option<String>,
    /// Requests that wait for the daemon now.
    pub waiting_requests: u64,
    pub waiting_for: Option<String>,
    /// Blocks that were wrong on the disk when a request needed them, or that the pool restored.
    pub damaged_blocks: u64,
    pub unstored_repairs: u64,
    pub unstored_because: Option<String>,
    pub sources: SourcesStatus,
}

/// Where the blocks that requests needed came from, and what was waited for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SourcesStatus {
    pub overlay: SourceStatus,
    /// The tree says that the block is zeros.
    pub zeros: SourceStatus,
    /// Verified before, and so not hashed.
    pub pool: SourceStatus,
    pub disk: SourceStatus,
    /// The daemon had a copy.
    pub host: SourceStatus,
    pub origin: SourceStatus,
    /// Hash blocks from the daemon, wherever it got them.
    pub tree: SourceStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SourceStatus {
    pub bytes: u64,
    /// How often a request was parked for this source, and for how long in all.
    pub stalls: u64,
    pub stalled_us: u64,
}

impl SourceStatus {
    pub(crate) fn served(&mut self, blocks: usize) {
        self.bytes += blocks as u64 * BLOCK_BYTES;
    }

    pub(crate) fn stalled(&mut self, time: Duration) {
        self.stalls += 1;
        self.stalled_us += time.as_micros() as u64;
    }
}
