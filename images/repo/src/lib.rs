//! Reads origins, and writes and tends repositories: in folders, buckets and registries.
//!
//! An [`Origin`] moves bytes and verifies nothing: its caller checks them against a signed release.
//! A [`Repository`] stores what it is given, in an order that keeps readers safe, and signs nothing.

mod credentials;
mod error;
mod inventory;
mod mirror;
mod net;
mod origin;
mod prune;
mod repository;
mod staging;
mod store;
mod writer;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use rekindle_format::ImageName;

pub use credentials::{Credentials, RegistryLogin, registry_login};
pub use error::RepositoryError;
pub use inventory::{Inventory, ListedRelease};
pub use mirror::{MirrorReport, mirror};
#[doc(hidden)]
pub use net::Script;
pub use origin::registry::pull::ImagePull;
pub use origin::{Arrival, FetchError, Origin, OriginError, OriginOptions, SpoolStore};
pub use prune::{Keep, Kept, PruneOptions, PruneReport, prune};
pub use repository::Repository;
pub use staging::{PackWriter, StagedPack};
pub use writer::ImageWriter;

/// What a long call is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity<'a> {
    /// Another writer is at work on this image.
    Waiting(&'a ImageName),
    /// In bytes of the release's packs.
    Copying { name: &'a ImageName, version: u64, done: u64, total: u64 },
}

/// Does not wait, even for a FIFO.
fn open(path: &Path) -> std::io::Result<File> {
    let flags = rustix::fs::OFlags::NONBLOCK.bits().cast_signed();
    File::options().read(true).custom_flags(flags).open(path)
}

/// Where large temporary files go: not `/tmp`, which often lives in memory.
fn scratch_folder() -> PathBuf {
    std::env::var_os("TMPDIR").map_or_else(|| "/var/tmp".into(), PathBuf::from)
}

/// No lock here guards anything that a panic could leave half-changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Seconds since 1970, UTC.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
