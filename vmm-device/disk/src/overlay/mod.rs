//! One VM's writes, in a sparse file laid over the image. `docs/format.md` has the layout.
//!
//! A block is in the overlay once its bit is set in the map, and bits are never cleared. A bit
//! reaches the disk only after the data that it points to, so a crash shows either the write or
//! what was there before. A damaged map gives errors, never the block from underneath.

mod extent;
mod flush;
mod layer;
mod map;

use std::io;
use std::sync::{Arc, OnceLock};

pub(crate) use extent::Extent;
pub use flush::Flush;
use flush::{Effect, FlushError};
use map::Map;
pub use rekindle_format::overlay::{Binding, OverlayError};
use rekindle_format::overlay::{Header, drive_size, layout};
use rekindle_format::{BLOCK_BYTES, FANOUT, Slots};

use crate::space::Quota;
use crate::{SharedStorage, Storage};

pub struct Overlay {
    file: SharedStorage,
    header: Header,
    map: Map,
    durable: bool,
    sync_failed: bool,
    /// One that has begun, and whose outcome the map does not show yet.
    flush: Option<Arc<Flush>>,
    quota: Option<Quota>,
    /// A snapshot's frozen overlay, which shows where this one has nothing.
    beneath: Option<Box<Overlay>>,
}

impl Overlay {
    /// Lays out an empty `file`. The drive's `size` is rounded up to whole sectors, and `id` is
    /// random. Unless the overlay is `durable`, flushes do nothing.
    pub fn create(
        file: SharedStorage,
        binding: Binding,
        size: u64,
        id: [u8; 16],
        durable: bool,
    ) -> Result<Self, OverlayError> {
        let header = Header { size: drive_size(size, &binding)?, binding, id };
        file.resize(layout::file_size(header.size))?;
        let map = Map::create(&*file, id)?;
        file.write(&header.encode(), 0)?;
        let mut overlay = Self::new(file, header, map, durable);
        overlay.sync()?;
        Ok(overlay)
    }

    pub fn open(file: SharedStorage) -> Result<Self, OverlayError> {
        let mut head = vec![0; layout::GROUPS_AT as usize];
        let length = file.read(&mut head, 0)?;
        let header = Header::decode(&head[..length])?;
        let map = Map::new(header.id, header.directory(&head, file.size()?)?);
        Ok(Self::new(file, header, map, true))
    }

    fn new(file: SharedStorage, header: Header, map: Map, durable: bool) -> Self {
        Self {
            file,
            header,
            map,
            durable,
            sync_failed: false,
            flush: None,
            quota: None,
            beneath: None,
        }
    }

    /// The release under the overlay in `file`, from its header alone.
    pub fn binding_of(file: &dyn Storage) -> Result<Binding, OverlayError> {
        let mut sector = [0; layout::SECTOR];
        let length = file.read(&mut sector, 0)?;
        Ok(Header::decode(&sector[..length])?.binding)
    }

    /// Has `quota` approve all that takes space. A flush takes none, so what was written can
    /// always be made durable.
    pub fn set_quota(&mut self, quota: Quota) {
        self.quota = Some(quota);
    }

    pub fn binding(&self) -> &Binding {
        &self.header.binding
    }

    /// The size of the drive.
    pub fn size(&self) -> u64 {
        self.header.size
    }

    pub fn grow(&mut self, size: u64) -> Result<(), OverlayError> {
        let size = drive_size(size, self.binding())?;
        if size < self.size() {
            return Err(OverlayError::Shrink { has: self.size(), asked: size });
        }
        if size > self.size() {
            // The file is long enough before the header says so.
            self.file.resize(layout::file_size(size))?;
            self.sync()?;
            self.header.size = size;
            self.file.write(&self.header.encode(), 0)?;
            self.sync()?;
        }
        Ok(())
    }

    /// The blocks of `span` that the overlay holds, or the layer beneath it.
    pub fn held(&mut self, span: u64) -> io::Result<Slots> {
        let beneath = self.beneath.as_mut().map_or(Ok(Slots::NONE), |layer| layer.held(span))?;
        Ok(self.own(span)? | beneath)
    }

    fn own(&mut self, span: u64) -> io::Result<Slots> {
        self.check()?;
        self.map.get(&*self.file, span)
    }

    /// Reads from blocks of one span that the overlay holds.
    pub(crate) fn read(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut extents = Vec::new();
        self.locate(offset..offset + buffer.len() as u64, &mut extents)?;
        let start = |extent: &Extent| (extent.drive_offset - offset) as usize;
        extents.iter().try_for_each(|extent| extent.read(&mut buffer[start(extent)..]))
    }

