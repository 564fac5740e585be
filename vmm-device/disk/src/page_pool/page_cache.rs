//! Takes out of the page cache what the pool has made needless, so that the host holds a block once.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::num::NonZero;
use std::ops::Range;

use rekindle_format::{BLOCK_BYTES, FANOUT, Slots};
use rustix::fs::Advice;

use super::link::Report;

/// The page cache holds up to 2 MiB in one piece, and drops only whole ones.
const SPANS_PER_FOLIO: u64 = 4;
const READ_AHEAD_SPANS: u64 = 16;

/// Where the page cache may hold needless blocks, as the first spans of folios.
#[derive(Default)]
pub(super) struct CachedCopies {
    /// Of pooled blocks: since the last call, and the one before. Each is tried twice, since a page
    /// that is dirty or is being read stays.
    recent: [BTreeSet<u64>; 2],
    /// The same, since the drives last paused.
    since_pause: BTreeSet<u64>,
    has_waited: bool,
    is_busy: bool,
}

impl CachedCopies {
    /// Pooled blocks of this span have been read from the file.
    pub(super) fn note(&mut self, span: u64) {
        self.recent[0].insert(span - span % SPANS_PER_FOLIO);
    }

    pub(super) fn note_report(&mut self, report: &Report) {
        self.has_waited |= report.has_waited;
        self.is_busy |= !report.reads.is_empty();
    }

    /// The spans to clear now, each with whether its unread blocks go too. Those are what the kernel
    /// read ahead in vain, if the drives have paused. A file that was cached already keeps them.
    pub(super) fn take_due(&mut self) -> BTreeMap<u64, bool> {
        let [newer, older] = std::mem::take(&mut self.recent);
        let mut due = BTreeMap::new();
        let mut add = |first: u64, count, drops_unread| {
            due.extend((first..first + count).map(|span| (span, drops_unread)));
        };
        newer.union(&older).for_each(|first| add(*first, 2 * SPANS_PER_FOLIO, false));
        self.since_pause.extend(&newer);
        if !std::mem::take(&mut self.is_busy) && newer.is_empty() && !self.since_pause.is_empty() {
            let folios = std::mem::take(&mut self.since_pause);
            if std::mem::take(&mut self.has_waited) {
                folios.into_iter().for_each(|it| add(it, SPANS_PER_FOLIO + READ_AHEAD_SPANS, true));
            }
        }
        self.recent[1] = newer;
        due
    }
}

/// `spans` come in order.
pub(super) fn drop_blocks(file: &File, spans: impl Iterator<Item = (u64, Slots)>) {
    let advise = |blocks: Range<u64>| {
        if let len @ Some(_) = NonZero::new((blocks.end - blocks.start) * BLOCK_BYTES) {
            let _ = rustix::fs::fadvise(file, blocks.start * BLOCK_BYTES, len, Advice::DontNeed);
        }
    };
    let mut pending = 0..0;
    for (span, slots) in spans {
        for run in slots.runs() {
            let first = span * FANOUT + run.start as u64;
            if first != pending.end {
                advise(std::mem::replace(&mut pending, first..first));
            }
            pending.end += run.len() as u64;
        }
    }
    advise(pending);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unread_blocks_go_only_after_cold_reads_and_a_pause() {
        for has_waited in [false, true] {
            let mut copies = CachedCopies::default();
            let report = Report { has_waited, reads: vec![0..1, 2..3], ..Report::default() };
            copies.note(9);
            for is_due in [true, true, false] {
                copies.note_report(&report);
                assert_eq!(copies.take_due().get(&9), is_due.then_some(&false));
            }
            assert_eq!(copies.take_due().get(&20), has_waited.then_some(&true));
            assert!(copies.take_due().is_empty());
        }
    }
}
