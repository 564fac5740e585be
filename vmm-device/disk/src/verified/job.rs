//! One request on its way through a drive, a window of blocks at a time.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_format::{
    BLOCK_BYTES, BLOCK_SIZE, Block, Digest, FANOUT, HashBlock, SPAN_BYTES, Slots,
};

use crate::overlay::{Extent, Overlay};
use crate::page_pool::PoolView;
use crate::protocol::{Request, SourcesStatus};
use crate::{DiskError, IoRequest, Leaf, Op};

static ZEROS: Block = [0; BLOCK_SIZE];

/// What a parked job waits for: the disk file, the daemon, or whichever of them is first.
#[derive(Default)]
pub(super) struct Wait {
    pub(super) local: Option<Range<usize>>,
    pub(super) overlap_at: Option<Instant>,
    pub(super) requested: Option<Request>,
    pub(super) reason: Option<String>,
    pub(super) since: Option<Instant>,
    /// How many of the blocks that the daemon is about to send came from an origin.
    pub(super) fetched: usize,
}

impl Wait {
    pub(super) fn length(&self, now: Instant) -> Duration {
        self.since.map_or(Duration::ZERO, |since| now - since)
    }
    pub(super) fn is_waiting(&self) -> bool {
        self.local.is_some() || self.requested.is_some()
    }
}

pub(super) struct Job<R> {
    pub(super) request: R,
    op: Op,
    /// The request's bytes of the drive.
    range: Range<u64>,
    /// Where the next window starts.
    cursor: u64,
    pub(super) deadline: Instant,
    /// The window's span, and those of its blocks that must still come from the image.
    pub(super) span: u64,
    pub(super) needed: Slots,
    hashes: Option<Arc<HashBlock>>,
    /// What the window needs of the overlay, and could not be read at once.
    pub(super) cold: Vec<Extent>,
    /// The window is to be tried again after the flush that is under way.
    pub(super) awaits_flush: bool,
    pub(super) wait: Wait,
    has_hashed: bool,
}

impl<R: IoRequest> Job<R> {
    pub(super) fn new(request: R, range: Range<u64>, deadline: Instant) -> Self {
        Self {
            op: request.op(),
            request,
            cursor: range.start,
            range,
            deadline,
            span: 0,
            needed: Slots::NONE,
            hashes: None,
            cold: Vec::new(),
            awaits_flush: false,
            wait: Wait::default(),
            has_hashed: false,
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.cursor >= self.range.end
    }

    pub(super) fn wake_at(&self) -> Instant {
        self.wait.overlap_at.map_or(self.deadline, |overlap| overlap.min(self.deadline))
    }

    pub(super) fn knows_hashes(&self) -> bool {
        self.hashes.is_some()
    }

    /// From the first needed block to the last.
    pub(super) fn needed_range(&self) -> Range<usize> {
        self.needed.first().unwrap_or(0)..(FANOUT as usize - self.needed.0.leading_zeros() as usize)
    }

    pub(super) fn unavailable(&self, reason: &str) -> DiskError {
        let block = self.span * FANOUT + self.needed.first().unwrap_or(0) as u64;
        DiskError::Unavailable { block, reason: reason.to_owned() }
    }

    pub(super) fn expect_served(&self, otherwise: &str) -> Result<(), DiskError> {
        if self.needed.is_empty() { Ok(()) } else { Err(self.unavailable(otherwise)) }
    }

    /// Does all of the next window that needs nothing from the image.
    pub(super) fn next_window(
        &mut self,
        image_blocks: u64,
        mut overlay: Option<&mut Overlay>,
        scratch: &mut [Block],
        sources: &mut SourcesStatus,
    ) -> Result<(), DiskError> {
        self.span = self.cursor / SPAN_BYTES;
        self.hashes = None;
        if let Op::Read { .. } = self.op {
            sources.overlay.served(self.read_window(overlay.as_deref_mut(), scratch)?);
        } else {
            self.write_window(overlay.as_deref_mut().ok_or(DiskError::ReadOnly)?, scratch)?;
        }
        let in_image = image_blocks.saturating_sub(self.span * FANOUT).min(FANOUT) as usize;
        self.serve_zeros(self.needed & !Slots::range(0..in_image), overlay, sources)
    }

    /// Takes the digests of the window's span, and serves the blocks that they show to be zeros.
    pub(super) fn learn(
        &mut self,
        leaf: Leaf,
        overlay: Option<&mut Overlay>,
        sources: &mut SourcesStatus,
    ) -> Result<(), DiskError> {
        let zeros = match leaf {
            Leaf::Zeros { .. } => self.needed,
            Leaf::Hashes(hashes) => self.hashes.insert(hashes).zero_blocks(self.needed),
        };
        self.serve_zeros(zeros, overlay, sources)
    }

    /// Serves each candidate that is needed and matches its digest. Returns how many did. They
    /// come from a [`crate::HashedBlocks`].
    pub(super) fn offer<'a>(
        &mut self,
        candidates: impl Iterator<Item = (usize, (&'a Block, &'a Digest))>,
        mut overlay: Option<&mut Overlay>,
    ) -> Result<usize, DiskError> {
        let before = self.needed.len();
        self.has_hashed = true;
        for (slot, (block, digest)) in candidates {
            if self.needed.contains(slot)
                && self.hashes.as_ref().is_some_and(|ours| ours.get(slot) == *digest)
            {
                self.serve(slot, block, overlay.as_deref_mut())?;
            }
        }
        Ok(before - self.needed.len())
    }

