//! The shape of a stream's hash tree, which follows from its size alone.
//!
//! Data blocks have height 0, leaves height 1, and the root the greatest height. The blocks under
//! one leaf are a *span*, the unit in which the host checks and repairs.

use std::ops::Range;

use derive_more::{BitAnd, BitOr, Not};

use crate::{BLOCK_BYTES, BLOCK_SIZE, Block, Digest, FormatError};

/// Digests in a hash block.
pub const FANOUT: u64 = 128;
/// The data under one leaf.
pub const SPAN_BYTES: u64 = FANOUT * BLOCK_BYTES;
pub const MAX_STREAM_SIZE: u64 = 1 << 40;
const MAX_HEIGHT: usize = 4;

/// A hash block's place in the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId {
    pub height: u8,
    pub index: u64,
}

impl NodeId {
    pub fn leaf(span: u64) -> Self {
        Self { height: 1, index: span }
    }

    /// The node at `height` above `span`.
    pub fn above(span: u64, height: u8) -> Self {
        Self { height, index: span / FANOUT.pow(u32::from(height) - 1) }
    }

    pub fn parent(self) -> Self {
        Self { height: self.height + 1, index: self.index / FANOUT }
    }

    pub fn child(self, slot: usize) -> Self {
        Self { height: self.height - 1, index: self.index * FANOUT + slot as u64 }
    }

    /// Which of its parent's children it is.
    pub fn slot(self) -> usize {
        (self.index % FANOUT) as usize
    }

    /// The first span after those under this node.
    pub fn end_span(self) -> u64 {
        (self.index + 1) * FANOUT.pow(u32::from(self.height) - 1)
    }
}

/// A set of one node's children, most often blocks of a span.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BitAnd, BitOr, Not)]
pub struct Slots(pub u128);

impl Slots {
    pub const NONE: Self = Self(0);

    /// `range` must end at or before [`FANOUT`].
    pub fn range(range: Range<usize>) -> Self {
        let below = |end: usize| u128::MAX.checked_shr(128 - end as u32).unwrap_or(0);
        Self(below(range.end) & !below(range.start))
    }

    pub fn one(slot: usize) -> Self {
        Self(1 << slot)
    }

    pub fn contains(self, slot: usize) -> bool {
        self.0 >> slot & 1 == 1
    }

    pub fn insert(&mut self, slot: usize) {
        self.0 |= 1 << slot;
    }

    pub fn remove(&mut self, slot: usize) {
        self.0 &= !(1 << slot);
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn first(self) -> Option<usize> {
        (!self.is_empty()).then(|| self.0.trailing_zeros() as usize)
    }

    /// How many members come before `slot`.
    pub fn rank(self, slot: usize) -> usize {
        (self & Self::range(0..slot)).len()
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || self.first().inspect(|&slot| self.remove(slot)))
    }

    /// The members as maximal ranges, in order.
    pub fn runs(mut self) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let start = self.first()?;
            let run = start..start + (self.0 >> start).trailing_ones() as usize;
            self = self & !Self::range(run.clone());
            Some(run)
        })
    }
}

