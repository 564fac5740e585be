//! The publisher's side: a disk, a folder, a container image, a snapshot or a patch in, a signed release out.
//! Every call blocks.

pub mod container;
pub mod ext4;
pub mod patch;
pub mod shuffle_plan;

mod attestable;
mod boot;
mod channel;
mod contents;
mod cosign;
mod cpio;
mod dictionary;
mod error;
mod key_finder;
mod keys;
mod output_file;
mod packs;
mod profile;
mod publish;
mod signer;
mod snapshot;
mod source;
mod stream;
mod watch;

use std::time::{SystemTime, UNIX_EPOCH};

pub use boot::BootOptions;
pub use channel::{PromoteOptions, PromoteReport, promote};
pub use contents::PATCH_MAGIC;
pub use cosign::{SignOptions, SignReport, sign};
pub use error::BuildError;
pub use keys::{KeygenReport, keygen, read_secret_key};
pub use output_file::OutputFile;
pub use publish::{Progress, PublishOptions, PublishReport, publish};
pub use signer::Signer;
pub use source::{FreeBlocks, data_blocks};

fn has_expired(expires: Option<u64>) -> bool {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    expires.is_some_and(|expires| expires <= now)
}
