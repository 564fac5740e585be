//! The daemon: it alone admits releases, talks to origins and writes disk files.
//!
//! One thread accepts connections, and a short-lived one admits each. A connection then goes to the
//! worker thread of its disk, so that a fault on one disk holds up no other. Fetches run on a small
//! async runtime. Daemons that share a state folder coordinate by file locks.

mod admission;
mod assignment;
mod boot_files;
mod cache;
mod config;
mod daemon;
mod disk_file;
mod grants;
mod host;
mod housekeeping;
mod images;
mod journal;
mod kept_overlays;
mod known_disks;
mod listener;
mod locks;
mod metrics;
mod origins;
mod ownership;
mod reload;
mod retention;
mod staging;
mod state;
mod state_file;
mod state_path;
mod status;
mod tenants;
mod watchlist;
mod worker;

pub mod doctor;
pub mod floors;

use std::time::{SystemTime, UNIX_EPOCH};

pub use config::{Config, DomainConfig, KeyConfig, LogFormat, TpmConfig};
pub use daemon::Daemon;
use rekindle_disk::lock;

/// Seconds since 1970, UTC.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