impl FromIterator<usize> for Slots {
    fn from_iter<I: IntoIterator<Item = usize>>(slots: I) -> Self {
        slots.into_iter().fold(Self::NONE, |set, slot| set | Self::one(slot))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HashBlock(pub Block);

impl Default for HashBlock {
    fn default() -> Self {
        Self([0; BLOCK_SIZE])
    }
}

impl HashBlock {
    pub fn get(&self, slot: usize) -> Digest {
        Digest(self.0.as_chunks().0[slot])
    }

    pub fn set(&mut self, slot: usize, digest: Digest) {
        self.0.as_chunks_mut().0[slot] = digest.0;
    }

    /// Those of a leaf's `slots` that name a block of zeros.
    pub fn zero_blocks(&self, slots: Slots) -> Slots {
        slots.iter().filter(|&slot| self.get(slot) == Digest::ZERO_BLOCK).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Geometry {
    size: u64,
    height: u8,
    /// By height: the digest of a full subtree of zeros, and of the last one, which may be short.
    zero_digests: [(Digest, Digest); MAX_HEIGHT + 1],
}

impl Geometry {
    pub fn new(size: u64) -> Result<Self, FormatError> {
        if !(1..=MAX_STREAM_SIZE).contains(&size) {
            return Err(FormatError::Size(size));
        }
        let zero_digests = [(Digest::ZERO_BLOCK, Digest::ZERO_BLOCK); MAX_HEIGHT + 1];
        let mut geometry = Self { size, height: 1, zero_digests };
        while geometry.count(geometry.height) > 1 {
            geometry.height += 1;
        }
        for height in 1..=geometry.height {
            let last = geometry.count(height) - 1;
            let digest =
                |index| geometry.digest_of(&geometry.zero_hashes(NodeId { height, index }));
            geometry.zero_digests[usize::from(height)] = (digest(0), digest(last));
        }
        Ok(geometry)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn blocks(&self) -> u64 {
        self.size.div_ceil(BLOCK_BYTES)
    }

    pub fn spans(&self) -> u64 {
        self.count(1)
    }

    pub fn root(&self) -> NodeId {
        NodeId { height: self.height, index: 0 }
    }

    /// How many nodes have this height.
    pub fn count(&self, height: u8) -> u64 {
        self.blocks().div_ceil(FANOUT.pow(height.into()))
    }

    /// The children that `node` has; none if it lies past the end.
    pub fn children(&self, node: NodeId) -> Slots {
        let left = self.count(node.height - 1).saturating_sub(node.index.saturating_mul(FANOUT));
        Slots::range(0..left.min(FANOUT) as usize)
    }

    /// The nodes from the root down to the leaf of `span`.
    pub fn path(&self, span: u64) -> impl Iterator<Item = NodeId> + use<> {
        (1..=self.height).rev().map(move |height| NodeId::above(span, height))
    }

    /// Where dm-verity keeps `node`, in blocks: the levels lie end to end, the root first.
    pub fn position(&self, node: NodeId) -> u64 {
        (node.height + 1..=self.height).map(|height| self.count(height)).sum::<u64>() + node.index
    }

    /// The digest that `node` has if every block under it is zero.
    pub fn zero_digest(&self, node: NodeId) -> Digest {
        let (full, last) = self.zero_digests[usize::from(node.height)];
        if node.index + 1 == self.count(node.height) { last } else { full }
    }

    /// What `node` holds if every block under it is zero.
    pub fn zero_hashes(&self, node: NodeId) -> HashBlock {
        let mut hashes = HashBlock::default();
        for slot in self.children(node).iter() {
            hashes.set(slot, self.zero_digest(node.child(slot)));
        }
        hashes
    }

    /// The digest by which a hash block's parent knows it.
    pub fn digest_of(&self, hashes: &HashBlock) -> Digest {
        // dm-verity gives a stream of one block no tree: that block's digest is the root.
        if self.blocks() == 1 && crate::is_zero(&hashes.0[size_of::<Digest>()..]) {
            return hashes.get(0);
        }
        Digest::of(&hashes.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heights_change_at_powers_of_the_fanout() {
        let height = |size| Geometry::new(size).unwrap().root().height;
        assert_eq!([1, 1 << 19, (1 << 19) + 1].map(height), [1, 1, 2]);
        assert_eq!([1 << 26, (1 << 26) + 1, MAX_STREAM_SIZE].map(height), [2, 3, 4]);
        for size in [0, MAX_STREAM_SIZE + 1] {
            assert_eq!(Geometry::new(size), Err(FormatError::Size(size)));
        }
    }

    #[test]
    fn slots_split_into_runs() {
        let slots = Slots::range(0..3) | Slots::one(7) | Slots::range(120..128);
        assert_eq!(slots.runs().collect::<Vec<_>>(), [0..3, 7..8, 120..128]);
        assert_eq!((slots.len(), slots.rank(7), slots.rank(127)), (12, 3, 11));
        assert_eq!(Slots::range(0..128).runs().next(), Some(0..128));
        assert_eq!(slots.iter().collect::<Slots>(), slots);
    }
}
