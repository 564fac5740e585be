//! Tree nodes: a dm-verity hash block, and the index that says where its children are stored.
//!
//! The indexes form a tree of their own, of the same shape: each holds the digests of those
//! below it. A node travels as one frame, so a level of both trees costs one request.

use serde::{Deserialize, Serialize};

use crate::varint::{self, take_array};
use crate::{BLOCK_SIZE, Digest, FANOUT, FormatError, Geometry, HashBlock, NodeId, Slots};

/// What encryption adds to a frame.
pub const TAG_SIZE: usize = 16;

const DIGEST_SIZE: usize = size_of::<Digest>();
const BITMAP_SIZE: usize = size_of::<Slots>();
const LENGTH_BYTES: usize = 3;
const OFFSET_BYTES: usize = 6;

/// Where a frame lies, in the address space of the release's packs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Location {
    pub offset: u64,
    pub length: u32,
}

impl Location {
    /// All the packs of a release end before this.
    pub const LIMIT: u64 = 1 << (7 * OFFSET_BYTES);

    pub fn end(self) -> u64 {
        self.offset.saturating_add(self.length.into())
    }

    /// The offset is left out if it is `cursor`, which follows the furthest frame so far.
    pub(crate) fn put(self, bytes: &mut Vec<u8>, cursor: &mut u64) {
        let jumps = self.offset != *cursor;
        varint::put(bytes, u64::from(self.length) << 1 | u64::from(jumps));
        if jumps {
            varint::put(bytes, self.offset);
        }
        *cursor = self.end().max(*cursor);
    }

    pub(crate) fn take(bytes: &mut &[u8], cursor: &mut u64) -> Option<Self> {
        let head = varint::take(bytes, LENGTH_BYTES)?;
        let offset = if head & 1 == 1 { varint::take(bytes, OFFSET_BYTES)? } else { *cursor };
        let location = Self { offset, length: (head >> 1) as u32 };
        *cursor = location.end().max(*cursor);
        Some(location)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    #[serde(flatten)]
    pub location: Location,
    pub sha256: Digest,
}

/// A child that is not all zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Child {
    pub location: Location,
    /// The digest of the child's own index; `None` for a data block.
    pub index_digest: Option<Digest>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Index {
    stored: Slots,
    children: Vec<Child>,
}

impl Index {
    /// No encoded index of a node of this height is longer.
    pub const fn max_size(height: u8) -> usize {
        let digest = if height > 1 { DIGEST_SIZE } else { 0 };
        BITMAP_SIZE + FANOUT as usize * (LENGTH_BYTES + OFFSET_BYTES + digest)
    }

    pub fn get(&self, slot: usize) -> Option<Child> {
        self.stored.contains(slot).then(|| self.children[self.stored.rank(slot)])
    }

    pub fn stored(&self) -> Slots {
        self.stored
    }

    /// Children are added in the order of their slots.
    pub(crate) fn push(&mut self, slot: usize, child: Child) {
        self.stored.insert(slot);
        self.children.push(child);
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = self.stored.0.to_le_bytes().to_vec();
        let mut cursor = 0;
        for Child { location, index_digest } in &self.children {
            location.put(&mut bytes, &mut cursor);
            bytes.extend(index_digest.iter().flat_map(|digest| digest.0));
        }
        bytes
    }

    /// Reads the index that `bytes` start with and checks it. Returns it and its encoding.
    pub fn decode<'a>(
        bytes: &'a [u8],
        height: u8,
        expected: &Digest,
    ) -> Result<(Self, &'a [u8]), FormatError> {
        let mut rest = bytes;
        let index = Self::parse(&mut rest, height).ok_or(FormatError::Mismatch("index"))?;
        let encoded = &bytes[..bytes.len() - rest.len()];
        if Digest::of(encoded) != *expected {
            return Err(FormatError::Mismatch("index"));
        }
        Ok((index, encoded))
    }

    /// Checks nothing but its form.
    pub fn parse(bytes: &mut &[u8], height: u8) -> Option<Self> {
        let stored = Slots(u128::from_le_bytes(take_array(bytes)?));
        let longest = if height > 1 { Node::MAX_FRAME_SIZE } else { BLOCK_SIZE };
        let mut children = Vec::with_capacity(stored.len());
        let mut cursor = 0;
        for _ in stored.iter() {
            let location = Location::take(bytes, &mut cursor)?;
            if !(1..=longest + TAG_SIZE).contains(&(location.length as usize)) {
                return None;
            }
            let index_digest = if height > 1 { Some(Digest(take_array(bytes)?)) } else { None };
            children.push(Child { location, index_digest });
        }
        Some(Self { stored, children })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub hashes: HashBlock,
    pub index: Index,
}

impl Node {
    pub const MAX_FRAME_SIZE: usize = Index::max_size(2) + BLOCK_SIZE;

    /// The node above nothing but zeros.
    pub fn zero(geometry: &Geometry, id: NodeId) -> Self {
        Self { hashes: geometry.zero_hashes(id), index: Index::default() }
    }

    /// The stored children of a node that is no leaf, each with its digest and its frame.
    pub fn children(&self, id: NodeId) -> Vec<(NodeId, Digest, Pointer)> {
        let child = |slot| {
            let child = self.index.get(slot)?;
            let pointer = Pointer { location: child.location, sha256: child.index_digest? };
            Some((id.child(slot), self.hashes.get(slot), pointer))
        };
        self.index.stored().iter().filter_map(child).collect()
    }

    /// The node's frame, and the digest of its index.
    pub fn encode(&self) -> (Vec<u8>, Digest) {
        let mut frame = self.index.encode();
        let index_digest = Digest::of(&frame);
        frame.extend(self.index.stored.iter().flat_map(|slot| self.hashes.get(slot).0));
        (frame, index_digest)
    }

    /// Reads a frame and checks it against both digests. Returns the node and its encoded index.
    pub fn decode<'a>(
        frame: &'a [u8],
        geometry: &Geometry,
        id: NodeId,
        digest: &Digest,
        index_digest: &Digest,
    ) -> Result<(Self, &'a [u8]), FormatError> {
        let (index, encoded) = Index::decode(frame, id.height, index_digest)?;
        let (digests, rest) = frame[encoded.len()..].as_chunks();
        let mut hashes = geometry.zero_hashes(id);
        for (slot, digest) in index.stored.iter().zip(digests) {
            hashes.set(slot, Digest(*digest));
        }
        let fits = rest.is_empty()
            && digests.len() == index.stored.len()
            && (index.stored & !geometry.children(id)).is_empty();
        if !fits || geometry.digest_of(&hashes) != *digest {
            return Err(FormatError::Mismatch("hash block"));
        }
        Ok((Self { hashes, index }, encoded))
    }
}
