//! Every place that a block can come from, behind [`BlockSource`].
//!
//! The repairer tries them in order, the cheapest first: zeros, another place on the same disk, the
//! disk's cache, the trust domain's other disks, and last the origins. A disk file in the state
//! folder first tries to borrow the block from another, which takes no space.

mod block_source;
mod block_store;
mod borrower;
mod catalog;
mod local;
mod origin;

pub(super) use block_source::{BlockSource, Supply, WantedBlock};
pub use block_store::BlockStore;
pub use borrower::{Loan, Loans};
pub use catalog::DiskId;
pub use local::{LocalDisk, OtherDisks};
pub(super) use origin::OriginSource;
