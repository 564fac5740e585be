//! Turns a stream's blocks into frames, a tree and an index, in one pass.
//!
//! Equal blocks, and equal subtrees, are stored once. The children of one node are written side by
//! side, so that a host fetches them in one request. Runs of zeros cost no work.

use std::collections::HashMap;
use std::io;

use crate::{
    BootProfile, Child, Dictionary, Digest, FANOUT, Geometry, Location, Node, NodeId, Pointer,
    Stream,
};

/// Takes frames, and says where each went.
pub trait FrameSink {
    fn append(&mut self, frame: &[u8]) -> io::Result<Location>;
}

/// A finished node that waits for its siblings before it is written.
struct PendingNode {
    id: NodeId,
    digest: Digest,
    index_digest: Digest,
    frame: Vec<u8>,
}

pub struct Packer<'a, S> {
    sink: &'a mut S,
    geometry: Geometry,
    next_block: u64,
    profile: BootProfile,
    leaf: Option<(NodeId, Node)>,
    /// By height less one: children of the one unfinished node above.
    unwritten: Vec<Vec<PendingNode>>,
    /// By height and digest, since a data block may equal a hash block.
    stored: HashMap<(u8, Digest), Location>,
}

impl<'a, S: FrameSink> Packer<'a, S> {
    pub fn new(geometry: Geometry, sink: &'a mut S) -> Self {
        let unwritten = (0..geometry.root().height).map(|_| Vec::new()).collect();
        let profile = Default::default();
        let stored = Default::default();
        Self { sink, geometry, next_block: 0, profile, leaf: None, unwritten, stored }
    }

    /// Whether a block with this digest needs no frame.
    pub fn holds(&self, digest: &Digest) -> bool {
        *digest == Digest::ZERO_BLOCK || self.stored.contains_key(&(0, *digest))
    }

    /// Puts a block in the boot profile, and its frame next to those of the profile so far. This
    /// comes before all of [`Packer::add`], which must be called for the same block too.
    pub fn add_to_profile(
        &mut self,
        block: u64,
        digest: Digest,
        frame: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> io::Result<()> {
        if digest != Digest::ZERO_BLOCK {
            self.profile.add(block..block + 1);
            self.store(0, digest, frame)?;
        }
        Ok(())
    }

    /// Adds a block. Blocks come in rising order, and those left out are zeros. `frame` is called
    /// only for content that is new.
    pub fn add(
        &mut self,
        block: u64,
        digest: Digest,
        frame: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> io::Result<()> {
        assert!((self.next_block..self.geometry.blocks()).contains(&block), "block out of order");
        self.next_block = block + 1;
        if digest == Digest::ZERO_BLOCK {
            return Ok(());
        }
        let id = NodeId::leaf(block / FANOUT);
        if self.leaf.as_ref().is_some_and(|(open, _)| *open != id) {
            self.close_leaf()?;
        }
        let location = self.store(0, digest, frame)?;
        let (_, leaf) = self.leaf.get_or_insert_with(|| (id, Node::zero(&self.geometry, id)));
        let slot = (block % FANOUT) as usize;
        leaf.hashes.set(slot, digest);
        leaf.index.push(slot, Child { location, index_digest: None });
        Ok(())
    }

    /// Writes the rest of the tree, and the dictionary that the frames were made with.
    pub fn finish(mut self, dictionary: Option<&Dictionary>) -> io::Result<Stream> {
        self.close_leaf()?;
        let root = self.geometry.root();
        for height in 1..root.height {
            self.close_parent_of(height)?;
        }
        let size = self.geometry.size();
        let Some(top) = self.unwritten.pop().and_then(|mut level| level.pop()) else {
            let root_hash = self.geometry.zero_digest(root);
            return Ok(Stream { size, root_hash, index: None, dictionary: None, profile: None });
        };
        // Side by side, these three are a host's first request.
        let index = Pointer { location: self.sink.append(&top.frame)?, sha256: top.index_digest };
        let mut append = |frame: io::Result<Vec<u8>>| -> io::Result<Pointer> {
            let frame = frame?;
            Ok(Pointer { location: self.sink.append(&frame)?, sha256: Digest::of(&frame) })
        };
        let dictionary = dictionary.map(|dictionary| append(dictionary.encode())).transpose()?;
        let profile =
            (!self.profile.is_empty()).then(|| append(self.profile.encode())).transpose()?;
        Ok(Stream { size, root_hash: top.digest, index: Some(index), dictionary, profile })
    }

    fn store(
        &mut self,
        height: u8,
        digest: Digest,
        frame: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> io::Result<Location> {
        if let Some(location) = self.stored.get(&(height, digest)) {
            return Ok(*location);
        }
        let location = self.sink.append(&frame()?)?;
        self.stored.insert((height, digest), location);
        Ok(location)
    }

    fn close_leaf(&mut self) -> io::Result<()> {
        self.leaf.take().map_or(Ok(()), |(id, leaf)| self.queue(id, &leaf))
    }

    fn queue(&mut self, id: NodeId, node: &Node) -> io::Result<()> {
        let level = usize::from(id.height) - 1;
        if self.unwritten[level].first().is_some_and(|first| first.id.parent() != id.parent()) {
            self.close_parent_of(id.height)?;
        }
        let (frame, index_digest) = node.encode();
        let digest = self.geometry.digest_of(&node.hashes);
        self.unwritten[level].push(PendingNode { id, digest, index_digest, frame });
        Ok(())
    }

    fn close_parent_of(&mut self, height: u8) -> io::Result<()> {
        let children = std::mem::take(&mut self.unwritten[usize::from(height) - 1]);
        let Some(parent_id) = children.first().map(|first| first.id.parent()) else {
            return Ok(());
        };
        let mut parent = Node::zero(&self.geometry, parent_id);
        for PendingNode { id, digest, index_digest, frame } in children {
            let location = self.store(height, digest, || Ok(frame))?;
            parent.hashes.set(id.slot(), digest);
            parent.index.push(id.slot(), Child { location, index_digest: Some(index_digest) });
        }
        self.queue(parent_id, &parent)
    }
}
