//! Keeps the data of files until it is known which of them the file system holds, and where.
//! Blocks of zeros are not kept, and become holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::{BLOCK_BYTES, BLOCK_SIZE, Error, MAX_BYTES};

const CHUNK_BYTES: u64 = 1 << 20;
/// An extent numbers a file's blocks in 32 bits.
const MAX_FILE_BYTES: u64 = u32::MAX as u64 * BLOCK_BYTES;

/// The data of one file.
#[derive(Debug)]
pub struct Content {
    pub(super) size: u64,
    /// The file's blocks that are not zeros. They follow one another in the spool, from `start`.
    pub(super) runs: Vec<Range<u32>>,
    pub(super) start: u64,
}

impl Content {
    pub(super) fn blocks(&self) -> u64 {
        self.runs.iter().map(|run| run.len() as u64).sum()
    }
}

pub(super) struct Spool {
    file: File,
    end: u64,
    /// Zeros included, since they take time to read.
    bytes_taken: u64,
    buffer: Vec<u8>,
}

impl Spool {
    pub fn new(file: File) -> Self {
        Self { file, end: 0, bytes_taken: 0, buffer: Vec::new() }
    }

    /// See [`crate::ext4::Tree::store_sparse`].
    pub fn store(
        &mut self,
        size: u64,
        extents: impl IntoIterator<Item = Range<u64>>,
        mut read: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
    ) -> Result<Content, Error> {
        let mut content = Content { size, runs: Vec::new(), start: self.end };
        let mut done = 0;
        for extent in extents {
            let start = done.max(extent.start - extent.start % BLOCK_BYTES);
            let end = size.min(extent.end.div_ceil(BLOCK_BYTES).saturating_mul(BLOCK_BYTES));
            self.bytes_taken = self.bytes_taken.saturating_add(end.saturating_sub(start));
            if self.bytes_taken > MAX_BYTES {
                return Err(Error::Unfit("the files hold more than 1 TiB"));
            }
            if end > MAX_FILE_BYTES {
                break;
            }
            for offset in (start..end).step_by(CHUNK_BYTES as usize) {
                let length = CHUNK_BYTES.min(end - offset) as usize;
                self.buffer.resize(length.next_multiple_of(BLOCK_SIZE), 0);
                self.buffer[length..].fill(0);
                read(offset, &mut self.buffer[..length]).map_err(Error::Read)?;
                self.keep_buffer(offset, &mut content.runs)?;
            }
            done = done.max(end);
        }
        match size <= MAX_FILE_BYTES {
            true => Ok(content),
            false => Err(Error::Unfit("a file must be smaller than 16 TiB, holes included")),
        }
    }

    /// Appends the blocks of the buffer that are not zeros. It was read at `offset` of its file.
    fn keep_buffer(&mut self, offset: u64, runs: &mut Vec<Range<u32>>) -> Result<(), Error> {
        let mut kept = 0;
        for at in (0..self.buffer.len()).step_by(BLOCK_SIZE) {
            if self.buffer[at..at + BLOCK_SIZE] == [0; BLOCK_SIZE] {
                continue;
            }
            self.buffer.copy_within(at..at + BLOCK_SIZE, kept);
            kept += BLOCK_SIZE;
            let block = ((offset + at as u64) / BLOCK_BYTES) as u32;
            match runs.last_mut() {
                Some(run) if run.end == block => run.end += 1,
                _ => runs.push(block..block + 1),
            }
        }
        self.file.write_all_at(&self.buffer[..kept], self.end)?;
        self.end += kept as u64;
        Ok(())
    }

    pub fn copy(&self, from: u64, length: u64, disk: &File, to: u64) -> Result<(), Error> {
        let mut buffer = vec![0; length.min(CHUNK_BYTES) as usize];
        for offset in (0..length).step_by(CHUNK_BYTES as usize) {
            let chunk = &mut buffer[..CHUNK_BYTES.min(length - offset) as usize];
            self.file.read_exact_at(chunk, from + offset)?;
            disk.write_all_at(chunk, to + offset)?;
        }
        Ok(())
    }
}
