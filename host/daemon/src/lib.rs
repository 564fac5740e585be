//! The daemon: it alone admits releases, talks to origins and writes disk files.
//!
//! One thread accepts connections, and a short-lived one admits each. A connection then goes to the
//! worker thread of its disk, so that a fault on one disk holds up no other. Fetches run on a small
//! async runtime. Daemons that share a state folder coordinate by file locks.

mod admission;
mod config;
mod disk_file;
mod holders;
mod host;
mod impatient;
mod journal;
mod listener;
mod origins;
mod state;
mod worker;

pub use config::Config;
pub use listener::Daemon;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
