//! Reads origins, and writes and tends repositories: in folders, buckets and registries.
//!
//! An [`Origin`] moves bytes and verifies nothing: its caller checks them against a signed release.
//! A [`Repository`] stores what it is given, in an order that keeps readers safe, and signs nothing.
//!
//! Each layer uses only those before it: `net`, `credentials`, `backend`, `origin`, `store`, `repository`.

mod address;
mod backend;
mod credentials;
mod delete;
mod error;
mod inventory;
mod mirror;
mod net;
mod options;
mod origin;
mod os;
mod packs;
mod prune;
mod repository;
mod staging;
mod store;
mod tombstone;
mod writer;

use rekindle_format::ImageName;

pub use backend::ImagePull;
pub use credentials::{Credentials, RegistryLogin, registry_login};
pub use delete::{DeleteReport, delete};
pub use error::{FetchError, OriginError, RepositoryError};
pub use inventory::{Inventory, ListedRelease};
pub use mirror::{MirrorFailure, MirrorOptions, MirrorReport, mirror};
#[doc(hidden)]
pub use net::Script;
pub use options::OriginOptions;
pub use origin::{Origin, ResponseChunk, SpoolStore};
pub use prune::{KeepReason, KeptRelease, PruneOptions, PruneReport, prune};
pub use repository::Repository;
pub use staging::{PackWriter, StagedPack};
pub use tombstone::Tombstone;
pub use writer::ImageWriter;

/// What a long call is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity<'a> {
    /// Another writer is at work on this image.
    Waiting(&'a ImageName),
    /// In bytes of the release's packs.
    Copying { name: &'a ImageName, version: u64, done: u64, total: u64 },
    /// The same.
    Verifying { name: &'a ImageName, version: u64, done: u64, total: u64 },
}
