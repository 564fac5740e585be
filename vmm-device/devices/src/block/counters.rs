//! What a block device has done, for any thread to read.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub(super) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }
}

#[derive(Debug, Default)]
pub struct Counters {
    pub reads: Counter,
    pub read_bytes: Counter,
    pub writes: Counter,
    pub written_bytes: Counter,
    /// Discard and write-zeroes requests.
    pub zeroings: Counter,
    pub flushes: Counter,
    /// Sound requests that the disk could not carry out.
    pub failed: Counter,
    /// Requests that never reached the disk, and broken rings.
    pub invalid: Counter,
}
