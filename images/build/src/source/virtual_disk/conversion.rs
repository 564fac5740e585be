//! An image and the raw disk that it becomes. All bounds that the formats share are checked here.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::source::extents::{data_extents, within};
use crate::source::sparse_file::{CHUNK_BYTES, SparseFile, check_size};

pub(super) const SECTOR: u64 = 512;
/// Enough for the largest disk, in the smallest blocks that any tool makes by default.
const MAX_TABLE_BYTES: u64 = 64 << 20;

pub(super) struct Conversion {
    image: File,
    /// Of the image.
    pub length: u64,
    extents: Vec<Range<u64>>,
    /// The bytes that may still be read. Tables that share their data would make a disk of any
    /// size from a small file.
    allowance: u64,
    raw: SparseFile,
    /// Of the disk.
    size: u64,
}

impl Conversion {
    pub fn new(mut image: File, scratch: &Path) -> io::Result<Self> {
        let length = image.seek(SeekFrom::End(0))?;
        let extents = data_extents(&image, length)?;
        let allowance = length.saturating_mul(2).saturating_add(1 << 20);
        Ok(Self { image, length, extents, allowance, raw: SparseFile::new(scratch)?, size: 0 })
    }

    /// Returns how many blocks of `block_size` the disk has.
    pub fn set_size(&mut self, size: u64, block_size: u64) -> io::Result<u64> {
        check_size(size)?;
        self.size = size;
        Ok(size.div_ceil(block_size))
    }

    /// A header or a table.
    pub fn read(&mut self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        if length > MAX_TABLE_BYTES {
            return Err(io::Error::other("it has a table of more than 64 MiB"));
        }
        self.charge(offset, length)?;
        let mut bytes = vec![0; length as usize];
        self.image.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }

    /// Takes back the charge for bytes that were read only because a length was rounded up.
    pub fn refund(&mut self, length: u64) {
        self.allowance += length;
    }

    /// From the image to the disk. What lies past the disk's end is left out.
    pub fn copy(&mut self, from: u64, to: u64, length: u64) -> io::Result<()> {
        let length = length.min(self.size.saturating_sub(to));
        if length == 0 {
            return Ok(());
        }
        self.charge(from, length)?;
        let mut buffer = Vec::new();
        for part in within(&self.extents, from..from + length) {
            for offset in part.clone().step_by(CHUNK_BYTES) {
                buffer.resize((part.end - offset).min(CHUNK_BYTES as u64) as usize, 0);
                self.image.read_exact_at(&mut buffer, offset)?;
                self.raw.write(to + (offset - from), &buffer)?;
            }
        }
        Ok(())
    }

    /// The same from a decoder. One more byte is asked for, which has it compare its checksum.
    pub fn decode(&mut self, decoder: impl Read, to: u64, length: u64) -> io::Result<()> {
        let needed = length.min(self.size.saturating_sub(to)) as usize;
        let mut bytes = Vec::with_capacity(length as usize + 1);
        match decoder.take(length + 1).read_to_end(&mut bytes) {
            Ok(count) if (needed..=length as usize).contains(&count) => {
                self.raw.write(to, &bytes[..needed])
            }
            _ => Err(damaged("a compressed block")),
        }
    }

    pub fn finish(self) -> io::Result<File> {
        self.raw.finish(self.size)
    }

    fn charge(&mut self, offset: u64, length: u64) -> io::Result<()> {
        if offset.saturating_add(length) > self.length {
            return Err(cut_short());
        }
        let repeats = || io::Error::other("its tables point to the same data again and again");
        self.allowance = self.allowance.checked_sub(length).ok_or_else(repeats)?;
        Ok(())
    }
}

pub(super) fn cut_short() -> io::Error {
    io::Error::other("it is cut short; copy or make it again")
}

pub(super) fn damaged(what: &str) -> io::Error {
    io::Error::other(format!("{what} is damaged; copy or make it again"))
}

/// `what` is the other file, which is never opened.
pub(super) fn needs_another_file(what: &str) -> io::Error {
    io::Error::other(format!(
        "it needs {what}, and no other file is read; if you trust it, flatten it with qemu-img convert"
    ))
}

pub(super) fn unsupported(what: &str) -> io::Error {
    io::Error::other(format!("it {what}, which is not supported; convert it with qemu-img convert"))
}
