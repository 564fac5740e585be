//! The self-healing disk: what a drive does with a guest's requests, and how the daemon repairs it.
//! `docs/architecture.md` follows one read through all of it.
//!
//! [`verified`], [`healer`] and [`repairer`] are state machines. They take the time as an argument,
//! touch files only through [`Storage`], and leave their [`protocol`] messages in an outbox.
//! [`drive`] runs the first two in a monitor, and [`worker`] runs the third in the daemon.

pub mod config;
pub mod congestion;
pub mod drive;
pub mod healer;
pub mod os;
pub mod overlay;
pub mod page_pool;
pub mod protocol;
pub mod repairer;
pub mod space;
pub mod verified;
pub mod worker;

mod disk;
mod file_disk;
mod hashed;
mod mapped;
mod storage;
mod throttle;
mod tree;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use disk::{Buffered, Completed, Disk, DiskError, IoRequest, Op};
pub use file_disk::FileDisk;
pub use hashed::{BlockBuffer, HashedBlocks};
pub use mapped::{MAP_SLOT, MAX_LENDERS, MapEntry, MappedDisk};
pub use storage::{ImageFiles, SharedStorage, Storage, read_blocks};
pub use throttle::Throttle;
pub use tree::{Leaf, NodeCache, Tree};

/// A panic ends the process, so nothing goes on to meet a poisoned lock.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
