//! Finds a kernel and an initrd on a disk, and unpacks them.
//!
//! The publisher and the recovery VM both run this code, so they arrive at the same bytes. No program
//! of the host does: a file system and a compressed kernel are a tenant's, and complex.

#![no_std]

extern crate alloc;

mod find;
mod loader_entry;
mod partitions;
mod superblock;
mod unpack;
mod volume;

use alloc::string::String;
use alloc::sync::Arc;

pub use find::{BootFiles, find};
pub use partitions::{Mbr, Partition, read_gpt, read_mbr};
pub use superblock::{FileSystemType, Superblock};
pub use unpack::unpack_kernel;
pub use volume::{FileVisitor, Volume, walk};

/// What a disk is read through.
pub trait Disk {
    /// Fills `bytes`, or says why not.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), String>;
}

impl<T: Disk> Disk for Arc<T> {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), String> {
        T::read(self, offset, bytes)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the disk cannot be read: {0}")]
    Disk(String),
    #[error("the disk has no partition {0}")]
    NoPartition(u32),
    #[error("the file system cannot be read: {0}")]
    FileSystem(String),
    #[error("{path}: {why}")]
    File { path: String, why: String },
    #[error("it is not an x86-64 kernel: neither an ELF file nor a bzImage")]
    NotAKernel,
    #[error("its {0} data is damaged")]
    Damaged(&'static str),
    #[error("it unpacks to more than {0} bytes")]
    TooLarge(usize),
}
