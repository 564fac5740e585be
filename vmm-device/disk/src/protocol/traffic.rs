//! Counts of repaired blocks and fetched bytes.

use serde::{Deserialize, Serialize};

/// What the daemon has done for a disk, while it has had clients without a break.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub fetched_blocks: u64,
    pub copied_blocks: u64,
    pub zeroed_blocks: u64,
    pub fetched_bytes: u64,
    pub requests: u64,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.fetched_blocks += other.fetched_blocks;
        self.copied_blocks += other.copied_blocks;
        self.zeroed_blocks += other.zeroed_blocks;
        self.fetched_bytes += other.fetched_bytes;
        self.requests += other.requests;
    }
}
