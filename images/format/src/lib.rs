//! The release format, as `docs/format.md` specifies it. Nothing here does I/O of its own.
//!
//! Every decoder takes untrusted bytes, and returns an error rather than panicking.

mod ancestor;
mod block_set;
mod boot;
mod delta;
mod digest;
mod error;
mod excerpts;
mod files;
mod frame;
mod geometry;
mod hash;
mod keys;
mod labels;
mod manifest;
mod names;
mod node;
mod packer;
mod packs;
mod parent;
mod process;
mod profile;
mod signed;
mod varint;

pub mod layout;
pub mod overlay;
pub mod snapshot;
pub mod verity;

pub use ancestor::Ancestor;
pub use block_set::BlockSet;
pub use boot::{BOOT_STREAM, Boot, BootFile};
pub use delta::Delta;
pub use digest::{BLOCK_BYTES, BLOCK_SIZE, Block, Digest, is_zero};
pub use error::FormatError;
pub use files::{FILES_STREAM, FileList, Permit, Revocation};
pub use frame::{Compressor, Decompressor, Dictionary};
pub use geometry::{FANOUT, Geometry, HashBlock, MAX_STREAM_SIZE, NodeId, SPAN_BYTES, Slots};
pub use hash::{HashMethod, Hasher, hash_blocks};
pub use keys::{PublicKey, SecretKey, Signature};
pub use labels::Labels;
pub use manifest::{
    Base, Channel, DISK_STREAM, Manifest, PATCH_STREAM, PackKey, ParentRelease, ReleaseKind,
    Secrets, Stream, TreeId,
};
pub use names::{ChannelName, ImageName, ImageRef, MAX_VERSION, Selector};
pub use node::{Child, Index, Location, Node, Pointer, TAG_SIZE};
pub use packer::{FrameSink, Packer, SharedBlocks};
pub use packs::{Pack, Packs};
pub use parent::Parent;
pub use process::Process;
pub use profile::{BootProfile, Recording};
pub use signed::{Document, MAX_SIGNED_SIZE, Signed};
