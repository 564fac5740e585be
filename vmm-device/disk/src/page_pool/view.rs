//! The pool as one verified disk sees it: the segments that are mapped, and what there is to report.

use std::ops::Range;
use std::sync::Arc;

use rekindle_format::{Block, Slots};

use super::link::{MAX_READ_BLOCKS, MAX_READS, Report};
use super::segment::{Layout, MAX_SEGMENTS, Segment};

/// The default is a disk that has no pool.
#[derive(Default)]
pub(crate) struct PoolView {
    layout: Option<Layout>,
    /// By their numbers, up to the highest that it has had.
    segments: Vec<Option<Arc<Segment>>>,
    pub(super) report: Report,
}

impl PoolView {
    pub(super) fn new(layout: Layout) -> Self {
        Self { layout: Some(layout), ..Self::default() }
    }

    pub(super) fn set(&mut self, index: usize, segment: Option<Arc<Segment>>) {
        if index < MAX_SEGMENTS {
            self.segments.resize(self.segments.len().max(index + 1), None);
            self.segments[index] = segment;
        }
    }

    /// Each run of the `wanted` blocks of `span` that the pool has, with its first slot.
    pub(crate) fn runs(
        &mut self,
        span: u64,
        wanted: Slots,
    ) -> impl Iterator<Item = (usize, &[Block])> {
        let used = &mut self.report.used_segments;
        let found = self.layout.and_then(|layout| {
            let (index, span) = layout.locate(span);
            let runs = self.segments.get(index)?.as_ref()?.runs(span, wanted);
            Some(runs.inspect(move |_| *used |= 1 << index))
        });
        found.into_iter().flatten()
    }

    /// A read did not find its blocks in the page cache.
    pub(crate) fn note_wait(&mut self) {
        self.report.has_waited = true;
    }

    /// A read has had to hash some of these blocks.
    pub(crate) fn note_miss(&mut self, blocks: Range<u64>) {
        let has_room = self.layout.is_some() && self.report.reads.len() < MAX_READS;
        match self.report.reads.last_mut() {
            Some(last)
                if last.end == blocks.start && blocks.end - last.start <= MAX_READ_BLOCKS =>
            {
                last.end = blocks.end;
            }
            _ if has_room => self.report.reads.push(blocks),
            _ => {}
        }
    }
}
