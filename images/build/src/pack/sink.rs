//! Cuts a release's frames into packs, and encrypts them if it is to. No frame crosses from one
//! pack into the next.

use std::collections::HashSet;
use std::io;

use rekindle_crypto::FrameSealer;
use rekindle_format::{Digest, FrameSink, Location, Packs, TAG_SIZE};
use rekindle_repo::{ImageWriter, PackWriter, RepositoryError, StagedPack};

/// Small enough for a CDN to cache, and for an upload to be retried.
const PACK_SIZE: u64 = 64 << 20;
/// A host reads the whole list before its first block, so packs grow rather than the list.
const MAX_PACKS: u64 = 256;

pub(crate) struct PackSink<'a> {
    writer: &'a ImageWriter,
    sealer: Option<FrameSealer>,
    /// The base's. The new ones come after them.
    inherited: Packs,
    pack_size: u64,
    open: Option<PackWriter>,
    /// Of the open pack, or of the next.
    address: u64,
    packed: Packed,
}

#[derive(Default)]
pub(crate) struct Packed {
    /// Each with its address.
    pub staged: Vec<(StagedPack, u64)>,
    /// Those of the base's packs that are used.
    pub shared: HashSet<Digest>,
    pub shared_bytes: u64,
}

impl<'a> PackSink<'a> {
    /// `data_bytes` is about the most that the frames can come to.
    pub fn new(
        writer: &'a ImageWriter,
        data_bytes: u64,
        inherited: Packs,
        sealer: Option<FrameSealer>,
    ) -> Self {
        let pack_size = PACK_SIZE.max(data_bytes / MAX_PACKS);
        let address = inherited.end();
        let packed = Packed::default();
        Self { writer, sealer, inherited, pack_size, open: None, address, packed }
    }

    pub fn finish(mut self) -> Result<Packed, RepositoryError> {
        self.close()?;
        Ok(self.packed)
    }

    fn close(&mut self) -> Result<(), RepositoryError> {
        if let Some(pack) = self.open.take() {
            let address = self.address;
            self.address += pack.size();
            self.packed.staged.push((pack.finish()?, address));
        }
        Ok(())
    }

    fn write(&mut self, frame: &[u8]) -> Result<Location, RepositoryError> {
        let length = frame.len() + self.sealer.as_ref().map_or(0, |_| TAG_SIZE);
        if self.open.as_ref().is_some_and(|pack| pack.size() + length as u64 > self.pack_size) {
            self.close()?;
        }
        let pack = match &mut self.open {
            Some(pack) => pack,
            none => none.insert(self.writer.start_pack()?),
        };
        let offset = self.address + pack.size();
        match &mut self.sealer {
            Some(sealer) => pack.append(&sealer.seal(offset, frame))?,
            None => pack.append(frame)?,
        }
        Ok(Location { offset, length: length as u32 })
    }
}

impl FrameSink for PackSink<'_> {
    fn append(&mut self, frame: &[u8]) -> io::Result<Location> {
        self.write(frame).map_err(io::Error::other)
    }

    fn share(&mut self, location: Location) {
        if let Some((pack, _)) = self.inherited.find(location) {
            self.packed.shared.insert(pack);
            self.packed.shared_bytes += u64::from(location.length);
        }
    }
}
