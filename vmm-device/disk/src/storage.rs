//! Files as the engines see them, so that a simulation can stand in for them.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use rekindle_format::{BLOCK_BYTES, Block, Geometry};

pub type SharedStorage = Arc<dyn Storage>;

pub trait Storage: Send + Sync {
    /// Fills `buffer`, or as much as lies before the end. Returns how much that was.
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Like [`Storage::read`], but fails with `WouldBlock` rather than wait for a device, and with
    /// `Unsupported` where there is no telling.
    fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Tries [`Storage::read_ready`] of up to 64 ranges at once, which lie end to end in `buffer`.
    /// Returns a bit for each that it has filled, and may always leave them all to the caller.
    fn read_together(&self, _buffer: &mut [u8], _ranges: &[Range<u64>]) -> u64 {
        0
    }

    /// Fails if a write of this range would be refused for lack of space.
    fn check_room(&self, _offset: u64, _len: u64) -> io::Result<()> {
        Ok(())
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()>;

    /// Makes a range that lies before the end read as zeros, as a hole where it can.
    fn zero(&self, offset: u64, len: u64) -> io::Result<()>;

    /// Makes everything written so far survive a power loss.
    fn sync(&self) -> io::Result<()>;

    /// Whether the file has lost its last name, so that nothing in it outlasts this process.
    fn is_deleted(&self) -> bool {
        false
    }

    /// The first offset from `offset` on that may not be zero; `u64::MAX` if there is none.
    fn next_data(&self, offset: u64) -> u64;

    /// Whether this range can be written without taking more space. It asks block by block,
    /// because a search for the next hole would walk over all the data before that.
    fn is_allocated(&self, offset: u64, len: u64) -> bool {
        let blocks = offset / BLOCK_BYTES..(offset + len).div_ceil(BLOCK_BYTES);
        blocks.map(|block| block * BLOCK_BYTES).all(|at| self.next_data(at) < at + BLOCK_BYTES)
    }

    fn size(&self) -> io::Result<u64>;

    /// Cuts or extends a file. A device keeps its size.
    fn resize(&self, size: u64) -> io::Result<()>;
}

/// What a client reads an image from. Either file may hold anything at any time.
#[derive(Clone)]
pub struct ImageFiles {
    pub disk: SharedStorage,
    /// Hash blocks, each at its [`Geometry::position`].
    pub tree: SharedStorage,
}

/// Fills `blocks` through `read`, from block `first` of a disk file on. What lies past the end of
/// the image or of the file is zeros.
pub fn read_blocks(
    geometry: &Geometry,
    first: u64,
    blocks: &mut [Block],
    read: impl FnOnce(&mut [u8], u64) -> io::Result<usize>,
) -> io::Result<()> {
    let bytes = blocks.as_flattened_mut();
    let offset = first * BLOCK_BYTES;
    let wanted = geometry.size().saturating_sub(offset).min(bytes.len() as u64) as usize;
    let got = read(&mut bytes[..wanted], offset)?;
    bytes[got..].fill(0);
    Ok(())
}
