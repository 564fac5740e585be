//! Changes an overlay's blocks, within its quota.

use std::io::{self, ErrorKind};
use std::ops::Range;

use rekindle_format::overlay::layout::{Layout, Placement, SECTOR};
use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Block, FANOUT, Slots};

use super::shadow::Freeing;
use super::{Overlay, flush, slots_of};
use crate::Storage;
use crate::space::Quota;

/// Overwrites may take so many blocks beyond the quota, until a flush gives their old places back.
const OVERDRAFT_BLOCKS: usize = 256;

impl Overlay {
    /// Writes whole blocks of one span, or part of one block that the overlay holds.
    pub(crate) fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        match data.as_chunks() {
            (blocks, []) => self.write_blocks(offset / BLOCK_BYTES, blocks),
            _ => self.change_part(offset, |rest| rest[..data.len()].copy_from_slice(data)),
        }
    }

    /// Like [`Overlay::write`], of zeros that take no space.
    pub(crate) fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let (span, slots) = slots_of(offset, len);
        // Past the image a block reads as zeros until it is written, so `mkfs` and `fstrim` are free.
        let is_past_image = offset >= self.binding().image_size.next_multiple_of(BLOCK_BYTES);
        if is_past_image && (self.held(span)? & slots).is_empty() {
            return Ok(());
        }
        match len < BLOCK_BYTES {
            true => self.change_part(offset, |rest| rest[..len as usize].fill(0)),
            false => self.zero_blocks(span, slots),
        }
    }

    /// Whether a write of these bytes would block until the flush that is under way has ended.
    pub(crate) fn must_wait(&mut self, bytes: Range<u64>) -> bool {
        let (span, slots) = slots_of(bytes.start, bytes.end - bytes.start);
        self.flush.is_some()
            && (self.placement(span).ok().zip(self.shadows.as_ref()))
                .is_some_and(|(now, shadows)| shadows.choose(span, slots, now).is_none())
    }

    /// `change` gets the block from `offset` on.
    fn change_part(&mut self, offset: u64, change: impl FnOnce(&mut [u8])) -> io::Result<()> {
        let mut block = [0; BLOCK_SIZE];
        self.read(&mut block, offset - offset % BLOCK_BYTES)?;
        change(&mut block[(offset % BLOCK_BYTES) as usize..]);
        self.write_blocks(offset / BLOCK_BYTES, &[block])
    }

    pub(super) fn write_blocks(&mut self, first: u64, blocks: &[Block]) -> io::Result<()> {
        self.reclaiming(|overlay| overlay.place(first, blocks))
    }

    pub(super) fn zero_blocks(&mut self, span: u64, slots: Slots) -> io::Result<()> {
        let before = self.reclaiming(|overlay| overlay.prepare(span))?;
        let layout = self.header.layout;
        let mut after = before.without(slots);
        let protected = self.shadows.as_ref().map(|shadows| shadows.protected(span, before));
        if layout == Layout::Unchecked {
            // Its map cannot say "zeros".
            self.punch(span, slots, 0)?;
            after.sides[0] = after.sides[0] | slots;
            return self.set_placement(span, slots, before, after);
        }
        after.zeros = after.zeros | slots;
        self.set_placement(span, slots, before, after)?;
        let had_data = slots & (before.sides[0] | before.sides[1]);
        for (side, protected) in protected.unwrap_or([Slots::NONE, slots]).into_iter().enumerate() {
            // It only gives space back.
            let _ = self.punch(span, had_data & !protected, side);
        }
        Ok(())
    }

    fn punch(&self, span: u64, slots: Slots, side: usize) -> io::Result<()> {
        slots.runs().try_for_each(|run| {
            let offset = self.header.layout.block_offset(span * FANOUT + run.start as u64, side);
            self.file.zero(offset, run.len() as u64 * BLOCK_BYTES)
        })
    }

    /// If `work` finds no space, frees the places that are not in use, and tries once more.
    fn reclaiming<T>(&mut self, work: impl Fn(&mut Self) -> io::Result<T>) -> io::Result<T> {
        let outcome = work(self);
        if !outcome.as_ref().is_err_and(lacks_space) {
            return outcome;
        }
        if self.shadows.as_mut().is_some_and(|it| !std::mem::replace(&mut it.knows_all, true)) {
            for (span, _) in self.data_blocks()?.spans() {
                let now = self.placement(span)?;
                self.shadows.iter_mut().for_each(|shadows| shadows.assume_spare(span, now));
            }
        }
        match self.shadows.as_mut().filter(|shadows| shadows.unused() > 0) {
            Some(shadows) => shadows.next = Freeing::All,
            None => return outcome,
        }
        self.store_map().and_then(|()| work(self))
    }

    fn place(&mut self, first: u64, blocks: &[Block]) -> io::Result<()> {
        let (span, slots) = slots_of(first * BLOCK_BYTES, size_of_val(blocks) as u64);
        let (mut now, sides) = loop {
            let now = self.prepare(span)?;
            let Some(shadows) = &self.shadows else { break (now, [slots, Slots::NONE]) };
            match shadows.choose(span, slots, now) {
                Some(sides) => break (now, sides),
                None if self.flush.is_some() => self.end_flush(),
                None => self.store_map()?,
            }
        };
        for (side, slots) in sides.into_iter().enumerate() {
            for run in slots.runs() {
                let start = span * FANOUT + run.start as u64;
                let data = &blocks[(start - first) as usize..][..run.len()];
                self.write_run(start, data, side, now)?;
                let written = Slots::range(run);
                let mut after = now.without(written);
                after.sides[side] = after.sides[side] | written;
                self.set_placement(span, written, std::mem::replace(&mut now, after), after)?;
            }
        }
        Ok(())
    }

    fn write_run(
        &mut self,
        first: u64,
        blocks: &[Block],
        side: usize,
        now: Placement,
    ) -> io::Result<()> {
        let Self { file, header, quota, digests, shadows, seed, .. } = self;
        let (span, slots) = slots_of(first * BLOCK_BYTES, size_of_val(blocks) as u64);
        let is_overwrite = (slots & !(now.sides[0] | now.sides[1])).is_empty();
        let may_overdraw =
            || is_overwrite && shadows.as_ref().is_some_and(|it| it.unused() < OVERDRAFT_BLOCKS);
        let mut approve = |data: &[u8], offset| {
            let approved = approve(quota, &**file, data, offset);
            approved.or_else(|why| if may_overdraw() { Ok(()) } else { Err(why) })
        };
        let data = blocks.as_flattened();
        let offset = header.layout.block_offset(first, side);
        approve(data, offset)?;
        if header.layout == Layout::Unchecked {
            return file.write(data, offset);
        }
        let allocate = |data: &[u8], at| approve(data, at).and_then(|()| file.write(data, at));
        let sums = digests.get_mut(&**file, span, side, allocate)?;
        let outcome = file.write(data, offset);
        for (number, block) in (first..).zip(blocks) {
            let slot = (number % FANOUT) as usize;
            match &outcome {
                Ok(()) => sums[slot] = seed.sum(number, block),
                Err(_) if now.sides[side].contains(slot) => sums[slot] = seed.wildcard(number),
                Err(_) => {}
            }
        }
        outcome
    }

    /// Does all that can fail before a span is changed, and returns how it stands.
    fn prepare(&mut self, span: u64) -> io::Result<Placement> {
        if self.map.is_full() {
            self.store_map()?;
        }
        flush::check_length(&*self.file, self.header.file_size())?;
        if !self.is_settled {
            // The map that was read may not be the one on the disk yet, if a writer was killed.
            self.sync()?;
        }
        let placement = self.placement(span)?;
        if let Some(at) = self.map.missing_sector(span) {
            // Its block is taken now, within the quota. Nothing points to it before a flush.
            approve(&mut self.quota, &*self.file, &[0; SECTOR], at)?;
            self.file.write(&[0; SECTOR], at)?;
        }
        Ok(placement)
    }

    fn set_placement(
        &mut self,
        span: u64,
        slots: Slots,
        before: Placement,
        after: Placement,
    ) -> io::Result<()> {
        self.changed.iter_mut().for_each(|changed| changed.insert(span, slots));
        if before != after {
            self.map.set(&*self.file, span, after)?;
            self.shadows.iter_mut().for_each(|it| it.note(span, before, after));
        }
        Ok(())
    }
}

fn approve(quota: &mut Option<Quota>, file: &dyn Storage, data: &[u8], at: u64) -> io::Result<()> {
    quota.as_mut().map_or(Ok(()), |quota| quota.approve(file, at, data.len() as u64))
}

fn lacks_space(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
