//! The tree, the index and the dictionary as the host keeps them: at fixed places in two sparse
//! files, checked each time they are loaded, and fetched again where they are wrong.

use std::io;
use std::sync::{Arc, Mutex};

use rekindle_format::{
    BLOCK_BYTES, Decompressor, Dictionary, Digest, FormatError, Geometry, HashBlock, Index, Node,
    NodeId, Stream,
};

use crate::repairer::fetcher::{Content, Frame};
use crate::{NodeCache, SharedStorage};

/// Enough for the leaves under one node, which arrive together.
const CACHED_LEAVES: usize = 128;

pub(crate) struct Nodes {
    pub(crate) geometry: Geometry,
    stream: Stream,
    tree: SharedStorage,
    /// The dictionary's frame, then the indexes of the upper nodes, then those of the leaves.
    index: SharedStorage,
    cache: NodeCache<Arc<Node>>,
    decompressor: Option<Arc<Mutex<Decompressor>>>,
}

impl Nodes {
    pub(crate) fn new(
        stream: Stream,
        tree: SharedStorage,
        index: SharedStorage,
    ) -> Result<Self, FormatError> {
        let geometry = Geometry::new(stream.size)?;
        let cache = NodeCache::new(&geometry, CACHED_LEAVES);
        Ok(Self { geometry, stream, tree, index, cache, decompressor: None })
    }

    /// The frame of node `id`, under its `parent` or at the root. `None` if it is all zeros.
    pub(crate) fn frame_of(&self, parent: Option<&Node>, id: NodeId) -> Option<Frame> {
        let (location, digest, index_digest) = match parent {
            None => self.stream.index.map(|at| (at.location, self.stream.root_hash, at.sha256))?,
            Some(parent) => {
                let child = parent.index.get(id.slot())?;
                (child.location, parent.hashes.get(id.slot()), child.index_digest?)
            }
        };
        Some(Frame { location, content: Content::Node { id, digest, index_digest } })
    }

    pub(crate) fn load(&mut self, frame: &Frame) -> Option<Arc<Node>> {
        let Content::Node { id, digest, index_digest } = frame.content else { return None };
        self.cache.get(id).or_else(|| {
            let node = Arc::new(self.read(id, &digest, &index_digest)?);
            self.cache.insert(id, node.clone());
            Some(node)
        })
    }

    /// Whether the files hold this node.
    pub(crate) fn is_stored(&self, frame: &Frame) -> bool {
        let Content::Node { id, digest, index_digest } = frame.content else { return false };
        self.read(id, &digest, &index_digest).is_some()
    }

    /// Puts back a hash block that a client found wrong in the file, though it is in memory here.
    pub(crate) fn restore(&self, id: NodeId, hashes: &HashBlock) -> io::Result<()> {
        let mut stored = HashBlock::default();
        if self.tree.read(&mut stored.0, self.tree_offset(id)).is_ok() && stored == *hashes {
            return Ok(());
        }
        self.tree.write(&hashes.0, self.tree_offset(id))
    }

    /// Takes a fetched node if it is right. The inner result says whether it could be stored.
    pub(crate) fn accept_node(
        &mut self,
        (id, digest, index_digest): (NodeId, &Digest, &Digest),
        bytes: &[u8],
    ) -> Result<io::Result<()>, FormatError> {
        let (node, index) = Node::decode(bytes, &self.geometry, id, digest, index_digest)?;
        let stored = (self.tree.write(&node.hashes.0, self.tree_offset(id)))
            .and_then(|()| self.index.write(index, self.index_offset(id)));
        self.cache.insert(id, Arc::new(node));
        Ok(stored)
    }

    /// The dictionary's frame, if blocks cannot be unpacked until it has been fetched.
    pub(crate) fn missing_dictionary(&mut self) -> Option<Frame> {
        let pointer = self.stream.dictionary.filter(|_| self.decompressor.is_none())?;
        let mut bytes = vec![0; pointer.location.length as usize];
        let loaded = self.index.read(&mut bytes, 0).is_ok()
            && self.use_dictionary(&pointer.sha256, &bytes).is_ok();
        let content = Content::Dictionary(pointer.sha256);
        (!loaded).then_some(Frame { location: pointer.location, content })
    }

    pub(crate) fn accept_dictionary(
        &mut self,
        digest: &Digest,
        bytes: &[u8],
    ) -> Result<io::Result<()>, FormatError> {
        self.use_dictionary(digest, bytes)?;
        Ok(self.index.write(bytes, 0))
    }

    /// [`Nodes::missing_dictionary`] loads it again.
    pub(crate) fn forget_dictionary(&mut self) {
        self.decompressor = None;
    }

    pub(crate) fn decompressor(&mut self) -> Result<Arc<Mutex<Decompressor>>, FormatError> {
        match &self.decompressor {
            Some(decompressor) => Ok(decompressor.clone()),
            None => self.start_decompressor(None),
        }
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.tree.sync().and_then(|()| self.index.sync())
    }

    fn use_dictionary(&mut self, digest: &Digest, bytes: &[u8]) -> Result<(), FormatError> {
        self.start_decompressor(Some(&Dictionary::decode(bytes, digest)?)).map(drop)
    }

    fn start_decompressor(
        &mut self,
        dictionary: Option<&Dictionary>,
    ) -> Result<Arc<Mutex<Decompressor>>, FormatError> {
        Ok(self.decompressor.insert(Arc::new(Mutex::new(Decompressor::new(dictionary)?))).clone())
    }

    fn read(&self, id: NodeId, digest: &Digest, index_digest: &Digest) -> Option<Node> {
        let mut bytes = [0; Index::max_size(2)];
        let bytes = &mut bytes[..Index::max_size(id.height)];
        self.index.read(bytes, self.index_offset(id)).ok()?;
        let (index, _) = Index::decode(bytes, id.height, index_digest).ok()?;
        let mut hashes = HashBlock::default();
        self.tree.read(&mut hashes.0, self.tree_offset(id)).ok()?;
        (self.geometry.digest_of(&hashes) == *digest).then_some(Node { hashes, index })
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
