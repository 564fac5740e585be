//! Unpacks a compressed source into a sparse file, since later steps seek in it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use rekindle_format::{MAX_STREAM_SIZE, is_zero};

use crate::compression::decompress;

const CHUNK_BYTES: u64 = 64 << 10;

pub(super) fn unpack(compressed: File, to: &File) -> io::Result<()> {
    let cannot_write = |why| io::Error::other(format!("cannot write a temporary file: {why}"));
    let mut data = decompress(compressed)?;
    let mut chunk = Vec::new();
    let mut size = 0;
    while data.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk).map_err(damaged)? > 0 {
        if !is_zero(&chunk) {
            to.write_all_at(&chunk, size).map_err(cannot_write)?;
        }
        size += chunk.len() as u64;
        chunk.clear();
        if size > MAX_STREAM_SIZE {
            return Err(io::Error::other("it unpacks to more than 1 TiB"));
        }
    }
    to.set_len(size).map_err(cannot_write)
}

pub(super) fn damaged(why: io::Error) -> io::Error {
    io::Error::other(format!("cannot unpack it: {why}; copy or make it again"))
}
