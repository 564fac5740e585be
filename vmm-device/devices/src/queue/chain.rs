//! A descriptor chain, copied out of the guest's reach and seen as one run of bytes.
//!
//! Each descriptor is read once, so a guest that rewrites its table cannot change a request that
//! has been checked. The walk is ours because `virtio-queue`'s ends silently at a bad descriptor,
//! and cannot begin at a head that an earlier run took from the ring.

use std::ops::Range;

use virtio_queue::desc::split::Descriptor;
use vm_memory::{Address, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError};

use crate::virtio::GuestRam;

const DESCRIPTOR_BYTES: u32 = size_of::<Descriptor>() as u32;

/// Of a block request. With header and status, they fit the smallest default queue of any front end.
pub(crate) const MAX_SEGMENTS: u32 = 126;
/// Linux sizes indirect tables by `seg_max`, even on a queue that is smaller.
const ALWAYS_ALLOWED_DESCRIPTORS: u32 = MAX_SEGMENTS + 2;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChainError {
    #[error("a descriptor lies outside its table or the guest's memory")]
    Outside,
    #[error("its descriptors loop, or outnumber the queue")]
    TooLong,
    #[error("its buffers add up to 4 GiB or more")]
    TooLarge,
    #[error("its indirect table is nested, chained or of a wrong size")]
    BadIndirect,
    #[error("a readable buffer follows a writable one")]
    Order,
    #[error("it has no byte for a status")]
    NoStatus,
}

/// A buffer that is not empty, and the bytes of the chain that it holds.
#[derive(Debug)]
struct Segment {
    address: GuestAddress,
    span: Range<u64>,
}

/// The readable bytes of a request, and then the writable ones.
#[derive(Debug, Default)]
pub(crate) struct Chain {
    segments: Vec<Segment>,
    readable: u64,
    len: u64,
}

impl Chain {
    /// Becomes the chain that begins at `head`, keeping its allocation.
    pub fn load(
        &mut self,
        memory: &GuestRam,
        mut table: GuestAddress,
        queue_size: u16,
        head: u16,
    ) -> Result<(), ChainError> {
        self.segments.clear();
        (self.readable, self.len) = (0, 0);
        let mut entries = u32::from(queue_size);
        let mut index = head;
        let mut indirect = false;
        let mut allowed = entries.max(ALWAYS_ALLOWED_DESCRIPTORS);
        loop {
            let descriptor: Descriptor = table
                .checked_add(u64::from(index) * u64::from(DESCRIPTOR_BYTES))
                .filter(|_| u32::from(index) < entries)
                .and_then(|address| memory.read_obj(address).ok())
                .ok_or(ChainError::Outside)?;
            if descriptor.refers_to_indirect_table() {
                (table, entries) = (descriptor.addr(), descriptor.len() / DESCRIPTOR_BYTES);
                let whole = descriptor.len().is_multiple_of(DESCRIPTOR_BYTES);
                if indirect || descriptor.has_next() || !whole || entries > u16::MAX.into() {
                    return Err(ChainError::BadIndirect);
                }
                (index, indirect) = (0, true);
                continue;
            }
            allowed = allowed.checked_sub(1).ok_or(ChainError::TooLong)?;
            self.push(descriptor)?;
            if !descriptor.has_next() {
                return Ok(());
            }
            index = descriptor.next();
        }
    }

    fn push(&mut self, descriptor: Descriptor) -> Result<(), ChainError> {
        let span = self.len..self.len + u64::from(descriptor.len());
        if span.is_empty() {
            return Ok(());
        }
        if span.end > u32::MAX.into() {
            return Err(ChainError::TooLarge);
        }
        if !descriptor.is_write_only() {
            if self.readable < self.len {
                return Err(ChainError::Order);
            }
            self.readable = span.end;
        }
        self.len = span.end;
        self.segments.push(Segment { address: descriptor.addr(), span });
        Ok(())
    }

    pub fn readable(&self) -> Range<u64> {
        0..self.readable
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn pieces(&self) -> impl Iterator<Item = (GuestAddress, u64)> {
        self.segments.iter().map(|Segment { address, span }| (*address, span.end - span.start))
    }

    /// A block request ends in a writable byte for its status.
    pub fn check_status(&self) -> Result<(), ChainError> {
        if self.len > self.readable { Ok(()) } else { Err(ChainError::NoStatus) }
    }

    /// The writable bytes before that status, whose position is the end of this range.
    pub fn writable(&self) -> Range<u64> {
        self.readable..self.len - 1
    }

    pub fn lies_in(&self, memory: &GuestRam) -> bool {
        self.segments.iter().all(|Segment { address, span }| {
            memory.check_range(*address, (span.end - span.start) as usize)
        })
    }

    pub fn read(
        &self,
        memory: &GuestRam,
        at: u64,
        data: &mut [u8],
    ) -> Result<(), GuestMemoryError> {
        self.each_piece(at, data.len(), |address, part| memory.read_slice(&mut data[part], address))
    }

    pub fn write(&self, memory: &GuestRam, at: u64, data: &[u8]) -> Result<(), GuestMemoryError> {
        self.each_piece(at, data.len(), |address, part| memory.write_slice(&data[part], address))
    }

    /// Visits the pieces of guest memory that hold the chain's `len` bytes from `at` on.
    fn each_piece(
        &self,
        at: u64,
        len: usize,
        mut visit: impl FnMut(GuestAddress, Range<usize>) -> Result<(), GuestMemoryError>,
    ) -> Result<(), GuestMemoryError> {
        let first = self.segments.partition_point(|segment| segment.span.end <= at);
        let mut segments = self.segments[first..].iter();
        let mut done = 0;
        while done < len {
            let short = GuestMemoryError::PartialBuffer { expected: len, completed: done };
            let Segment { address, span } = segments.next().ok_or(short)?;
            let from = at + done as u64;
            let piece = (span.end - from).min((len - done) as u64) as usize;
            let address = address.checked_add(from - span.start);
            visit(address.ok_or(GuestMemoryError::GuestAddressOverflow)?, done..done + piece)?;
            done += piece;
        }
        Ok(())
    }
}
