//! Keys, and who signs with them.

mod cosign;
mod key_finder;
mod keys;
mod signer;

pub use cosign::{SignOptions, SignReport, sign};
pub(crate) use key_finder::KeyFinder;
pub use keys::{KeygenReport, keygen, read_secret_key};
pub use signer::Signer;
