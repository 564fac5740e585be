//! Cuts a release's frames into packs. No frame crosses from one pack into the next.

use std::io;

use rekindle_format::{FrameSink, Location};
use rekindle_repo::{ImageWriter, PackWriter, RepositoryError, StagedPack};

/// Small enough for a CDN to cache, and for an upload to be retried.
const PACK_SIZE: u64 = 64 << 20;
/// A host reads the whole list before its first block, so packs grow rather than the list.
const MAX_PACKS: u64 = 256;

pub(crate) struct PackSink<'a> {
    writer: &'a ImageWriter,
    pack_size: u64,
    open: Option<PackWriter>,
    staged: Vec<StagedPack>,
    staged_bytes: u64,
}

impl<'a> PackSink<'a> {
    /// `data_bytes` is about the most that the frames can come to.
    pub fn new(writer: &'a ImageWriter, data_bytes: u64) -> Self {
        let pack_size = PACK_SIZE.max(data_bytes / MAX_PACKS);
        Self { writer, pack_size, open: None, staged: Vec::new(), staged_bytes: 0 }
    }

    pub fn finish(mut self) -> Result<Vec<StagedPack>, RepositoryError> {
        self.close()?;
        Ok(self.staged)
    }

    fn close(&mut self) -> Result<(), RepositoryError> {
        if let Some(pack) = self.open.take() {
            self.staged_bytes += pack.size();
            self.staged.push(pack.finish()?);
        }
        Ok(())
    }

    fn write(&mut self, frame: &[u8]) -> Result<Location, RepositoryError> {
        if self.open.as_ref().is_some_and(|pack| pack.size() + frame.len() as u64 > self.pack_size)
        {
            self.close()?;
        }
        let pack = match &mut self.open {
            Some(pack) => pack,
            none => none.insert(self.writer.start_pack()?),
        };
        let offset = self.staged_bytes + pack.size();
        pack.append(frame)?;
        Ok(Location { offset, length: frame.len() as u32 })
    }
}

impl FrameSink for PackSink<'_> {
    fn append(&mut self, frame: &[u8]) -> io::Result<Location> {
        self.write(frame).map_err(io::Error::other)
    }
}
