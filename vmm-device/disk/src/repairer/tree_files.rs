//! A stream's tree and index as the host keeps them: at fixed places in two sparse files.

use std::io;

use rekindle_format::{
    BLOCK_BYTES, Dictionary, Digest, FormatError, Geometry, HashBlock, Index, Node, NodeId, TreeId,
};

use crate::SharedStorage;

/// The index file has the dictionary's frame, then the indexes of the upper nodes, then those of
/// the leaves, and then the delta's frame.
pub struct TreeFiles {
    pub(super) id: TreeId,
    pub(super) geometry: Geometry,
    tree: SharedStorage,
    pub(super) index: SharedStorage,
}

impl TreeFiles {
    pub(super) const DICTIONARY_AT: u64 = 0;

    pub fn new(id: TreeId, tree: SharedStorage, index: SharedStorage) -> Result<Self, FormatError> {
        Ok(Self { id, geometry: Geometry::new(id.size)?, tree, index })
    }

    /// Whatever lies in the place of node `id`.
    pub(super) fn read_unchecked(&self, id: NodeId) -> Option<Node> {
        self.read_with(id, |mut bytes| Index::parse(&mut bytes, id.height))
    }

    pub(super) fn read(&self, id: NodeId, digest: &Digest, index_digest: &Digest) -> Option<Node> {
        let decode = |bytes: &[u8]| Some(Index::decode(bytes, id.height, index_digest).ok()?.0);
        self.read_with(id, decode).filter(|node| self.geometry.digest_of(&node.hashes) == *digest)
    }

    pub(super) fn write(&self, id: NodeId, hashes: &HashBlock, index: &[u8]) -> io::Result<()> {
        self.tree.write(&hashes.0, self.tree_offset(id))?;
        self.index.write(index, self.index_offset(id))
    }

    /// Puts back a hash block that a client found wrong in the file, though it is in memory here.
    pub(super) fn restore(&self, id: NodeId, hashes: &HashBlock) -> io::Result<()> {
        let mut stored = HashBlock::default();
        if self.tree.read(&mut stored.0, self.tree_offset(id)).is_ok() && stored == *hashes {
            return Ok(());
        }
        self.tree.write(&hashes.0, self.tree_offset(id))
    }

    /// The frame at `offset` of the index file, if it has this digest.
    pub(super) fn frame(&self, offset: u64, length: usize, digest: &Digest) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.index.read(&mut bytes, offset).ok()?;
        (Digest::of(&bytes) == *digest).then_some(bytes)
    }

    pub(super) fn delta_at(&self) -> u64 {
        self.index_offset(NodeId::leaf(self.geometry.spans()))
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.tree.sync().and_then(|()| self.index.sync())
    }

    fn read_with(&self, id: NodeId, decode: impl Fn(&[u8]) -> Option<Index>) -> Option<Node> {
        if id.height > self.geometry.root().height || id.index >= self.geometry.count(id.height) {
            return None;
        }
        let mut bytes = [0; Index::max_size(2)];
        let bytes = &mut bytes[..Index::max_size(id.height)];
        self.index.read(bytes, self.index_offset(id)).ok()?;
        let index = decode(bytes)?;
        let mut hashes = HashBlock::default();
        self.tree.read(&mut hashes.0, self.tree_offset(id)).ok()?;
        Some(Node { hashes, index })
    }

    fn tree_offset(&self, id: NodeId) -> u64 {
        self.geometry.position(id) * BLOCK_BYTES
    }

    fn index_offset(&self, id: NodeId) -> u64 {
        let position = self.geometry.position(id);
        let upper = position.min(self.geometry.position(NodeId::leaf(0)));
        Dictionary::MAX_SIZE as u64
            + upper * Index::max_size(2) as u64
            + (position - upper) * Index::max_size(1) as u64
    }
}
