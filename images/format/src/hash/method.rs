//! One way to hash several blocks at once, and how long it takes.

use std::hint::black_box;
use std::time::{Duration, Instant};

use crate::{Block, Digest};

pub(super) const MAX_LANES: usize = 16;

/// A way to hash blocks that this processor has.
#[derive(Clone, Copy)]
pub struct HashMethod {
    pub name: &'static str,
    /// It takes as long for this many blocks as for one.
    pub lanes: usize,
    pub(super) run: fn(&[&Block], &mut [Digest]),
}

impl HashMethod {
    /// `blocks` and `digests` are equally long.
    pub fn hash(&self, blocks: &[&Block], digests: &mut [Digest]) {
        assert_eq!(blocks.len(), digests.len());
        for (blocks, digests) in blocks.chunks(self.lanes).zip(digests.chunks_mut(self.lanes)) {
            (self.run)(blocks, digests);
        }
    }

    /// How long it takes for `blocks`, if it gets `expected`. That is the least of a few tries, since
    /// the first wakes the vector unit and any may be interrupted.
    pub(super) fn time(&self, blocks: &[&Block], expected: &[Digest]) -> Option<Duration> {
        (0..4).try_fold(Duration::MAX, |least, _| {
            let mut digests = [Digest::ZERO_BLOCK; MAX_LANES];
            let began = Instant::now();
            self.hash(black_box(&blocks[..self.lanes]), &mut digests[..self.lanes]);
            (digests[..self.lanes] == expected[..self.lanes]).then(|| least.min(began.elapsed()))
        })
    }
}