    /// Gives a read the needed blocks that the pool has. Returns how many those are.
    pub(super) fn take_pooled(&mut self, pool: &mut PoolView) -> Result<usize, DiskError> {
        let Op::Read { .. } = self.op else { return Ok(0) };
        let mut count = 0;
        for (first, blocks) in pool.runs(self.span, self.needed) {
            let slots = first..first + blocks.len();
            let bytes = self.overlap(slots.clone());
            let skipped = (bytes.start - self.offset(first)) as usize;
            let data = &blocks.as_flattened()[skipped..][..(bytes.end - bytes.start) as usize];
            self.request.put(bytes.start - self.range.start, data).map_err(DiskError::Buffer)?;
            self.needed = self.needed & !Slots::range(slots);
            count += blocks.len();
        }
        Ok(count)
    }

    /// The blocks of a read for which anything was hashed.
    pub(super) fn hashed_blocks(&self) -> Option<Range<u64>> {
        (self.has_hashed && matches!(self.op, Op::Read { .. }))
            .then(|| self.range.start / BLOCK_BYTES..self.range.end.div_ceil(BLOCK_BYTES))
    }

    /// Gives a read what the overlay has at `extent`.
    pub(super) fn put(&mut self, extent: &Extent, data: &[u8]) -> Result<(), DiskError> {
        self.request.put(extent.drive_offset - self.range.start, data).map_err(DiskError::Buffer)
    }

    /// Returns how many blocks came from the overlay.
    fn read_window(
        &mut self,
        overlay: Option<&mut Overlay>,
        scratch: &mut [Block],
    ) -> Result<usize, DiskError> {
        let first = self.slot(self.cursor);
        let end = (first + scratch.len()).min(FANOUT as usize);
        self.cursor = self.offset(end).min(self.range.end);
        self.needed = Slots::range(first..self.slot(self.cursor - 1) + 1);
        let Some(overlay) = overlay else { return Ok(0) };
        let held = overlay.held(self.span).map_err(DiskError::Storage)? & self.needed;
        self.needed = self.needed & !held;
        let mut extents = Vec::new();
        for run in held.runs() {
            overlay.locate(self.overlap(run), &mut extents).map_err(DiskError::Storage)?;
        }
        let buffer = scratch.as_flattened_mut();
        for extent in extents {
            match extent.read_ready(buffer).map_err(DiskError::Storage)? {
                true => self.put(&extent, &buffer[..extent.len])?,
                false => self.cold.push(extent),
            }
        }
        Ok(held.len())
    }

