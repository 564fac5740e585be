//! The one policy for the host's space. It knows no files, only items with a rank.
//!
//! - No consumer takes more than its [`Usage::share`], unless the operator has set a limit. That
//!   holds for the cache as a whole, and for each overlay.
//! - Room is made from the lowest [`Rank`] up. Healing and staging displace only what is idle.
//!   Guests also displace what is being healed or staged, and at last their own image's blocks.
//! - Nothing displaces the image of another running guest, or one that a kept overlay needs.
//!
//! Taking blocks from a file is safe at any time, since every read is verified.

mod account;
mod cache;
mod quota;

use std::io::{self, ErrorKind};
use std::time::SystemTime;

pub use self::account::Account;
pub use self::cache::Cache;
pub use self::quota::{Quota, Volume};

/// What one consumer takes, and what its file system has above the space that is kept free.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub used: u64,
    pub room: u64,
}

impl Usage {
    /// Three quarters of what it could take. So however many grow without bound, some is left for
    /// the others; switches share their buffers in the same way.
    pub fn share(self) -> u64 {
        self.used.saturating_add(self.room) / 4 * 3
    }

    /// What the cache may take under any limit.
    fn most(self) -> u64 {
        self.used.saturating_add(self.room) / 16 * 15
    }

    /// The room that makes `used` bytes a share.
    fn room_for_share(used: u64) -> u64 {
        used.div_ceil(3)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// A running guest waits for it, or soon will.
    Guest,
    /// Healing and staging.
    Background,
}

/// Where a write lands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// It counts against the cache's limit.
    Cache,
    /// It only shares the cache's file system, as an overlay or a named disk file may.
    Beside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// Of no use to anybody.
    Garbage,
    Idle,
    /// In use, but by no guest.
    Background,
    Running,
    /// A kept overlay needs it.
    Retained,
}

/// Something in the cache that goes as a whole.
pub trait Item: Send + Sync {
    fn rank(&self) -> Rank;

    fn last_used(&self) -> Option<SystemTime> {
        None
    }

    /// Deletes it, unless it has come into use. Returns the bytes that this freed.
    fn evict(&self) -> u64;

    /// Takes about `bytes` out of it while it is in use. Returns the bytes that this freed.
    fn trim(&self, _bytes: u64) -> u64 {
        0
    }
}

/// The cache's files, in whatever layout.
pub trait Store: Send + Sync {
    /// Includes what other processes have stored.
    fn used(&self) -> u64;

    /// About [`Store::used`] or more, if that is known and would take long to measure.
    fn estimate(&self) -> Option<u64> {
        None
    }

    /// As [`Usage::room`].
    fn room(&self) -> u64;

    /// Of items that were last used at the same time, the earlier one goes first. `limit` is the
    /// cache's, by which an index may be judged too large.
    fn items(&self, limit: u64) -> Vec<Box<dyn Item>>;
}

fn no_space() -> io::Error {
    io::Error::new(ErrorKind::StorageFull, "No space left on device, but for what is kept free")
}
