//! File locks that are never waited for without end, since their holder may have been stopped.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

const RETRY_AFTER: Duration = Duration::from_millis(2);

/// False if another holds it for all of `wait`. Where there are no locks, nobody can hold one.
pub fn lock_within(file: &File, wait: Duration) -> bool {
    let deadline = Instant::now() + wait;
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(RETRY_AFTER);
    }
    true
}
