//! The daemon: it alone admits releases, talks to origins and writes disk files.
//!
//! Each module uses only those above it in this list.
//!
//! - `config`: the configuration file.
//! - `state`: the state folder. Daemons that share one coordinate by file locks.
//! - `admission`: which release a request means, and whether the host may use it.
//! - `disk_file`: the file that a release is healed into.
//! - `worker`: a thread for each disk, so that a fault on one holds up no other.
//! - `background`: the work that no client waits for.
//! - `service`: the sockets, and the answer to each request.
//! - `operator`: the commands that work without a running daemon.

mod admission;
mod background;
mod config;
mod disk_file;
mod operator;
mod service;
mod state;
mod worker;

use std::time::UNIX_EPOCH;

pub use config::{Config, DomainConfig, KeyConfig, LogFormat, TpmConfig, read_identities};
pub use operator::{doctor, floors};
use rekindle_disk::lock;
pub use service::Daemon;

/// Seconds since 1970, UTC.
fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
