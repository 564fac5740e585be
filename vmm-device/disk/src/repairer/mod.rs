//! The repair of one disk: it answers the requests of verified disks and healers, from the disk itself,
//! from equal blocks elsewhere on the host, and from origins.
//!
//! [`Repairer`] is a state machine. It takes the time and a seed as arguments, touches files only
//! through [`crate::Storage`], and leaves its answers and fetches for the caller to carry.

mod arrival;
mod blocks;
mod fetcher;
mod job;
mod machine;
mod needed_filter;
mod nodes;
mod prefetch;
mod source;
mod tree_files;
mod unpacker;

pub use fetcher::{Fetch, FetchFailure, FetchId, MAX_ORIGINS};
pub use job::{ClientId, Requester};
pub use machine::{Journal, Repairer, RepairerParts};
pub use nodes::{FindRelatives, FrameCipher};
pub use source::{BlockStore, DiskId, Loan, Loans, LocalDisk, OtherDisks};
pub use tree_files::TreeFiles;
