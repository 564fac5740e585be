//! Keeps an overlay within its quota, and has the cache give way to it.

use std::io::{self, ErrorKind};

use rekindle_format::BLOCK_BYTES;

use super::{Usage, no_space};
use crate::Storage;

/// Others write to the same file system, so it is looked at again after this much.
const LOOK_EVERY: u64 = 4 << 20;
/// With a write to all the blocks of one group.
const MOST_AT_ONCE: u64 = LOOK_EVERY + (16 << 20);

/// The file system under an overlay.
pub trait Volume: Send {
    fn usage(&self) -> io::Result<Usage>;

    /// Has the cache give way until there is `room`. False if it has freed nothing.
    fn make_room(&mut self, room: u64) -> bool;
}

pub struct Quota {
    volume: Box<dyn Volume>,
    limit: u64,
    /// The host has no quota, so the overlay gets its share.
    is_shared: bool,
    allowance: u64,
}

impl Quota {
    /// The drive's own quota holds where it is lower than the host's.
    pub fn new(volume: Box<dyn Volume>, host: Option<u64>, drive: Option<u64>) -> Self {
        let limit = host.into_iter().chain(drive).min().unwrap_or(u64::MAX);
        Self { volume, limit, is_shared: host.is_none(), allowance: 0 }
    }

    /// The most that an overlay which takes `used` bytes asks of [`Volume::make_room`].
    pub fn most_room(used: u64) -> u64 {
        MOST_AT_ONCE + Usage::room_for_share(used.saturating_add(MOST_AT_ONCE))
    }

    /// Call before a write to the overlay's `file`.
    pub fn approve(&mut self, file: &dyn Storage, offset: u64, len: u64) -> io::Result<()> {
        let cost = len.next_multiple_of(BLOCK_BYTES);
        if self.allowance < cost {
            let mut left = self.left(cost);
            // Overwriting takes no more space, so a guest at its quota can still work.
            if left.is_err() && file.is_allocated(offset, len) {
                return Ok(());
            }
            while left.as_ref().is_err_and(|error| error.kind() == ErrorKind::StorageFull)
                && self.make_room(cost + LOOK_EVERY)?
            {
                left = self.left(cost);
            }
            self.allowance = (left? / 2).min(LOOK_EVERY).max(cost);
        }
        self.allowance -= cost;
        Ok(())
    }

    /// At least `needed`.
    fn left(&self, needed: u64) -> io::Result<u64> {
        let usage = self.volume.usage()?;
        let within_quota = self.limit.saturating_sub(usage.used);
        if within_quota < needed {
            let why = format!("the overlay has reached its quota of {} KiB", self.limit >> 10);
            return Err(io::Error::new(ErrorKind::QuotaExceeded, why));
        }
        if usage.room < needed {
            return Err(no_space());
        }
        let within_share = usage.share().saturating_sub(usage.used);
        if self.is_shared && within_share < needed {
            let why =
                "No space left on device, but for the share of other guests; see overlay_quota";
            return Err(io::Error::new(ErrorKind::StorageFull, why));
        }
        Ok(within_quota.min(if self.is_shared { within_share } else { usage.room }))
    }

    fn make_room(&mut self, bytes: u64) -> io::Result<bool> {
        let used = self.volume.usage()?.used + bytes;
        let for_others = if self.is_shared { Usage::room_for_share(used) } else { 0 };
        Ok(self.volume.make_room(bytes + for_others))
    }
}
