//! Shadow paging: chooses the side on which a block is written, so that no write touches a place
//! that a map on the disk may point to. It does no I/O.

use rekindle_format::overlay::layout::{Placement, Sides};
use rekindle_format::{BlockSet, Slots};

/// So many places that nothing points to keep their space, since a block that is overwritten once
/// usually is again.
const MAX_SPARE_BLOCKS: usize = 1024;

pub(super) type Places = [BlockSet; 2];

#[derive(Default)]
pub(super) struct Shadows {
    /// In use, and first written since the last flush began.
    fresh: Places,
    /// No longer in use, but the next flush is the first to say so.
    retired: Places,
    /// The same for the flush that is under way, or it is freeing them.
    retiring: Places,
    spare: Places,
    is_freeing: bool,
    /// The next flush is to free all that it can.
    pub(super) wants_space: bool,
}

impl Shadows {
    /// `None` if a block has no place before another flush has ended.
    pub(super) fn choose(&self, span: u64, slots: Slots, now: Placement) -> Option<Sides> {
        let flushed = |side: usize| now.sides[side] & !self.fresh[side].get(span);
        let busy =
            |side| flushed(side) | self.retired[side].get(span) | self.retiring[side].get(span);
        let second = slots & (busy(0) | (now.sides[1] & !flushed(1)));
        (second.is_empty() || (second & busy(1)).is_empty()).then(|| [slots & !second, second])
    }

    /// Those of the places in use that no map on the disk points to.
    pub(super) fn fresh(&self, span: u64) -> Sides {
        self.fresh.each_ref().map(|fresh| fresh.get(span))
    }

    pub(super) fn note(&mut self, span: u64, before: Sides, after: Sides) {
        for side in (0..2).filter(|&side| before[side] != after[side]) {
            let left = before[side] & !after[side];
            let taken = after[side] & !before[side];
            if !left.is_empty() {
                self.retired[side].insert(span, left & !self.fresh[side].get(span));
                self.fresh[side].remove(span, left);
            }
            self.fresh[side].insert(span, taken);
            self.spare[side].remove(span, taken);
        }
    }

    /// How many places take space, and are not in use.
    pub(super) fn unused(&self) -> usize {
        [&self.retired, &self.retiring, &self.spare].into_iter().flatten().map(BlockSet::len).sum()
    }

    /// Returns the places that the flush is to free, once it has succeeded.
    pub(super) fn begin_flush(&mut self) -> Option<&Places> {
        self.is_freeing = std::mem::take(&mut self.wants_space) || self.unused() > MAX_SPARE_BLOCKS;
        self.fresh = Places::default();
        move_to(&mut self.retiring, &mut self.retired);
        if self.is_freeing {
            move_to(&mut self.retiring, &mut self.spare);
        }
        self.is_freeing.then_some(&self.retiring)
    }

    pub(super) fn end_flush(&mut self, has_succeeded: bool) {
        match (has_succeeded, self.is_freeing) {
            (false, _) => move_to(&mut self.retired, &mut self.retiring),
            (true, false) => move_to(&mut self.spare, &mut self.retiring),
            (true, true) => self.retiring = Places::default(),
        }
    }
}

fn move_to(to: &mut Places, from: &mut Places) {
    to.iter_mut().zip(std::mem::take(from)).for_each(|(to, from)| to.extend(&from));
}
