//! The daemon's side of one disk: it answers what readers and healers ask, from the disk itself,
//! from equal blocks elsewhere on the host, and from origins.
//!
//! [`Mender`] is a state machine. It takes the time and a seed as arguments, touches files only
//! through [`rekindle_disk::Storage`], and leaves its answers and fetches for the caller to carry.

mod catalog;
mod fetcher;
mod library;
mod link;
mod mender;
mod needed;
mod nodes;

pub use fetcher::{Fetch, FetchFailure, FetchId, MAX_ORIGINS};
pub use library::{Holder, HolderId, Holders, Library};
pub use link::{Budget, OriginLink};
pub use mender::{Asker, ClientId, Journal, Mender, MenderParts, RepairStats};
