//! The publisher's side: a disk, a folder, a container image, an overlay, a snapshot or a patch in, a signed
//! release out. Every call blocks.
//!
//! Start at `publish`. It has `source` turn the input into a disk (by way of [`container`] and
//! [`ext4`], if it is files), `boot` choose the kernel, `pack` hash and compress, `signing` sign, and
//! `channel` point to the result. [`patch`] builds live patches, and [`shuffle_plan`] prepares a
//! kernel for having its functions shuffled.

pub mod container;
pub mod ext4;
pub mod patch;
pub mod shuffle_plan;

mod boot;
mod channel;
mod compression;
mod error;
mod files;
mod options;
mod output_file;
mod pack;
mod publish;
mod signing;
mod source;

pub use channel::{PromoteOptions, PromoteReport, promote};
pub use error::BuildError;
pub use options::{BaseChoice, BootOptions, FreeBlocks, Progress, PublishOptions};
pub use output_file::OutputFile;
pub use publish::{
    BaseRelease, Checkpoint, PATCH_MAGIC, PublishReport, check_secrecy, publish,
    publish_checkpoint, publish_overlay,
};
pub use signing::{KeygenReport, SignOptions, SignReport, Signer, keygen, read_secret_key, sign};
pub use source::{Changes, data_blocks, unpack_disk};
