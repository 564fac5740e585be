//! Every place that a block can come from, behind [`BlockSource`].
//!
//! The repairer tries them in order, the cheapest first: zeros, another place on the same disk, the
//! disk's cache, the trust domain's other disks, and last the origins.

mod block_source;
mod block_store;
mod catalog;
mod local;
mod origin;

pub(super) use block_source::{BlockSource, Supply, WantedBlock};
pub use block_store::BlockStore;
pub use catalog::DiskId;
pub use local::{LocalDisk, OtherDisks};
pub(super) use origin::OriginSource;
