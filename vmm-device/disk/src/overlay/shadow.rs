//! Shadow paging: chooses the side on which a block is written, so that no write touches a place
//! that a map on the disk may point to, and when an old place is freed. It does no I/O.
//!
//! To punch a hole costs far more than to write a block, and a block that is overwritten once usually
//! is again. So scattered places keep their space until that runs short.

use rekindle_format::overlay::layout::{Placement, Sides};
use rekindle_format::{BlockSet, Slots};

/// A flush that leaves more places behind than this frees their runs of at least that length.
const BULK_BLOCKS: usize = 1024;
const LONG_RUN: usize = 32;

pub(super) type Places = [BlockSet; 2];

/// What the next flush frees.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Freeing {
    /// What was discarded, and the long runs of a large overwrite.
    #[default]
    Usual,
    LongRuns,
    All,
}

#[derive(Default)]
pub(super) struct Shadows {
    /// In use, and first written since the last flush began.
    fresh: Places,
    /// No longer in use, but the next flush is the first to say so.
    retired: Places,
    /// Those of them whose blocks were discarded.
    discarded: Places,
    /// As `retired`, for the flush that is under way, which keeps the first and frees the second.
    retiring: Places,
    freeing: Places,
    /// They take space, and nothing points to them.
    spare: Places,
    pub(super) next: Freeing,
    /// Whether the places that earlier processes left are among the spare ones.
    pub(super) knows_all: bool,
}

impl Shadows {
    /// The places of a span that must not be touched.
    pub(super) fn protected(&self, span: u64, now: Placement) -> Sides {
        [0, 1].map(|side| {
            let flushed = now.sides[side] & !self.fresh[side].get(span);
            let unused = [&self.retired, &self.retiring, &self.freeing];
            unused.iter().fold(flushed, |all, places| all | places[side].get(span))
        })
    }

    /// `None` if a block has no place before another flush has ended.
    pub(super) fn choose(&self, span: u64, slots: Slots, now: Placement) -> Option<Sides> {
        let protected = self.protected(span, now);
        let second = slots & (protected[0] | (now.sides[1] & !protected[1]));
        (second & protected[1]).is_empty().then(|| [slots & !second, second])
    }

    pub(super) fn note(&mut self, span: u64, before: Placement, after: Placement) {
        for side in (0..2).filter(|&side| before.sides[side] != after.sides[side]) {
            let left = before.sides[side] & !after.sides[side];
            let taken = after.sides[side] & !before.sides[side];
            if !left.is_empty() {
                let flushed = left & !self.fresh[side].get(span);
                self.retired[side].insert(span, flushed);
                self.discarded[side].insert(span, flushed & after.zeros);
                self.fresh[side].remove(span, left);
            }
            self.fresh[side].insert(span, taken);
            self.spare[side].remove(span, taken);
        }
    }

    /// Counts the other place of each block of a span as spare, in case it takes space.
    pub(super) fn assume_spare(&mut self, span: u64, now: Placement) {
        for (side, protected) in self.protected(span, now).into_iter().enumerate() {
            self.spare[side].insert(span, now.sides[1 - side] & !protected);
        }
    }

    /// How many places take space, and are not in use.
    pub(super) fn unused(&self) -> usize {
        let all = [&self.retired, &self.retiring, &self.freeing, &self.spare];
        all.into_iter().flatten().map(BlockSet::len).sum()
    }

    pub(super) fn has_discards(&self) -> bool {
        self.discarded.iter().any(|places| !places.is_empty())
    }

    /// Returns the places that the flush is to free, once it has succeeded.
    pub(super) fn begin_flush(&mut self) -> &Places {
        let what = std::mem::take(&mut self.next);
        self.fresh = Places::default();
        self.retiring = std::mem::take(&mut self.retired);
        self.freeing = std::mem::take(&mut self.discarded);
        if what != Freeing::Usual {
            move_to(&mut self.retiring, &mut self.spare);
        }
        let is_bulk = self.retiring.iter().map(BlockSet::len).sum::<usize>() > BULK_BLOCKS;
        let shortest = match what {
            Freeing::All => 1,
            Freeing::Usual if !is_bulk => usize::MAX,
            _ => LONG_RUN,
        };
        for (kept, freed) in self.retiring.iter_mut().zip(&mut self.freeing) {
            for (span, slots) in kept.spans() {
                let runs = slots.runs().filter(|run| run.len() >= shortest);
                runs.for_each(|run| freed.insert(span, Slots::range(run)));
            }
            freed.spans().for_each(|(span, slots)| kept.remove(span, slots));
        }
        &self.freeing
    }

    pub(super) fn end_flush(&mut self, has_succeeded: bool) {
        if has_succeeded {
            move_to(&mut self.spare, &mut self.retiring);
            self.freeing = Places::default();
        } else {
            move_to(&mut self.retired, &mut self.retiring);
            move_to(&mut self.retired, &mut self.freeing);
        }
    }
}

fn move_to(to: &mut Places, from: &mut Places) {
    to.iter_mut().zip(std::mem::take(from)).for_each(|(to, from)| to.extend(&from));
}
