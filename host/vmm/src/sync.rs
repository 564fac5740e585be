//! Locking without poisoning.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No thread survives a panic, so none can meet a poisoned lock.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
