//! Reads origins and writes repositories.
//!
//! An [`Origin`] moves bytes and verifies nothing: its caller checks them against a signed release.
//! A [`Repository`] stores what it is given, in an order that keeps readers safe, and signs nothing.

mod credentials;
mod origin;
mod writer;

pub use credentials::Credentials;
pub use origin::{FetchError, Origin, OriginError, OriginOptions};
pub use writer::{ImageWriter, PackWriter, Repository, RepositoryError, StagedPack};
