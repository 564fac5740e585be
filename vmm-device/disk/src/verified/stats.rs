//! What a drive has done, and what it has waited for.

use std::time::Duration;

/// Where a request's bytes came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServedFrom {
    Overlay,
    /// The tree says that the block is zeros.
    Zeros,
    Disk,
    /// The daemon had a copy.
    Host,
    Origin,
    /// Hash blocks from the daemon, wherever it got them.
    Tree,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SourceStats {
    pub blocks: u64,
    /// How often a request was parked for this source, and for how long in all.
    pub stalls: u64,
    pub stalled: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StatsBySource([SourceStats; ServedFrom::Tree as usize + 1]);

impl StatsBySource {
    pub fn get(&self, source: ServedFrom) -> SourceStats {
        self.0[source as usize]
    }

    pub(super) fn served(&mut self, source: ServedFrom, blocks: usize) {
        self.0[source as usize].blocks += blocks as u64;
    }

    pub(super) fn stalled(&mut self, source: ServedFrom, time: Duration) {
        self.0[source as usize].stalls += 1;
        self.0[source as usize].stalled += time;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReadStats {
    pub requests: u64,
    pub failed_requests: u64,
    /// Why the last of them failed.
    pub failed_because: Option<String>,
    /// Requests that wait for the daemon now.
    pub waiting_requests: u64,
    /// Why, if the daemon has said.
    pub waiting_for: Option<String>,
    /// Blocks that were wrong on the disk when a request needed them.
    pub damaged_blocks: u64,
    pub unstored_repairs: u64,
    pub unstored_because: Option<String>,
    pub sources: StatsBySource,
}
