//! A client's view of the hash tree. Only the root hash is trusted: every hash block is checked
//! against its parent, and from then on is used from private memory alone.

use std::sync::Arc;

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Digest, Geometry, HashBlock, NodeId};

use crate::Storage;

const UPPER_NODES_PER_LEVEL: usize = 64;

/// A fixed number of verified nodes. Each has one place, which it takes from whoever held it.
pub struct NodeCache<T> {
    levels: Vec<Vec<Option<(u64, T)>>>,
}

impl<T: Clone> NodeCache<T> {
    pub fn new(geometry: &Geometry, leaves: usize) -> Self {
        let level = |height| {
            let most = if height == 1 { leaves } else { leaves.min(UPPER_NODES_PER_LEVEL) };
            vec![None; geometry.count(height).min(most as u64) as usize]
        };
        Self { levels: (1..=geometry.root().height).map(level).collect() }
    }

    pub fn get(&self, id: NodeId) -> Option<T> {
        let level = &self.levels[usize::from(id.height) - 1];
        let (index, node) = level[id.index as usize % level.len()].as_ref()?;
        (*index == id.index).then(|| node.clone())
    }

    pub fn insert(&mut self, id: NodeId, node: T) {
        let level = &mut self.levels[usize::from(id.height) - 1];
        let place = id.index as usize % level.len();
        level[place] = Some((id.index, node));
    }
}

/// What the tree says of a span.
#[derive(Clone)]
pub enum Leaf {
    Hashes(Arc<HashBlock>),
    /// This span, and all after it below `end_span`, hold only zeros.
    Zeros {
        end_span: u64,
    },
}

pub struct Tree {
    geometry: Geometry,
    root_hash: Digest,
    cache: NodeCache<Arc<HashBlock>>,
}

impl Tree {
    pub fn new(geometry: Geometry, root_hash: Digest, cached_leaves: usize) -> Self {
        Self { cache: NodeCache::new(&geometry, cached_leaves), geometry, root_hash }
    }

    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// `None` if `file` lacks a hash block on the way to `span`, or holds a wrong one.
    pub fn load(&mut self, span: u64, file: &dyn Storage) -> Option<Leaf> {
        if let Some(hashes) = self.cache.get(NodeId::leaf(span)) {
            return Some(Leaf::Hashes(hashes));
        }
        self.descend(span, |geometry, id| {
            let mut hashes = HashBlock::default();
            file.read(&mut hashes.0, geometry.position(id) * BLOCK_BYTES).ok()?;
            Some(hashes)
        })
    }

    /// Takes the answer to [`crate::protocol::Request::Hashes`]. `None` if it is wrong.
    pub fn accept(&mut self, span: u64, path: &[u8]) -> Option<Leaf> {
        let (path, _) = path.as_chunks::<BLOCK_SIZE>();
        self.descend(span, |geometry, id| {
            path.get(usize::from(geometry.root().height - id.height)).copied().map(HashBlock)
        })
    }

    /// The hash block of any node on the way to a span that was just loaded or accepted.
    pub fn recent(&self, id: NodeId) -> HashBlock {
        self.cache.get(id).map_or_else(|| self.geometry.zero_hashes(id), |hashes| (*hashes).clone())
    }

    fn descend(
        &mut self,
        span: u64,
        candidate: impl Fn(&Geometry, NodeId) -> Option<HashBlock>,
    ) -> Option<Leaf> {
        let mut parent: Option<Arc<HashBlock>> = None;
        for id in self.geometry.path(span) {
            let digest = parent.map_or(self.root_hash, |parent| parent.get(id.slot()));
            if digest == self.geometry.zero_digest(id) {
                return Some(Leaf::Zeros { end_span: id.end_span().min(self.geometry.spans()) });
            }
            parent = self.cache.get(id);
            if parent.is_none() {
                let hashes = candidate(&self.geometry, id)
                    .filter(|hashes| self.geometry.digest_of(hashes) == digest)
                    .map(Arc::new)?;
                self.cache.insert(id, hashes.clone());
                parent = Some(hashes);
            }
        }
        parent.map(Leaf::Hashes)
    }
}
