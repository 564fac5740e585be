//! The daemon's side of one disk: it answers what readers and healers ask, from the disk itself,
//! from equal blocks elsewhere on the host, and from origins.
//!
//! [`Repairer`] is a state machine. It takes the time and a seed as arguments, touches files only
//! through [`crate::Storage`], and leaves its answers and fetches for the caller to carry.

mod arrival;
mod block_store;
mod blocks;
mod catalog;
mod fetcher;
mod machine;
mod needed;
mod nodes;
mod prefetch;
mod unpacker;

pub use block_store::{BlockStore, DiskId, LocalDisk, OtherDisks};
pub use fetcher::{Fetch, FetchFailure, FetchId, MAX_ORIGINS};
pub use machine::{ClientId, Journal, Repairer, RepairerParts, Requester};