    /// Writes within one span. A block that the overlay does not hold must be written whole.
    pub(crate) fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        let len = data.len() as u64;
        self.change(offset, len, |overlay, at| overlay.write_file(data, at))
    }

    /// Like [`Overlay::write`], of zeros that take no space.
    pub(crate) fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let (span, slots) = slots_of(offset, len);
        // Past the image a block reads as zeros until it is written, so `mkfs` and `fstrim` are free.
        let is_past_image = offset >= self.binding().image_size.next_multiple_of(BLOCK_BYTES);
        if is_past_image && (self.held(span)? & slots).is_empty() {
            return Ok(());
        }
        self.change(offset, len, |overlay, at| overlay.file.zero(at, len))
    }

    /// Blocks until all that has been written is durable.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.durable { self.store_map() } else { Ok(()) }
    }

    /// A flush of all that has been written, for any thread to run. It waits for the one before.
    pub(crate) fn begin_flush(&mut self) -> io::Result<Arc<Flush>> {
        self.end_flush();
        self.check()?;
        let flush = Flush {
            file: self.file.clone(),
            file_size: layout::file_size(self.size()),
            changes: self.map.changes(),
            is_durable: self.durable,
            outcome: OnceLock::new(),
        };
        Ok(self.flush.insert(Arc::new(flush)).clone())
    }

    /// Takes in the outcome of the flush that has begun, and waits for it if need be.
    pub(crate) fn end_flush(&mut self) {
        let Some(flush) = self.flush.take() else { return };
        let _ = flush.run();
        match flush.outcome.wait().as_ref().map_err(|error| error.effect) {
            Ok(()) => self.map.mark_stored(&flush.changes),
            Err(Effect::Nothing) => {}
            Err(Effect::SomePointers) => self.map.mark_maybe_listed(&flush.changes),
            Err(Effect::LostWrites) => self.sync_failed = true,
        }
    }

    /// Whether a guest's flush has anything to do.
    pub(crate) fn is_durable(&self) -> bool {
        self.durable
    }

    /// So much of the map has changed that writes will soon have to wait for a flush.
    pub(crate) fn wants_flush(&self) -> bool {
        self.map.wants_flush()
    }

    fn change(
        &mut self,
        offset: u64,
        len: u64,
        apply: impl FnOnce(&mut Self, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.map.is_full() {
            self.store_map()?;
        }
        let (span, slots) = slots_of(offset, len);
        flush::check_length(&*self.file, layout::file_size(self.size()))?;
        // A damaged map stops the write before it changes anything.
        self.own(span)?;
        if let Some(at) = self.map.missing_sector(span) {
            // Its block is taken now, within the quota. Nothing points to it before a flush.
            self.write_file(&[0; layout::SECTOR], at)?;
        }
        if self.beneath.is_some() {
            for edge in [offset, offset + len].into_iter().filter(|at| at % BLOCK_BYTES != 0) {
                self.copy_up(edge / BLOCK_BYTES)?;
            }
        }
        apply(self, layout::data_offset(offset))?;
        self.map.set(&*self.file, span, slots)
    }

    fn write_file(&mut self, data: &[u8], at: u64) -> io::Result<()> {
        if let Some(quota) = &mut self.quota {
            quota.approve(&*self.file, at, data.len() as u64)?;
        }
        self.file.write(data, at)
    }

    fn store_map(&mut self) -> io::Result<()> {
        let outcome = self.begin_flush()?.run();
        self.end_flush();
        outcome
    }

    fn sync(&mut self) -> io::Result<()> {
        if !self.durable {
            return Ok(());
        }
        self.file.sync().inspect_err(|_| self.sync_failed = true)
    }

    /// Fails once what the file shows may be older than what was written.
    pub(crate) fn check(&self) -> io::Result<()> {
        let outcome = self.flush.as_ref().and_then(|flush| flush.outcome.get());
        if self.sync_failed
            || matches!(outcome, Some(Err(FlushError { effect: Effect::LostWrites, .. })))
        {
            return Err(io::Error::other("the overlay lost writes in an earlier flush"));
        }
        Ok(())
    }
}

/// The span that these bytes of the drive lie in, and the blocks of it that they touch.
fn slots_of(offset: u64, len: u64) -> (u64, Slots) {
    let span = offset / BLOCK_BYTES / FANOUT;
    let slot = |block: u64| (block - span * FANOUT) as usize;
    (span, Slots::range(slot(offset / BLOCK_BYTES)..slot((offset + len).div_ceil(BLOCK_BYTES))))
}

#[cfg(test)]
mod tests;
