//! A nameless file that a source is unpacked into, since later steps seek in it. Zeros become holes.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rekindle_format::{MAX_STREAM_SIZE, is_zero};

use crate::files::temporary;

pub(super) const CHUNK_BYTES: usize = 64 << 10;

pub(super) struct SparseFile(File);

impl SparseFile {
    pub fn new(scratch: &Path) -> io::Result<Self> {
        temporary(scratch).map(Self)
    }

    /// Holds all of `data`, whose errors mean that it is damaged.
    pub fn of(mut data: impl Read, scratch: &Path) -> io::Result<File> {
        let file = Self::new(scratch)?;
        let mut chunk = Vec::new();
        let mut size = 0;
        while data.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk).map_err(damaged)? > 0 {
            file.write(size, &chunk)?;
            size += chunk.len() as u64;
            chunk.clear();
        }
        file.finish(size)
    }

    /// No byte is written twice.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        check_size(offset.saturating_add(bytes.len() as u64))?;
        for (at, chunk) in (offset..).step_by(CHUNK_BYTES).zip(bytes.chunks(CHUNK_BYTES)) {
            if !is_zero(chunk) {
                self.0.write_all_at(chunk, at).map_err(cannot_write)?;
            }
        }
        Ok(())
    }

    pub fn finish(self, size: u64) -> io::Result<File> {
        check_size(size)?;
        self.0.set_len(size).map_err(cannot_write)?;
        Ok(self.0)
    }
}

pub(super) fn check_size(size: u64) -> io::Result<()> {
    match size {
        0..=MAX_STREAM_SIZE => Ok(()),
        _ => Err(io::Error::other("it unpacks to more than 1 TiB")),
    }
}

pub(super) fn damaged(why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("cannot unpack it: {why}; copy or make it again"))
}

fn cannot_write(why: io::Error) -> io::Error {
    io::Error::other(format!("cannot write a temporary file: {why}"))
}
