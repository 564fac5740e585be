//! Deltas: how to put a stream's leaves together from those of its parent, so that a host which
//! has the parent fetches no digest twice.
//!
//! A delta only saves fetches. What it gives is checked like a fetched node.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use crate::varint::{self, take_array};
use crate::{Child, Digest, FANOUT, Geometry, Location, Node, NodeId};

const MAX_SIZE: usize = 512 << 10;
const NUMBER_BYTES: usize = 5;
/// The kinds of run, in the two low bits of its length.
const ZEROS: u64 = 0;
const COPIED: u64 = 1;
const LISTED: u64 = 2;

#[derive(Default)]
pub struct Delta {
    bytes: Vec<u8>,
    /// By span: where its runs are.
    leaves: HashMap<u64, Range<usize>>,
}

impl Delta {
    pub const MAX_FRAME_SIZE: usize = MAX_SIZE + MAX_SIZE / 16;

    /// `None` if it is not understood.
    pub fn decode(frame: &[u8]) -> Option<Self> {
        let bytes = zstd::bulk::decompress(frame, MAX_SIZE).ok()?;
        let mut leaves = HashMap::new();
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let span = varint::take(&mut rest, NUMBER_BYTES)?;
            let length = varint::take(&mut rest, NUMBER_BYTES)? as usize;
            let start = bytes.len() - rest.len();
            rest = rest.get(length..)?;
            leaves.insert(span, start..start + length);
        }
        Some(Self { bytes, leaves })
    }

    /// The leaf of `span`, unchecked. `parent` gives the parent's leaves by their span.
    pub fn rebuild(
        &self,
        geometry: &Geometry,
        span: u64,
        mut parent: impl FnMut(u64) -> Option<Node>,
    ) -> Option<Node> {
        let runs = &mut &self.bytes[self.leaves.get(&span)?.clone()];
        let mut leaf = Node::zero(geometry, NodeId::leaf(span));
        let mut sources = HashMap::new();
        let mut cursor = 0;
        let mut next = 0;
        while !runs.is_empty() {
            let head = varint::take(runs, NUMBER_BYTES)?;
            let slots = next..next + (head >> 2);
            next = Some(slots.end).filter(|end| *end <= FANOUT)?;
            let first = match head & 3 {
                ZEROS => continue,
                COPIED => Some(varint::take(runs, NUMBER_BYTES)?),
                LISTED => None,
                _ => return None,
            };
            for (step, slot) in (0..).zip(slots) {
                let (location, digest) = match first.map(|first| first + step) {
                    Some(block) => {
                        let span = block / FANOUT;
                        let source =
                            sources.entry(span).or_insert_with(|| parent(span)).as_ref()?;
                        let slot = (block % FANOUT) as usize;
                        (source.index.get(slot)?.location, source.hashes.get(slot))
                    }
                    None => (Location::take(runs, &mut cursor)?, Digest(take_array(runs)?)),
                };
                leaf.hashes.set(slot as usize, digest);
                leaf.index.push(slot as usize, Child { location, index_digest: None });
            }
        }
        Some(leaf)
    }

    /// `sources` has, for each slot, the parent's block that has the same frame. A leaf that is
    /// mostly new is left out, and so is one that there is no room for.
    pub(crate) fn add(&mut self, span: u64, leaf: &Node, sources: &[Option<u64>]) {
        if 2 * sources.iter().flatten().count() < leaf.index.stored().len() {
            return;
        }
        let slots = Vec::from_iter(
            sources.iter().enumerate().map(|(slot, from)| (slot, leaf.index.get(slot), *from)),
        );
        let mut runs = Vec::new();
        let mut cursor = 0;
        for run in slots.chunk_by(|(_, child, from), (_, next, next_from)| {
            child.is_some() == next.is_some() && from.map(|block| block + 1) == *next_from
        }) {
            let length = (run.len() as u64) << 2;
            match run[0] {
                (_, None, _) => varint::put(&mut runs, length | ZEROS),
                (_, _, Some(first)) => {
                    varint::put(&mut runs, length | COPIED);
                    varint::put(&mut runs, first);
                }
                _ => {
                    varint::put(&mut runs, length | LISTED);
                    for (slot, child, _) in run {
                        child.iter().for_each(|it| it.location.put(&mut runs, &mut cursor));
                        runs.extend(leaf.hashes.get(*slot).0);
                    }
                }
            }
        }
        if self.bytes.len() + runs.len() + 2 * NUMBER_BYTES <= MAX_SIZE {
            varint::put(&mut self.bytes, span);
            varint::put(&mut self.bytes, runs.len() as u64);
            self.bytes.extend(runs);
        }
    }

    /// `None` if it has no leaf.
    pub(crate) fn encode(&self) -> Option<io::Result<Vec<u8>>> {
        (!self.bytes.is_empty()).then(|| zstd::bulk::compress(&self.bytes, 9))
    }
}
