//! A stream's nodes and its dictionary. They are checked each time they are loaded. One that is
//! missing or wrong is taken from a related release's files if it can be, and else fetched.

use std::cell::OnceCell;
use std::io;
use std::sync::{Arc, Mutex};

use rekindle_format::{
    Decompressor, Delta, Dictionary, Digest, FormatError, Geometry, HashBlock, Location, Node,
    NodeId, Pointer, Stream, TAG_SIZE,
};

use super::tree_files::TreeFiles;
use crate::repairer::fetcher::{Content, Frame};
use crate::{NodeCache, SharedStorage};

/// Enough for the leaves under one node, which arrive together.
const CACHED_LEAVES: usize = 128;

/// Opens what the host has of the stream's parent, and of other releases that may be much the same.
pub type FindRelatives = Box<dyn Fn() -> Vec<TreeFiles> + Send>;

/// Decrypts the frames of an encrypted release.
pub trait FrameCipher: Send {
    fn is_encrypted(&self, location: Location) -> bool;

    /// `None` if the frame was changed.
    fn open(&self, location: Location, frame: &[u8]) -> Option<Vec<u8>>;
}

pub(crate) struct Nodes {
    pub(crate) geometry: Geometry,
    pub(crate) cipher: Option<Box<dyn FrameCipher>>,
    stream: Stream,
    files: TreeFiles,
    find_relatives: Option<FindRelatives>,
    relatives: OnceCell<Vec<TreeFiles>>,
    delta: Option<Delta>,
    cache: NodeCache<Arc<Node>>,
    decompressor: Option<Arc<Mutex<Decompressor>>>,
}

impl Nodes {
    pub(crate) fn new(
        stream: Stream,
        [tree, index]: [SharedStorage; 2],
        find_relatives: Option<FindRelatives>,
        cipher: Option<Box<dyn FrameCipher>>,
    ) -> Result<Self, FormatError> {
        let files = TreeFiles::new(stream.tree_id(), tree, index)?;
        Ok(Self {
            geometry: files.geometry.clone(),
            cache: NodeCache::new(&files.geometry, CACHED_LEAVES),
            cipher,
            stream,
            files,
            find_relatives,
            relatives: OnceCell::new(),
            delta: None,
            decompressor: None,
        })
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

    /// `None` if it has to be fetched.
    pub(crate) fn load(&mut self, frame: &Frame) -> Option<Arc<Node>> {
        let Content::Node { id, digest, index_digest } = frame.content else { return None };
        if let Some(node) = self.cache.get(id) {
            return Some(node);
        }
        match self.files.read(id, &digest, &index_digest) {
            Some(node) => self.cache.insert(id, Arc::new(node)),
            None => self.recover((id, &digest, &index_digest)),
        }
        self.cache.get(id)
    }

    pub(crate) fn restore(&self, id: NodeId, hashes: &HashBlock) -> io::Result<()> {
        self.files.restore(id, hashes)
    }

    /// Takes a node if it is right. The inner result says whether it could be stored.
    pub(crate) fn accept_node(
        &mut self,
        (id, digest, index_digest): (NodeId, &Digest, &Digest),
        bytes: &[u8],
    ) -> Result<io::Result<()>, FormatError> {
        let (node, index) = Node::decode(bytes, &self.geometry, id, digest, index_digest)?;
        let stored = self.files.write(id, &node.hashes, index);
        self.cache.insert(id, Arc::new(node));
        Ok(stored)
    }

    /// The dictionary's frame, if blocks cannot be unpacked until it has been fetched.
    pub(crate) fn missing_dictionary(&mut self) -> Option<Frame> {
        let pointer = self.stream.dictionary.filter(|_| self.decompressor.is_none())?;
        let length = self.plain_length(pointer);
        let read =
            |files: &TreeFiles| files.frame(TreeFiles::DICTIONARY_AT, length, &pointer.sha256);
        let is_loaded = match read(&self.files) {
            Some(bytes) => self.use_dictionary(&pointer.sha256, &bytes).is_ok(),
            None => (self.relatives().iter().find_map(read))
                .is_some_and(|bytes| self.accept_dictionary(&pointer.sha256, &bytes).is_ok()),
        };
        let content = Content::Dictionary(pointer.sha256);
        (!is_loaded).then_some(Frame { location: pointer.location, content })
    }

    pub(crate) fn accept_dictionary(
        &mut self,
        digest: &Digest,
        bytes: &[u8],
    ) -> Result<io::Result<()>, FormatError> {
        self.use_dictionary(digest, bytes)?;
        Ok(self.files.index.write(bytes, TreeFiles::DICTIONARY_AT))
    }

    /// The delta's frame, if the host has the parent's files and could use it.
    pub(crate) fn missing_delta(&mut self) -> Option<Frame> {
        let pointer = self.stream.delta.filter(|_| self.delta.is_none())?;
        self.parent()?;
        let stored =
            self.files.frame(self.files.delta_at(), self.plain_length(pointer), &pointer.sha256);
        self.delta = stored.map(|bytes| Delta::decode(&bytes).unwrap_or_default());
        let content = Content::Delta(pointer.sha256);
        self.delta.is_none().then_some(Frame { location: pointer.location, content })
    }

    pub(crate) fn accept_delta(
        &mut self,
        digest: &Digest,
        bytes: &[u8],
    ) -> Result<io::Result<()>, FormatError> {
        if Digest::of(bytes) != *digest {
            return Err(FormatError::Mismatch("delta"));
        }
        self.delta = Some(Delta::decode(bytes).unwrap_or_default());
        Ok(self.files.index.write(bytes, self.files.delta_at()))
    }

    /// The leaves can be fetched without it.
    pub(crate) fn give_up_delta(&mut self) {
        self.stream.delta = None;
    }

    /// Lets go of what is loaded again when it is needed.
    pub(crate) fn rest(&mut self) {
        self.decompressor = None;
        self.delta = None;
        self.relatives.take();
    }

    pub(crate) fn decompressor(&mut self) -> Result<Arc<Mutex<Decompressor>>, FormatError> {
        match &self.decompressor {
            Some(decompressor) => Ok(decompressor.clone()),
            None => self.start_decompressor(None),
        }
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.files.sync()
    }

    /// Takes the node from its place in a relative's tree, or puts a leaf together from the parent's.
    fn recover(&mut self, wanted @ (id, digest, index_digest): (NodeId, &Digest, &Digest)) {
        let same = self.relatives().iter().find_map(|files| files.read(id, digest, index_digest));
        let node = same.or_else(|| {
            (id.height == 1 && self.missing_delta().is_none()).then_some(())?;
            let parent = self.parent()?;
            let source = |span| parent.read_unchecked(NodeId::leaf(span));
            self.delta.as_ref()?.rebuild(&self.geometry, id.index, source)
        });
        // One that is wrong is fetched, and one that cannot be stored is worked out again.
        let _ = node.map(|node| self.accept_node(wanted, &node.encode().0));
    }

    fn relatives(&self) -> &[TreeFiles] {
        self.relatives.get_or_init(|| self.find_relatives.iter().flat_map(|find| find()).collect())
    }

    fn parent(&self) -> Option<&TreeFiles> {
        self.relatives().iter().find(|files| Some(files.id) == self.stream.parent)
    }

    fn plain_length(&self, Pointer { location, .. }: Pointer) -> usize {
        let is_encrypted = self.cipher.as_ref().is_some_and(|it| it.is_encrypted(location));
        (location.length as usize).saturating_sub(if is_encrypted { TAG_SIZE } else { 0 })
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
}