    fn write_window(
        &mut self,
        overlay: &mut Overlay,
        scratch: &mut [Block],
    ) -> Result<(), DiskError> {
        let start = self.cursor;
        let first = self.slot(self.cursor);
        let whole_blocks = ((self.range.end - start) / BLOCK_BYTES).min(FANOUT) as usize;
        if !start.is_multiple_of(BLOCK_BYTES) || whole_blocks == 0 {
            self.cursor = self.offset(first + 1).min(self.range.end);
            if !overlay.held(self.span).map_err(DiskError::Storage)?.contains(first) {
                self.needed = Slots::one(first);
                return Ok(());
            }
        } else {
            let most = if let Op::Zero { .. } = self.op { FANOUT as usize } else { scratch.len() };
            self.cursor = self.offset((first + whole_blocks.min(most)).min(FANOUT as usize));
        }
        if overlay.must_wait(start..self.cursor) {
            self.cursor = start;
            self.awaits_flush = true;
            return Ok(());
        }
        self.store(start..self.cursor, overlay, scratch.as_flattened_mut())
    }

    /// Puts these bytes of the request into the overlay.
    fn store(
        &mut self,
        bytes: Range<u64>,
        overlay: &mut Overlay,
        scratch: &mut [u8],
    ) -> Result<(), DiskError> {
        let len = bytes.end - bytes.start;
        if let Op::Zero { .. } = self.op {
            return overlay.zero(bytes.start, len).map_err(DiskError::Storage);
        }
        let data = &mut scratch[..len as usize];
        self.request.get(bytes.start - self.range.start, data).map_err(DiskError::Buffer)?;
        overlay.write(data, bytes.start).map_err(DiskError::Storage)
    }

    fn serve_zeros(
        &mut self,
        slots: Slots,
        mut overlay: Option<&mut Overlay>,
        sources: &mut SourcesStatus,
    ) -> Result<(), DiskError> {
        sources.zeros.served(slots.len());
        slots.iter().try_for_each(|slot| self.serve(slot, &ZEROS, overlay.as_deref_mut()))
    }

    /// Uses the image's `block`: to answer a read, or as the rest of a block that is partly written.
    fn serve(
        &mut self,
        slot: usize,
        block: &Block,
        overlay: Option<&mut Overlay>,
    ) -> Result<(), DiskError> {
        self.needed.remove(slot);
        let offset = self.offset(slot);
        let bytes = self.overlap(slot..slot + 1);
        let within = (bytes.start - offset) as usize..(bytes.end - offset) as usize;
        let at = bytes.start - self.range.start;
        if let Op::Read { .. } = self.op {
            return self.request.put(at, &block[within]).map_err(DiskError::Buffer);
        }
        let overlay = overlay.ok_or(DiskError::ReadOnly)?;
        let mut merged = *block;
        // Another write may have brought the block into the overlay while this one waited.
        if overlay.held(self.span).map_err(DiskError::Storage)?.contains(slot) {
            return self.store(bytes, overlay, &mut merged);
        }
        match self.op {
            Op::Zero { .. } => merged[within].fill(0),
            _ => self.request.get(at, &mut merged[within]).map_err(DiskError::Buffer)?,
        }
        overlay.write(&merged, offset).map_err(DiskError::Storage)
    }

    fn slot(&self, offset: u64) -> usize {
        (offset / BLOCK_BYTES - self.span * FANOUT) as usize
    }

    fn offset(&self, slot: usize) -> u64 {
        self.span * SPAN_BYTES + slot as u64 * BLOCK_BYTES
    }

    /// The request's bytes within these blocks of the span.
    fn overlap(&self, slots: Range<usize>) -> Range<u64> {
        self.offset(slots.start).max(self.range.start)..self.offset(slots.end).min(self.range.end)
    }
}
