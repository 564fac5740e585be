//! One VM's writes, in a sparse file laid over the image. `docs/format.md` has the layout.
//!
//! A block is in the overlay once the map says so, and then stays in it. The map reaches the disk
//! only after the data and the digests that it points to, and those are not changed while it does.
//! So a crash shows either the write or what was there before, whole. Damage gives errors, never a
//! wrong block or the one from underneath.

mod digests;
mod extent;
mod flush;
mod layer;
mod map;
mod shadow;
mod sum;
mod write;

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use digests::Digests;
pub(crate) use extent::Extent;
use extent::Stored;
pub use flush::Flush;
use flush::{Effect, FlushError};
use map::Map;
use rekindle_format::overlay::layout::{self, Layout, Placement};
pub use rekindle_format::overlay::{Binding, OverlayError};
use rekindle_format::overlay::{Header, drive_size};
use rekindle_format::{BLOCK_BYTES, BlockSet, FANOUT, SPAN_BYTES, Slots};
use shadow::{Freeing, Shadows};
use sum::Seed;

use crate::space::Quota;
use crate::{SharedStorage, Storage};

pub struct Overlay {
    file: SharedStorage,
    header: Header,
    map: Map,
    seed: Seed,
    digests: Digests,
    /// Without them, blocks are overwritten in place: the file has one side, or outlives no crash.
    shadows: Option<Shadows>,
    /// Since [`Overlay::take_changed`], if that has ever been called.
    changed: Option<BlockSet>,
    durable: bool,
    /// Its file had a name at first.
    is_kept: bool,
    /// It has been synced since it was opened, as it is before its first write.
    is_settled: bool,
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
        let header =
            Header { layout: Layout::Checked, size: drive_size(size, &binding)?, binding, id };
        file.resize(header.file_size())?;
        let map = Map::create(&*file, header.layout, id)?;
        file.write(&header.encode(), 0)?;
        let mut overlay = Self::new(file, header, map, durable);
        overlay.shadows.iter_mut().for_each(|shadows| shadows.knows_all = true);
        overlay.sync()?;
        Ok(overlay)
    }

    pub fn open(file: SharedStorage) -> Result<Self, OverlayError> {
        let mut head = vec![0; layout::HEAD_BYTES as usize];
        let length = file.read(&mut head, 0)?;
        let header = Header::decode(&head[..length])?;
        let map = Map::new(header.layout, header.id, header.directory(&head, file.size()?)?);
        Ok(Self::new(file, header, map, true))
    }

    fn new(file: SharedStorage, header: Header, map: Map, durable: bool) -> Self {
        Self {
            is_kept: durable && !file.is_deleted(),
            file,
            seed: Seed::new(&header.id),
            digests: Digests::default(),
            shadows: (durable && header.layout == Layout::Checked).then(Shadows::default),
            changed: None,
            header,
            map,
            durable,
            is_settled: false,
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
            self.file.resize(self.header.layout.file_size(size))?;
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
        Ok(self.placement(span)?.held() | beneath)
    }

    fn placement(&mut self, span: u64) -> io::Result<Placement> {
        self.check()?;
        self.map.get(&*self.file, span)
    }

    /// Reads from blocks of one span that the overlay holds.
    pub fn read(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut extents = Vec::new();
        self.locate(offset..offset + buffer.len() as u64, &mut extents)?;
        extents.iter().try_for_each(|extent| {
            let part = &mut buffer[(extent.drive_offset - offset) as usize..][..extent.len];
            if extent.buffer_len() == extent.len {
                return extent.read(part);
            }
            let mut blocks = vec![0; extent.buffer_len()];
            extent.read(&mut blocks).map(|()| part.copy_from_slice(&blocks[..extent.len]))
        })
    }

    /// Adds the extents of `bytes`, which lie in one span. What no layer holds counts as zeros.
    pub(crate) fn locate(&mut self, bytes: Range<u64>, found: &mut Vec<Extent>) -> io::Result<()> {
        let (span, slots) = slots_of(bytes.start, bytes.end - bytes.start);
        let placement = self.placement(span)?;
        let layout = self.header.layout;
        let within = |run: &Range<usize>| {
            let offset = |slot: usize| span * SPAN_BYTES + slot as u64 * BLOCK_BYTES;
            offset(run.start).max(bytes.start)..offset(run.end).min(bytes.end)
        };
        let extent = |blocks, bytes: Range<u64>| Extent {
            blocks,
            drive_offset: bytes.start,
            len: (bytes.end - bytes.start) as usize,
        };
        for (side, placed) in placement.sides.into_iter().enumerate() {
            for run in (slots & placed).runs() {
                let sums = match layout {
                    Layout::Checked => &self.digests.get(&*self.file, span, side)?[run.clone()],
                    Layout::Unchecked => &[],
                };
                let offset = layout.block_offset(span * FANOUT + run.start as u64, side);
                let file = self.file.clone();
                let stored = Stored { file, offset, seed: self.seed, sums: sums.to_vec() };
                found.push(extent(Some(stored), within(&run)));
            }
        }
        let mut zeros = slots & !(placement.sides[0] | placement.sides[1]);
        if let Some(layer) = &mut self.beneath {
            let mut others = (slots & !placement.held()).runs();
            others.try_for_each(|run| layer.locate(within(&run), found))?;
            zeros = zeros & placement.zeros;
        }
        found.extend(zeros.runs().map(|run| extent(None, within(&run))));
        Ok(())
    }

    /// Blocks until all that has been written is durable. It frees what is quick to free.
    pub fn flush(&mut self) -> io::Result<()> {
        self.shadows.iter_mut().for_each(|shadows| shadows.next = Freeing::LongRuns);
        if self.durable { self.store_map() } else { Ok(()) }
    }

    /// A flush of all that has been written, for any thread to run. It waits for the one before.
    pub(crate) fn begin_flush(&mut self) -> io::Result<Arc<Flush>> {
        self.end_flush();
        self.check()?;
        flush::check_length(&*self.file, self.header.file_size())?;
        if self.is_kept && self.is_settled && self.file.is_deleted() {
            return Err(io::Error::other("the overlay has been deleted, so no write can last"));
        }
        self.digests.store(&*self.file)?;
        let layout = self.header.layout;
        let places = self.shadows.as_mut().map(Shadows::begin_flush).into_iter().flatten();
        let to_free = places.enumerate().flat_map(|(side, blocks)| {
            let offset = move |block| layout.block_offset(block, side);
            blocks.runs().map(move |run| offset(run.start)..offset(run.end - 1) + BLOCK_BYTES)
        });
        let flush = Flush {
            file: self.file.clone(),
            file_size: self.header.file_size(),
            to_free: flush::joined(to_free),
            changes: self.map.changes(),
            is_durable: self.durable,
            outcome: OnceLock::new(),
        };
        Ok(self.flush.insert(Arc::new(flush)).clone())
    }

    /// Takes in the outcome of the flush that has begun, and waits for it if need be.
    pub(crate) fn end_flush(&mut self) {
        let Some(flush) = self.flush.take() else { return };
        let has_succeeded = flush.run().is_ok();
        self.shadows.iter_mut().for_each(|shadows| shadows.end_flush(has_succeeded));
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

    /// So much of the map has changed that writes will soon have to wait for a flush, or a discard
    /// waits for one to free its space.
    pub(crate) fn wants_flush(&self) -> bool {
        self.map.wants_flush() || self.shadows.as_ref().is_some_and(Shadows::has_discards)
    }

    /// Puts into the file all that another process needs to open it, durably if the overlay is.
    pub fn store_map(&mut self) -> io::Result<()> {
        let outcome = self.begin_flush()?.run();
        self.end_flush();
        outcome
    }

    fn sync(&mut self) -> io::Result<()> {
        if self.durable {
            self.file.sync().inspect_err(|_| self.sync_failed = true)?;
        }
        self.is_settled = true;
        Ok(())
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
