//! Decides which release a name stands for, and whether this host may use it.
//!
//! Stored channels and releases are verified each time, like fetched ones. Whatever may wait for
//! the TPM leaves the async runtime, where it would hold up every fetch.

mod admitter;
mod channels;
mod fetch;
mod lookup;
mod origins;
mod tenants;

pub(crate) use self::admitter::Admitter;
pub(crate) use self::lookup::{Lookup, Release};
pub(crate) use self::origins::OriginClient;
pub(crate) use self::tenants::Tenants;
