//! The files of a file system that is yet to be written.
//!
//! Whatever is in the tree fits ext4, a folder has at most one name, and the tree's memory is
//! bounded. Nothing here or in the writer recurses, so any depth is safe.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use super::spool::Spool;
use super::{BLOCK_SIZE, Content, Error, Xattrs};

/// Enough for about four million files.
const MAX_MEMORY: usize = 1 << 30;
const MAX_NAME: usize = 255;
const LINK_MEMORY: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub(super) usize);

/// Since 1970, UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Attributes {
    /// Only the lowest twelve bits count.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    pub xattrs: Xattrs,
}

impl Attributes {
    /// Those of a folder that nothing describes.
    pub fn of_plain_folder() -> Self {
        Self { mode: 0o755, ..Self::default() }
    }
}

#[derive(Debug)]
pub enum Kind {
    Folder,
    File(Content),
    Symlink(Vec<u8>),
    CharDevice { major: u32, minor: u32 },
    BlockDevice { major: u32, minor: u32 },
    Fifo,
    Socket,
}

pub(super) struct Node {
    pub kind: Kind,
    pub attributes: Attributes,
    pub children: BTreeMap<Box<[u8]>, NodeId>,
}

pub struct Tree {
    pub(super) nodes: Vec<Node>,
    pub(super) spool: Spool,
    memory: usize,
}

impl Tree {
    pub const ROOT: NodeId = NodeId(0);

    /// `spool` is an empty file, which will hold the data of all files.
    pub fn new(spool: File) -> Self {
        let attributes = Attributes::of_plain_folder();
        let root = Node { kind: Kind::Folder, attributes, children: BTreeMap::new() };
        Self { nodes: vec![root], spool: Spool::new(spool), memory: 0 }
    }

    /// Reads exactly `size` bytes.
    pub fn store(&mut self, size: u64, mut data: impl Read) -> Result<Content, Error> {
        self.store_sparse(size, std::iter::once(0..size), |_, bytes| data.read_exact(bytes))
    }

    /// A file of `size` bytes that is zeros outside `extents`, which come in order. `read` fills
    /// its buffer from an offset, and is asked only for the blocks that those touch.
    pub fn store_sparse(
        &mut self,
        size: u64,
        extents: impl IntoIterator<Item = Range<u64>>,
        read: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
    ) -> Result<Content, Error> {
        self.spool.store(size, extents, read)
    }

    /// Replaces whatever has that name in `folder`.
    pub fn create(
        &mut self,
        folder: NodeId,
        name: &[u8],
        kind: Kind,
        attributes: Attributes,
    ) -> Result<NodeId, Error> {
        let memory = match &kind {
            Kind::File(content) => size_of_val(&content.runs[..]),
            Kind::Symlink(target)
                if !(1..BLOCK_SIZE).contains(&target.len()) || target.contains(&0) =>
            {
                return Err(Error::Unfit("a link's target must be 1 to 4095 bytes, with no NUL"));
            }
            Kind::Symlink(target) => target.len(),
            Kind::CharDevice { major, minor } | Kind::BlockDevice { major, minor }
                if *major >= 1 << 12 || *minor >= 1 << 20 =>
            {
                return Err(Error::Unfit("its device number is too large for Linux"));
            }
            _ => 0,
        };
        self.charge(size_of::<Node>() + memory + attributes.xattrs.memory())?;
        let node = NodeId(self.nodes.len());
        self.nodes.push(Node { kind, attributes, children: BTreeMap::new() });
        self.insert(folder, name, node)?;
        Ok(node)
    }

    /// Gives `node` one more name, which replaces whatever has it.
    pub fn link(&mut self, folder: NodeId, name: &[u8], node: NodeId) -> Result<(), Error> {
        if self.is_folder(node) {
            return Err(Error::Unfit("a hard link cannot point to a folder"));
        }
        self.insert(folder, name, node)
    }

    pub fn remove(&mut self, folder: NodeId, name: &[u8]) {
        self.nodes[folder.0].children.remove(name);
    }

    pub fn set_attributes(&mut self, node: NodeId, attributes: Attributes) -> Result<(), Error> {
        self.charge(attributes.xattrs.memory())?;
        self.nodes[node.0].attributes = attributes;
        Ok(())
    }

    pub fn kind(&self, node: NodeId) -> &Kind {
        &self.nodes[node.0].kind
    }

    pub fn attributes(&self, node: NodeId) -> &Attributes {
        &self.nodes[node.0].attributes
    }

    pub fn is_folder(&self, node: NodeId) -> bool {
        matches!(self.kind(node), Kind::Folder)
    }

    pub fn child(&self, folder: NodeId, name: &[u8]) -> Option<NodeId> {
        self.nodes[folder.0].children.get(name).copied()
    }

    /// In the order of their names.
    pub fn children(&self, folder: NodeId) -> impl Iterator<Item = (&[u8], NodeId)> {
        self.nodes[folder.0].children.iter().map(|(name, node)| (&**name, *node))
    }

    /// The names in `folder` from `first` on, in order.
    pub fn children_from(&self, folder: NodeId, first: &[u8]) -> impl Iterator<Item = &[u8]> {
        let names = self.nodes[folder.0].children.range(Box::<[u8]>::from(first)..);
        names.map(|(name, _)| &**name)
    }

    fn insert(&mut self, folder: NodeId, name: &[u8], node: NodeId) -> Result<(), Error> {
        if !self.is_folder(folder) {
            return Err(Error::Unfit("it lies inside something that is not a folder"));
        }
        if name.len() > MAX_NAME {
            return Err(Error::Unfit("a name is longer than 255 bytes"));
        }
        if matches!(name, b"" | b"." | b"..") || name.contains(&0) || name.contains(&b'/') {
            return Err(Error::Unfit("a name is empty, a dot or two, or holds a slash or a NUL"));
        }
        self.charge(LINK_MEMORY + name.len())?;
        self.nodes[folder.0].children.insert(name.into(), node);
        Ok(())
    }

    fn charge(&mut self, bytes: usize) -> Result<(), Error> {
        self.memory += bytes;
        if self.memory > MAX_MEMORY {
            return Err(Error::Unfit("the names and attributes of the files take over 1 GiB"));
        }
        Ok(())
    }
}
