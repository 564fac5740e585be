//! Writes a tree of files as an ext4 file system, without root and without touching the host's.
//!
//! The bytes depend on the tree and the size alone: not on the clock, on chance, or on the order
//! in which the tree was built. Each file's data starts on a 4 KiB block, so equal files have equal
//! blocks in any image. Structures are those of the kernel's `Documentation/filesystems/ext4`.

mod directory;
mod extents;
mod inode;
mod layout;
mod spool;
mod tree;
mod writer;
mod xattrs;

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, MAX_STREAM_SIZE};
pub use spool::Content;
pub use tree::{Attributes, Kind, NodeId, Time, Tree};
pub use xattrs::Xattrs;

/// The most that a file system, and all the files that went into it, may hold.
pub(crate) const MAX_BYTES: u64 = MAX_STREAM_SIZE;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("its files do not fit in a disk of that size")]
    NoRoom,
    /// Something that ext4, or this writer, cannot hold.
    #[error("{0}")]
    Unfit(&'static str),
    #[error(transparent)]
    Read(std::io::Error),
    #[error("cannot write a temporary file: {0}")]
    Write(#[from] std::io::Error),
}

/// Sets little-endian fields in a structure.
trait PutLe {
    fn put(&mut self, at: usize, bytes: &[u8]);

    fn put16(&mut self, at: usize, value: u16) {
        self.put(at, &value.to_le_bytes());
    }

    fn put32(&mut self, at: usize, value: u32) {
        self.put(at, &value.to_le_bytes());
    }
}

impl PutLe for [u8] {
    fn put(&mut self, at: usize, bytes: &[u8]) {
        self[at..at + bytes.len()].copy_from_slice(bytes);
    }
}
