//! The pool: blocks that the daemon has verified, in sealed memory that drives map and cannot change.
//!
//! A drive copies from the pool without hashing. It reports the blocks that it had to hash, and the
//! daemon verifies and adds those that are read again. No read ever waits for the pool, so everything
//! works without it.
//!
//! | In the daemon | Between them | In a drive |
//! | --- | --- | --- |
//! | [`PagePool`] has the limit, and a `PooledImage` for each disk file | [`Segment`]s, which are memory files | `PoolView` has the segments that are mapped |
//! | A [`Filler`] thread verifies blocks | A `Link` for each drive | `PoolClient` keeps it up to date |

mod client;
mod filler;
mod image;
mod link;
mod mirror;
mod page_cache;
mod probe;
mod segment;
mod store;
mod view;

pub(crate) use client::PoolClient;
pub use filler::{Filler, Membership};
pub use image::ImageKey;
pub use mirror::PoolSource;
pub use probe::{try_minor_faults, try_sealing};
pub use segment::Segment;
pub use store::PagePool;
pub(crate) use view::PoolView;
