//! Reads a release where it lies in a repository. All that is read is checked against its manifest.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use rekindle_crypto::FrameKeys;
use rekindle_format::{
    Block, BlockSet, Decompressor, Dictionary, Digest, FANOUT, Geometry, Location, Manifest, Node,
    Stream,
};
use rekindle_repo::Repository;

/// Frames that lie closer together are read in one request.
const MAX_GAP: u64 = 64 << 10;

pub(crate) struct Frames {
    repository: Repository,
    /// Unsealed.
    manifest: Manifest,
    keys: FrameKeys,
}

impl Frames {
    pub fn new(repository: &Repository, manifest: &Manifest) -> Self {
        let keys = FrameKeys::of(manifest);
        Self { repository: repository.clone(), manifest: manifest.clone(), keys }
    }

    /// Decrypted, and not yet checked.
    pub fn read(&self, frames: &[Location]) -> io::Result<Vec<Vec<u8>>> {
        let Self { repository, manifest: Manifest { name, packs, .. }, keys } = self;
        let damaged = || io::Error::other("its index is damaged, or points outside its packs");
        let mut sorted = frames.to_vec();
        sorted.sort_unstable();
        let mut found = HashMap::new();
        for run in sorted.chunk_by(|one, next| {
            next.offset <= one.end() + MAX_GAP && packs.find(*one) == packs.find(*next)
        }) {
            let (sha256, covers) = packs.find(run[0]).ok_or_else(damaged)?;
            let start = run[0].offset;
            let end = run.iter().map(|frame| frame.end()).fold(start, u64::max);
            let pack = packs.get(&sha256).ok_or_else(damaged)?;
            let bytes =
                repository.read_pack_range(name, pack, start - covers.start..end - covers.start);
            let bytes = bytes.map_err(io::Error::other)?;
            for frame in run {
                let stored =
                    bytes.get((frame.offset - start) as usize..(frame.end() - start) as usize);
                found.insert(
                    *frame,
                    stored.and_then(|it| keys.open(*frame, it)).ok_or_else(damaged)?,
                );
            }
        }
        Ok(frames.iter().map(|frame| found[frame].clone()).collect())
    }
}

/// One stream, with its whole tree in memory.
pub(crate) struct StoredStream {
    frames: Frames,
    /// By span. Those of zeros are left out.
    leaves: BTreeMap<u64, Arc<Node>>,
    dictionary: Option<Dictionary>,
}

impl StoredStream {
    pub fn load(frames: Frames, stream: &Stream) -> io::Result<Self> {
        let geometry = Geometry::new(stream.size).map_err(io::Error::other)?;
        let mut leaves = BTreeMap::new();
        let mut known = HashMap::<_, Arc<Node>>::new();
        let root = stream.index.map(|index| (geometry.root(), stream.root_hash, index));
        let mut pending = vec![Vec::from_iter(root)];
        while let Some(siblings) = pending.pop() {
            let read = frames.read(&Vec::from_iter(siblings.iter().map(|(.., at)| at.location)))?;
            for ((id, digest, pointer), frame) in siblings.into_iter().zip(read) {
                let (node, _) = Node::decode(&frame, &geometry, id, &digest, &pointer.sha256)
                    .map_err(io::Error::other)?;
                if id.height > 1 {
                    pending.push(node.children(id));
                } else {
                    let leaf = known.entry((digest, pointer.sha256)).or_insert(node.into());
                    leaves.insert(id.index, leaf.clone());
                }
            }
        }
        let dictionary = stream.dictionary.map(|pointer| {
            let frame = frames.read(&[pointer.location])?.concat();
            Dictionary::decode(&frame, &pointer.sha256).map_err(io::Error::other)
        });
        Ok(Self { dictionary: dictionary.transpose()?, frames, leaves })
    }

    /// Those that are not zeros.
    pub fn blocks(&self) -> BlockSet {
        self.leaves.iter().map(|(span, leaf)| (*span, leaf.index.stored())).collect()
    }

    /// `None` for zeros.
    pub fn find(&self, block: u64) -> Option<(Digest, Location)> {
        let leaf = self.leaves.get(&(block / FANOUT))?;
        let slot = (block % FANOUT) as usize;
        Some((leaf.hashes.get(slot), leaf.index.get(slot)?.location))
    }

    /// `blocks` start as zeros.
    pub fn read(&self, first: u64, blocks: &mut [Block]) -> io::Result<()> {
        let wanted = (first..).zip(blocks).filter_map(|(at, block)| Some((self.find(at)?, block)));
        let wanted = Vec::from_iter(wanted);
        if wanted.is_empty() {
            return Ok(());
        }
        let frames = self.frames.read(&Vec::from_iter(wanted.iter().map(|((_, at), _)| *at)))?;
        let mut unpacker = Decompressor::new(self.dictionary.as_ref()).map_err(io::Error::other)?;
        for (((digest, _), block), frame) in wanted.into_iter().zip(frames) {
            *block = unpacker.block(&frame, &digest).map_err(io::Error::other)?;
        }
        Ok(())
    }
}
