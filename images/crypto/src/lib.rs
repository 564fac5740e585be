//! Encrypted releases, as `docs/format.md` specifies them. No message shows a key.
//!
//! Each publish makes one random key, and encrypts its frames one by one under it. The keys of a
//! release's packs, with all else that tells of its content, are encrypted for its age recipients.

mod frames;
mod manifests;

pub use frames::{FrameKeys, FrameSealer};
pub use manifests::{Identities, KeyError, Recipient, seal};
