//! Where an overlay, or the layer beneath it, keeps a range of the drive, and what must be there.

use std::io::{self, ErrorKind};

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE};

use super::sum::{Seed, Sum};
use crate::SharedStorage;

#[derive(Clone)]
pub(crate) struct Extent {
    /// `None` for zeros.
    pub(super) blocks: Option<Stored>,
    pub(crate) drive_offset: u64,
    pub(crate) len: usize,
}

/// The whole blocks that an extent touches.
#[derive(Clone)]
pub(super) struct Stored {
    pub(super) file: SharedStorage,
    pub(super) offset: u64,
    pub(super) seed: Seed,
    /// Empty in an overlay that has none.
    pub(super) sums: Vec<Sum>,
}

impl Extent {
    /// The bytes that a buffer needs, since blocks are checked whole.
    pub(crate) fn buffer_len(&self) -> usize {
        (self.skipped() + self.len).next_multiple_of(BLOCK_SIZE)
    }

    /// Fills the start of `buffer`. Damage is an error of the kind `InvalidData`.
    pub(crate) fn read(&self, buffer: &mut [u8]) -> io::Result<()> {
        self.fill(buffer, |blocks, to| blocks.file.read(to, blocks.offset))
    }

    /// Like [`Extent::read`], but gives false rather than wait for a device.
    pub(crate) fn read_ready(&self, buffer: &mut [u8]) -> io::Result<bool> {
        match self.fill(buffer, |blocks, to| blocks.file.read_ready(to, blocks.offset)) {
            Err(why) if matches!(why.kind(), ErrorKind::WouldBlock | ErrorKind::Unsupported) => {
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    fn skipped(&self) -> usize {
        (self.drive_offset % BLOCK_BYTES) as usize
    }

    fn fill(
        &self,
        buffer: &mut [u8],
        read: impl FnOnce(&Stored, &mut [u8]) -> io::Result<usize>,
    ) -> io::Result<()> {
        let Some(stored) = &self.blocks else {
            buffer[..self.len].fill(0);
            return Ok(());
        };
        let buffer = &mut buffer[..self.buffer_len()];
        if read(stored, buffer)? < buffer.len() {
            return Err(cut_short());
        }
        let numbers = self.drive_offset / BLOCK_BYTES..;
        for ((number, block), sum) in numbers.zip(buffer.as_chunks().0).zip(&stored.sums) {
            if !stored.seed.matches(number, block, *sum) {
                let why = format!("block {number} is damaged in the overlay");
                return Err(io::Error::new(ErrorKind::InvalidData, why));
            }
        }
        if self.skipped() > 0 {
            buffer.copy_within(self.skipped()..self.skipped() + self.len, 0);
        }
        Ok(())
    }
}

pub(super) fn cut_short() -> io::Error {
    io::Error::other("the overlay has been cut short")
}
