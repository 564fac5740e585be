//! Compares one span of a disk file with the tree.

use std::slice;

use rekindle_format::{BLOCK_BYTES, Block, Digest, FANOUT, Geometry, NodeId, Slots, is_zero};

use crate::{Leaf, Storage, read_blocks};

const SPAN_BYTES: u64 = FANOUT * BLOCK_BYTES;

#[derive(Default)]
pub(super) struct Findings {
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

pub(super) fn scan(
    disk: &dyn Storage,
    geometry: &Geometry,
    span: u64,
    leaf: &Leaf,
    scratch: &mut [Block],
) -> Findings {
    let slots = geometry.children(NodeId::leaf(span));
    let expected = |slot| match leaf {
        Leaf::Hashes(hashes) => hashes.get(slot),
        Leaf::Zeros { .. } => Digest::ZERO_BLOCK,
    };
    let mut findings = Findings::default();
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
    let all_read = read(0, blocks);
    for (slot, block) in blocks.iter_mut().enumerate() {
        // One bad sector fails the large read, and must not condemn its neighbours.
        if !all_read && !read(slot, slice::from_mut(block)) {
            findings.wrong.insert(slot);
        } else if Digest::of_block(block) != expected(slot) {
            findings.wrong.insert(slot);
            if !is_zero(block) {
                findings.stray.insert(slot);
            }
        }
    }
    findings
}
