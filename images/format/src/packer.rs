//! Turns a stream's blocks into frames, a tree and an index, in one pass.
//!
//! Equal blocks, and equal subtrees, are stored once. The children of one node are written side by
//! side, so that a host fetches them in one request. Runs of zeros cost no work. A frame that the
//! [`Parent`] has is not stored at all.

use std::collections::HashMap;
use std::io;

use crate::{
    BootProfile, Child, Delta, Dictionary, Digest, FANOUT, Geometry, Location, Node, NodeId,
    Parent, Pointer, Stream,
};

/// Takes frames, and says where each went.
pub trait FrameSink {
    fn append(&mut self, frame: &[u8]) -> io::Result<Location>;

    /// The stream uses this frame of its parent's, or of another stream's.
    fn share(&mut self, _location: Location) {}
}

/// Where blocks are stored, by their digests.
pub type SharedBlocks = HashMap<Digest, Location>;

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
    parent: Option<&'a Parent>,
    /// Frames of other streams that suit this one too.
    siblings: Option<&'a mut SharedBlocks>,
    delta: Delta,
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
        Self {
            sink,
            geometry,
            parent: None,
            siblings: None,
            delta: Delta::default(),
            next_block: 0,
            profile: BootProfile::default(),
            leaf: None,
            unwritten,
            stored: HashMap::new(),
        }
    }

    /// Frames must then be made with the parent's dictionary, if it has one.
    pub fn sharing_with(self, parent: Option<&'a Parent>) -> Self {
        Self { parent, ..self }
    }

    /// For the streams of a release that have one dictionary. This one's blocks are added.
    pub fn sharing_blocks(self, siblings: Option<&'a mut SharedBlocks>) -> Self {
        Self { siblings, ..self }
    }

    /// Whether a block with this digest needs no frame.
    pub fn holds(&self, digest: &Digest, for_profile: bool) -> bool {
        *digest == Digest::ZERO_BLOCK
            || self.stored.contains_key(&(0, *digest))
            || self.shared_block(digest, for_profile).is_some()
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
            self.store((0, digest), self.shared_block(&digest, true), frame)?;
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
        let location = self.store((0, digest), self.shared_block(&digest, false), frame)?;
        let (_, leaf) = self.leaf.get_or_insert_with(|| (id, Node::zero(&self.geometry, id)));
        let slot = (block % FANOUT) as usize;
        leaf.hashes.set(slot, digest);
        leaf.index.push(slot, Child { location, index_digest: None });
        Ok(())
    }

    /// Writes the rest of the tree, and the dictionary that the frames were made with.
    pub fn finish(mut self, dictionary: Option<&Dictionary>) -> io::Result<Stream> {
        self.close_leaf()?;
        if let Some(siblings) = &mut self.siblings {
            let blocks = self.stored.iter().filter(|((height, _), _)| *height == 0);
            siblings.extend(blocks.map(|((_, digest), location)| (*digest, *location)));
        }
        let root = self.geometry.root();
        for height in 1..root.height {
            self.close_parent_of(height)?;
        }
        let zeros = Stream::zeros(&self.geometry);
        let Some(top) = self.unwritten.pop().and_then(|mut level| level.pop()) else {
            return Ok(zeros);
        };
        // Side by side, these four are a host's first request. One that has the parent needs the
        // first two, and any other the last three.
        let delta = self.delta.encode().map(|frame| self.store_other(frame?)).transpose()?;
        let root_hash = top.digest;
        let sha256 = top.index_digest;
        let index = Some(Pointer { location: self.store_node(top)?, sha256 });
        let inherited = self.parent.and_then(Parent::dictionary_frame).map(|it| Ok(it.to_vec()));
        let dictionary = inherited.or_else(|| dictionary.map(Dictionary::encode));
        let dictionary = dictionary.map(|frame| self.store_other(frame?)).transpose()?;
        let profile = (!self.profile.is_empty()).then(|| self.profile.encode());
        let profile = profile.map(|frame| self.store_other(frame?)).transpose()?;
        let parent = self.parent.map(Parent::id);
        Ok(Stream { root_hash, index, dictionary, profile, parent, delta, ..zeros })
    }

    /// `shared` is where the parent has the same frame.
    fn store(
        &mut self,
        key: (u8, Digest),
        shared: Option<Location>,
        frame: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> io::Result<Location> {
        if let Some(location) = self.stored.get(&key) {
            return Ok(*location);
        }
        let location = self.place(shared, frame)?;
        self.stored.insert(key, location);
        Ok(location)
    }

    fn store_node(&mut self, node: PendingNode) -> io::Result<Location> {
        let PendingNode { id, digest, index_digest, frame } = node;
        let shared = self.parent.and_then(|parent| parent.node(id.height, digest, index_digest));
        self.store((id.height, digest), shared, || Ok(frame))
    }

    fn store_other(&mut self, frame: Vec<u8>) -> io::Result<Pointer> {
        let sha256 = Digest::of(&frame);
        let shared = self.parent.and_then(|parent| parent.other_frame(&sha256));
        Ok(Pointer { location: self.place(shared, || Ok(frame))?, sha256 })
    }

    fn place(
        &mut self,
        shared: Option<Location>,
        frame: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> io::Result<Location> {
        let Some(location) = shared else { return self.sink.append(&frame()?) };
        self.sink.share(location);
        Ok(location)
    }

    fn shared_block(&self, digest: &Digest, for_profile: bool) -> Option<Location> {
        if for_profile {
            return self.parent?.profiled_block(digest);
        }
        let of_parent = self.parent.and_then(|parent| parent.block(digest));
        of_parent.or_else(|| self.siblings.as_ref()?.get(digest).copied())
    }

    fn close_leaf(&mut self) -> io::Result<()> {
        let Some((id, leaf)) = self.leaf.take() else { return Ok(()) };
        if let Some(sources) = self.parent.and_then(|parent| parent.sources(id.index, &leaf)) {
            self.delta.add(id.index, &leaf, &sources);
        }
        self.queue(id, &leaf)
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
        for child in children {
            let PendingNode { id, digest, index_digest, .. } = child;
            let location = self.store_node(child)?;
            parent.hashes.set(id.slot(), digest);
            parent.index.push(id.slot(), Child { location, index_digest: Some(index_digest) });
        }
        self.queue(parent_id, &parent)
    }
}
