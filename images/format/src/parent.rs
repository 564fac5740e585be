//! What a publisher knows of the stream that a new one shares frames with.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use crate::{
    BootProfile, Dictionary, Digest, FANOUT, FormatError, Geometry, Location, Node, Pointer,
    Stream, TreeId,
};

/// The address of each of a leaf's frames, which tells blocks apart as well as their digests do.
/// A block of zeros has 0.
type Addresses = [u64; FANOUT as usize];

struct StoredBlock {
    location: Location,
    /// The first of the parent's blocks that has this content.
    block: u32,
}

pub struct Parent {
    id: TreeId,
    blocks: HashMap<Digest, StoredBlock>,
    /// By height, digest and the digest of the index.
    nodes: HashMap<(u8, Digest, Digest), Location>,
    /// By span. Those under a node that occurs twice are there once.
    leaves: HashMap<u64, Arc<Addresses>>,
    /// The addresses of the boot profile's blocks, which lie side by side.
    profiled: HashSet<u64>,
    /// The dictionary's and the profile's, by their digests.
    others: HashMap<Digest, Location>,
    dictionary: Option<(Dictionary, Vec<u8>)>,
}

impl Parent {
    /// Reads and checks the whole tree. `read` gives the frames at some locations, decrypted.
    pub fn load(
        stream: &Stream,
        mut read: impl FnMut(&[Location]) -> io::Result<Vec<Vec<u8>>>,
    ) -> io::Result<Self> {
        let geometry = Geometry::new(stream.size).map_err(io::Error::other)?;
        let pointers = [stream.dictionary, stream.profile].into_iter().flatten();
        let mut parent = Self {
            id: stream.tree_id(),
            blocks: HashMap::new(),
            nodes: HashMap::new(),
            leaves: HashMap::new(),
            profiled: HashSet::new(),
            others: pointers.map(|it| (it.sha256, it.location)).collect(),
            dictionary: None,
        };
        let root = stream.index.map(|index| (geometry.root(), stream.root_hash, index));
        let mut known = HashMap::new();
        let mut pending = vec![Vec::from_iter(root)];
        while let Some(siblings) = pending.pop() {
            let frames = read(&Vec::from_iter(siblings.iter().map(|(.., at)| at.location)))?;
            for ((id, digest, pointer), frame) in siblings.into_iter().zip(frames) {
                let key = (id.height, digest, pointer.sha256);
                if parent.nodes.insert(key, pointer.location).is_some() {
                    parent.leaves.extend(known.get(&key).cloned().map(|leaf| (id.index, leaf)));
                    continue;
                }
                let (node, _) = Node::decode(&frame, &geometry, id, &digest, &pointer.sha256)
                    .map_err(io::Error::other)?;
                match id.height {
                    1 => drop(known.insert(key, parent.add_leaf(id.index, &node))),
                    _ => pending.push(node.children(id)),
                }
            }
        }
        let mut read_one = |pointer: Pointer, what| {
            let frame = read(&[pointer.location])?.pop().unwrap_or_default();
            let is_right = Digest::of(&frame) == pointer.sha256;
            is_right.then_some(frame).ok_or_else(|| io::Error::other(FormatError::Mismatch(what)))
        };
        if let Some(pointer) = stream.dictionary {
            let frame = read_one(pointer, "dictionary")?;
            let dictionary = Dictionary::decode(&frame, &pointer.sha256);
            parent.dictionary = Some((dictionary.map_err(io::Error::other)?, frame));
        }
        if let Some(pointer) = stream.profile {
            let frame = read_one(pointer, "boot profile")?;
            for (span, slots) in BootProfile::decode(&frame).unwrap_or_default() {
                let leaf = parent.leaves.get(&span).into_iter();
                parent.profiled.extend(leaf.flat_map(|leaf| slots.iter().map(|slot| leaf[slot])));
            }
        }
        Ok(parent)
    }

    /// Blocks that are shared were compressed with it, so new ones have to be.
    pub fn dictionary(&self) -> Option<&Dictionary> {
        self.dictionary.as_ref().map(|(dictionary, _)| dictionary)
    }

    /// Each frame that the stream uses, once.
    pub fn frames(&self) -> impl Iterator<Item = Location> {
        let blocks = self.blocks.values().map(|stored| stored.location);
        blocks.chain(self.nodes.values().chain(self.others.values()).copied())
    }

    /// Only the frames that `keep` accepts are shared.
    pub fn retain(&mut self, keep: impl Fn(Location) -> bool) {
        self.blocks.retain(|_, stored| keep(stored.location));
        self.nodes.retain(|_, location| keep(*location));
        self.others.retain(|_, location| keep(*location));
    }

    pub fn blocks(&self) -> impl Iterator<Item = (Digest, Location)> {
        self.blocks.iter().map(|(digest, stored)| (*digest, stored.location))
    }

    pub fn block(&self, digest: &Digest) -> Option<Location> {
        self.blocks.get(digest).map(|stored| stored.location)
    }

    /// The same, if it lies among the frames of the parent's boot profile.
    pub(crate) fn profiled_block(&self, digest: &Digest) -> Option<Location> {
        self.block(digest).filter(|location| self.profiled.contains(&location.offset))
    }

    pub(crate) fn node(&self, height: u8, digest: Digest, index: Digest) -> Option<Location> {
        self.nodes.get(&(height, digest, index)).copied()
    }

    pub(crate) fn other_frame(&self, digest: &Digest) -> Option<Location> {
        self.others.get(digest).copied()
    }

    pub(crate) fn dictionary_frame(&self) -> Option<&[u8]> {
        self.dictionary.as_ref().map(|(_, frame)| &frame[..])
    }

    pub(crate) fn id(&self) -> TreeId {
        self.id
    }

    /// For each slot of a new leaf, a block of the parent with the same frame, in runs that are as
    /// long as may be. `None` if the parent has this very leaf in this place.
    pub(crate) fn sources(&self, span: u64, leaf: &Node) -> Option<Vec<Option<u64>>> {
        let addresses = addresses(leaf);
        if self.leaves.get(&span).is_some_and(|own| **own == addresses) {
            return None;
        }
        let address_of =
            |block: u64| Some(self.leaves.get(&(block / FANOUT))?[(block % FANOUT) as usize]);
        let mut last = None;
        let source = |(slot, address): (usize, u64)| {
            let first = self.blocks.get(&leaf.hashes.get(slot)).map(|it| u64::from(it.block));
            let mut candidates = last.map(|last| last + 1).into_iter().chain(first);
            last = candidates.find(|&block| address != 0 && address_of(block) == Some(address));
            last
        };
        Some(addresses.into_iter().enumerate().map(source).collect())
    }

    fn add_leaf(&mut self, span: u64, leaf: &Node) -> Arc<Addresses> {
        for slot in leaf.index.stored().iter() {
            let block = (span * FANOUT) as u32 + slot as u32;
            if let (Entry::Vacant(entry), Some(child)) =
                (self.blocks.entry(leaf.hashes.get(slot)), leaf.index.get(slot))
            {
                entry.insert(StoredBlock { location: child.location, block });
            }
        }
        self.leaves.entry(span).or_insert(Arc::new(addresses(leaf))).clone()
    }
}

fn addresses(leaf: &Node) -> Addresses {
    std::array::from_fn(|slot| leaf.index.get(slot).map_or(0, |child| child.location.offset))
}
