//! The boundary between a block device and the storage behind it.
//!
//! A device knows no storage and a [`Disk`] knows no transport. Every submitted request comes back
//! exactly once, in any order, unless the disk is told to abandon it.

use std::io;
use std::os::fd::BorrowedFd;

use rekindle_format::Digest;

use crate::SharedStorage;
use crate::overlay::Overlay;

/// What a request asks for. Offsets and lengths are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Read {
        offset: u64,
        len: u64,
    },
    Write {
        offset: u64,
        len: u64,
    },
    /// Discard and write-zeroes alike: afterwards the range reads as zeros.
    Zero {
        offset: u64,
        len: u64,
    },
    /// Makes every write that has completed durable.
    Flush,
}

/// One request and the memory that belongs to it, which a guest may change at any time.
pub trait IoRequest {
    fn op(&self) -> Op;

    /// Copies `data` to byte `at` of a read's buffer.
    fn put(&mut self, at: u64, data: &[u8]) -> io::Result<()>;

    /// Fills `data` from byte `at` of a write's buffer.
    fn get(&mut self, at: u64, data: &mut [u8]) -> io::Result<()>;
}

/// A request with a buffer of its own, which must be as long as its `Op` says.
pub struct Buffered(pub Op, pub Vec<u8>);

impl IoRequest for Buffered {
    fn op(&self) -> Op {
        self.0
    }

    fn put(&mut self, at: u64, data: &[u8]) -> io::Result<()> {
        self.1[at as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn get(&mut self, at: u64, data: &mut [u8]) -> io::Result<()> {
        data.copy_from_slice(&self.1[at as usize..][..data.len()]);
        Ok(())
    }
}

/// Requests that have finished, with their outcomes.
pub type Completed<R> = Vec<(R, Result<(), DiskError>)>;

pub trait Disk<R: IoRequest>: Send {
    /// The size in bytes, a multiple of 512.
    fn size(&self) -> u64;

    fn read_only(&self) -> bool;

    /// Starts `request`. It is added to `done` now, or by a later [`Disk::poll`].
    fn submit(&mut self, request: R, done: &mut Completed<R>);

    /// Like [`Disk::submit`], but the disk may hold `request` back until [`Disk::commit`], to
    /// serve it together with others.
    fn enqueue(&mut self, request: R, done: &mut Completed<R>) {
        self.submit(request, done);
    }

    fn commit(&mut self, _done: &mut Completed<R>) {}

    /// A descriptor that is readable while [`Disk::poll`] has work; the same one for the disk's
    /// whole life. `None` if every request finishes within [`Disk::submit`].
    fn wake_fd(&self) -> Option<BorrowedFd<'_>>;

    fn poll(&mut self, done: &mut Completed<R>);

    /// Drops every unfinished request without touching its memory again, for a device reset.
    fn abandon(&mut self);

    fn overlay(&mut self) -> Option<&mut Overlay> {
        None
    }

    /// Makes the finished writes fit for a snapshot. A disk with an overlay copies that to the empty
    /// `layer`, and returns the copy's identity.
    fn freeze(&mut self, _layer: Option<SharedStorage>) -> io::Result<Option<Digest>> {
        Ok(None)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("the request reaches past the end of the drive")]
    OutOfRange,
    #[error("the drive is read-only")]
    ReadOnly,
    #[error("the request's buffer cannot be used: {0}")]
    Buffer(#[source] io::Error),
    #[error("the drive's file failed: {0}")]
    Storage(#[source] io::Error),
    #[error("block {block} cannot be had: {reason}")]
    Unavailable { block: u64, reason: String },
}
