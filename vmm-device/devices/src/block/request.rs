//! A guest's request, parsed once into a checked [`Op`], and the status that answers it.
//!
//! An `Op` that leaves here lies within the drive, in whole sectors; its buffer is in the guest's
//! memory and faces the right way; and it changes no read-only drive.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use rekindle_disk::{DiskError, IoRequest, Op};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
    VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};

use super::properties::{DiskProperties, MAX_TRANSFER_BYTES, MAX_ZERO_BYTES, SECTOR};
use crate::queue::Chain;
use crate::virtio::GuestRam;

const HEADER_BYTES: u64 = 16;
const ZERO_RANGE_BYTES: u64 = 16;

/// Why a request gets a status other than success.
#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("its type, {0}, is not supported")]
    UnknownType(u32),
    #[error("its flags, {0:#x}, are not supported")]
    UnknownFlags(u32),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

pub(super) enum ParsedRequest {
    ForDisk(Op),
    /// The device has answered by itself, and has written this many bytes.
    Answered(u64),
}

pub(super) fn parse(
    chain: &Chain,
    memory: &GuestRam,
    drive: &DiskProperties,
) -> Result<ParsedRequest, RequestError> {
    const OUTSIDE: RequestError = RequestError::Invalid("a buffer lies outside the guest's memory");
    if !chain.lies_in(memory) {
        return Err(OUTSIDE);
    }
    let short = RequestError::Invalid("its header is cut short");
    let given = chain.readable().end.checked_sub(HEADER_BYTES).ok_or(short)?;
    let wanted = chain.writable().end - chain.writable().start;
    let read = |at| {
        let mut bytes = [0; 16];
        chain.read(memory, at, &mut bytes).map(|()| u128::from_le_bytes(bytes)).or(Err(OUTSIDE))
    };
    let header = read(0)?;
    let kind = header as u32;
    let sector = (header >> 64) as u64;

    let op = match kind {
        VIRTIO_BLK_T_IN if given == 0 => {
            Op::Read { offset: locate(drive, sector, wanted, MAX_TRANSFER_BYTES)?, len: wanted }
        }
        VIRTIO_BLK_T_OUT if wanted == 0 => {
            Op::Write { offset: locate(drive, sector, given, MAX_TRANSFER_BYTES)?, len: given }
        }
        VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => {
            return Err(RequestError::Invalid("its data faces the wrong way"));
        }
        VIRTIO_BLK_T_FLUSH => Op::Flush,
        VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => {
            if given != ZERO_RANGE_BYTES {
                return Err(RequestError::Invalid("it does not name exactly one range"));
            }
            let range = read(HEADER_BYTES)?;
            let sector = range as u64;
            let sectors = (range >> 64) as u32;
            let flags = (range >> 96) as u32;
            let may_unmap = kind == VIRTIO_BLK_T_WRITE_ZEROES;
            if flags != 0 && !(may_unmap && flags == VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) {
                return Err(RequestError::UnknownFlags(flags));
            }
            let len = u64::from(sectors) * SECTOR;
            Op::Zero { offset: locate(drive, sector, len, MAX_ZERO_BYTES)?, len }
        }
        VIRTIO_BLK_T_GET_ID => {
            let serial = &drive.serial[..wanted.min(drive.serial.len() as u64) as usize];
            chain.write(memory, chain.writable().start, serial).or(Err(OUTSIDE))?;
            return Ok(ParsedRequest::Answered(serial.len() as u64));
        }
        _ => return Err(RequestError::UnknownType(kind)),
    };
    match op {
        Op::Write { .. } | Op::Zero { .. } if drive.read_only => {
            Err(RequestError::Invalid("the drive is read-only"))
        }
        Op::Read { len: 0, .. } | Op::Write { len: 0, .. } | Op::Zero { len: 0, .. } => {
            Ok(ParsedRequest::Answered(0))
        }
        _ => Ok(ParsedRequest::ForDisk(op)),
    }
}

/// The byte offset of `sector`, if `len` bytes from there are a range that the drive accepts.
fn locate(drive: &DiskProperties, sector: u64, len: u64, limit: u64) -> Result<u64, RequestError> {
    if !len.is_multiple_of(SECTOR) {
        return Err(RequestError::Invalid("its length is not a whole number of sectors"));
    }
    if len > limit {
        return Err(RequestError::Invalid("it is larger than the device allows"));
    }
    sector
        .checked_mul(SECTOR)
        .filter(|offset| offset.checked_add(len).is_some_and(|end| end <= drive.capacity))
        .ok_or(RequestError::Invalid("it reaches past the end of the drive"))
}

/// Writes the status for `outcome`, which on success counts the bytes of data that were written.
/// Returns the length for the used ring.
pub(super) fn answer(chain: &Chain, memory: &GuestRam, outcome: &Result<u64, RequestError>) -> u32 {
    let (status, written) = match outcome {
        Ok(written) => (VIRTIO_BLK_S_OK, *written),
        Err(RequestError::Invalid(_) | RequestError::Disk(_)) => (VIRTIO_BLK_S_IOERR, 0),
        Err(RequestError::UnknownType(_) | RequestError::UnknownFlags(_)) => {
            (VIRTIO_BLK_S_UNSUPP, 0)
        }
    };
    chain.write(memory, chain.writable().end, &[status as u8]).map_or(0, |()| written as u32 + 1)
}

/// A request that the disk holds.
pub struct BlockRequest {
    pub(super) memory: Arc<GuestRam>,
    pub(super) chain: Chain,
    pub(super) queue: usize,
    pub(super) head: u16,
    /// What the guest asked for.
    pub(super) op: Op,
    /// The write is done, and the disk now sees the flush that write-through owes it.
    pub(super) flushing: bool,
    pub(super) began: std::time::Instant,
}

/// The position in the chain of `len` bytes at `at` in `buffer`.
fn position(buffer: Range<u64>, at: u64, len: usize) -> io::Result<u64> {
    (buffer.start.checked_add(at))
        .filter(|start| start.checked_add(len as u64).is_some_and(|end| end <= buffer.end))
        .ok_or_else(|| io::Error::other("the access reaches past the request's buffer"))
}

impl IoRequest for BlockRequest {
    fn op(&self) -> Op {
        if self.flushing { Op::Flush } else { self.op }
    }

    fn put(&mut self, at: u64, data: &[u8]) -> io::Result<()> {
        let at = position(self.chain.writable(), at, data.len())?;
        self.chain.write(&self.memory, at, data).map_err(io::Error::other)
    }

    fn get(&mut self, at: u64, data: &mut [u8]) -> io::Result<()> {
        let at = position(HEADER_BYTES..self.chain.readable().end, at, data.len())?;
        self.chain.read(&self.memory, at, data).map_err(io::Error::other)
    }
}
