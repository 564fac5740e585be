//! Writes down which blocks a guest reads, for `rekindle publish --profile`.
//!
//! Each new read is in the file before it is served, so the recording ends however the VM does.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rekindle_format::{BLOCK_BYTES, BootProfile, Digest, Recording};
use rustix::fs::OFlags;

pub(crate) struct Recorder {
    file: File,
    size: u64,
    seen: BootProfile,
    line: String,
}

impl Recorder {
    /// Replaces an earlier recording, and no other file that holds anything.
    pub(crate) fn create(path: &Path, stream: &str, root: &Digest, size: u64) -> io::Result<Self> {
        // Without NONBLOCK, a FIFO would hold up the drive.
        let flags = (OFlags::NONBLOCK | OFlags::APPEND).bits().cast_signed();
        let mut options = File::options();
        let mut file =
            options.read(true).write(true).create(true).custom_flags(flags).open(path)?;
        let header = Recording::header(stream, root);
        let mut start = Vec::new();
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a file"));
        }
        (&file).take("rekindle-profile".len() as u64).read_to_end(&mut start)?;
        if !header.as_bytes().starts_with(&start) {
            return Err(io::Error::other("it holds something else; name another file"));
        }
        file.set_len(0)?;
        file.write_all(header.as_bytes())?;
        Ok(Self { file, size, seen: BootProfile::default(), line: String::new() })
    }

    pub(crate) fn note(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let end = offset.saturating_add(len).min(self.size);
        let blocks = offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES);
        if !self.seen.add(blocks.clone()) {
            return Ok(());
        }
        self.line.clear();
        Recording::append_line(&mut self.line, &blocks);
        self.file.write_all(self.line.as_bytes())
    }
}
