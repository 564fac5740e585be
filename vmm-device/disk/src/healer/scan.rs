//! Compares spans of a disk file with the tree.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{iter, thread};

use rekindle_format::{Block, Digest, FANOUT, Geometry, NodeId, SPAN_BYTES, Slots, hash_blocks};

use crate::{BlockBuffer, Leaf, Storage, read_blocks};

#[derive(Default)]
pub(super) struct ScanResult {
    pub(super) wrong: Slots,
    /// The wrong blocks that can be read and are not zeros.
    pub(super) stray: Slots,
}

/// The end of the spans from `span` on that should be zeros and are holes: sound without a read.
pub(super) fn untouched_zeros_end(disk: &dyn Storage, span: u64, leaf: &Leaf) -> u64 {
    match leaf {
        Leaf::Zeros { end_span } => (disk.next_data(span * SPAN_BYTES) / SPAN_BYTES).min(*end_span),
        Leaf::Hashes(_) => span,
    }
}

/// Scans `spans` on as many threads as there are `scratches`, this one among them.
pub(super) fn scan_all(
    disk: &dyn Storage,
    geometry: &Geometry,
    spans: &[(u64, Leaf)],
    scratches: &mut [BlockBuffer],
) -> Vec<(u64, ScanResult)> {
    let next = AtomicUsize::new(0);
    let work = &|scratch: &mut BlockBuffer| {
        iter::from_fn(|| spans.get(next.fetch_add(1, Ordering::Relaxed)))
            .map(|(span, leaf)| (*span, scan(disk, geometry, *span, leaf, scratch)))
            .collect::<Vec<_>>()
    };
    let Some((own, others)) = scratches.split_first_mut() else { return Vec::new() };
    thread::scope(|scope| {
        // A thread that cannot be started leaves its part to the others.
        let start =
            |scratch| thread::Builder::new().spawn_scoped(scope, move || work(scratch)).ok();
        let helpers: Vec<_> = others.iter_mut().take(spans.len() / 2).filter_map(start).collect();
        let mut all = work(own);
        for helper in helpers {
            all.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        all
    })
}

pub(super) fn scan(
    disk: &dyn Storage,
    geometry: &Geometry,
    span: u64,
    leaf: &Leaf,
    scratch: &mut [Block],
) -> ScanResult {
    let slots = geometry.children(NodeId::leaf(span));
    let expected = |slot| match leaf {
        Leaf::Hashes(hashes) => hashes.get(slot),
        Leaf::Zeros { .. } => Digest::ZERO_BLOCK,
    };
    let mut findings = ScanResult::default();
    if disk.next_data(span * SPAN_BYTES) / SPAN_BYTES > span {
        findings.wrong =
            slots.iter().filter(|&slot| expected(slot) != Digest::ZERO_BLOCK).collect();
        return findings;
    }
    let read = |slot: usize, blocks: &mut [Block]| {
        read_blocks(geometry, span * FANOUT + slot as u64, blocks, |to, at| disk.read(to, at))
            .is_ok()
    };
    let blocks = &mut scratch[..slots.len()];
    let readable = match read(0, blocks) {
        true => slots,
        // One bad sector fails the large read, and must not condemn its neighbours.
        false => slots.iter().filter(|&slot| read(slot, &mut blocks[slot..=slot])).collect(),
    };
    let mut found = [Digest::ZERO_BLOCK; FANOUT as usize];
    hash_blocks(readable.iter().map(|slot| (slot, &blocks[slot])), &mut found);
    let differing: Slots = readable.iter().filter(|&slot| found[slot] != expected(slot)).collect();
    findings.wrong = differing | slots & !readable;
    findings.stray = differing.iter().filter(|&slot| found[slot] != Digest::ZERO_BLOCK).collect();
    findings
}
