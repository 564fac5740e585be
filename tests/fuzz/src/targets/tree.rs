//! What a pack holds: tree nodes with their indexes, data frames and dictionaries.

use std::collections::BTreeMap;

use rekindle_format::{
    BLOCK_SIZE, Block, Compressor, Decompressor, Delta, Dictionary, Digest, FANOUT, Geometry,
    Index, Location, MAX_STREAM_SIZE, Node, NodeId, Packer, Pointer,
};

use crate::Parser;
use crate::input::Input;
use crate::stand_ins::Pack;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: node, seeds: node_seeds },
    Parser { run: |data| frame(None, data), seeds: || frame_seeds(None) },
    Parser { run: dictionary, seeds: dictionary_seeds },
    // One leaf: three blocks of zeros, two of the parent's, and a new one.
    Parser { run: delta, seeds: || vec![[&[0, 37, 12, 9, 127, 6, 2][..], &[7; 32]].concat()] },
    Parser { run: round_trip, seeds: || vec![[40, 0xff, 0xfe, 1, 2, 3, 4, 5, 6].repeat(8)] },
];

impl Pack {
    /// Packs blocks that each stand for one byte, which is also their frame.
    fn of(geometry: &Geometry, blocks: &BTreeMap<u64, u8>) -> (Self, Digest, Option<Pointer>) {
        let mut pack = Self::default();
        let mut packer = Packer::new(geometry.clone(), &mut pack);
        for (&block, &byte) in blocks {
            packer.add(block, Digest::of(&[byte]), || Ok(vec![byte])).unwrap();
        }
        let stream = packer.finish(None).unwrap();
        (pack, stream.root_hash, stream.index)
    }

    fn get(&self, location: Location) -> &[u8] {
        &self.0[location.offset as usize..location.end() as usize]
    }
}

/// What a signer may put in a delta gives a leaf of the right shape, or none.
fn delta(data: &[u8]) -> bool {
    let geometry = Geometry::new(1 << 20).unwrap();
    let blocks = (0..256).map(|block| (block, block as u8)).collect();
    let (pack, root_hash, root) = Pack::of(&geometry, &blocks);
    let decode = |id, digest, location, index_digest| {
        Node::decode(pack.get(location), &geometry, id, &digest, &index_digest).unwrap().0
    };
    let root = decode(geometry.root(), root_hash, root.unwrap().location, root.unwrap().sha256);
    let parent = |span: u64| {
        let child = root.index.get(Some(span as usize).filter(|_| span < 2)?)?;
        Some(decode(
            NodeId::leaf(span),
            root.hashes.get(span as usize),
            child.location,
            child.index_digest?,
        ))
    };
    let delta = Delta::decode(&zstd::bulk::compress(data, 1).unwrap());
    let leaf = delta.and_then(|delta| delta.rebuild(&geometry, 0, parent));
    leaf.inspect(|leaf| assert!(leaf.encode().0.len() <= Node::MAX_FRAME_SIZE)).is_some()
}

/// A frame for any node of a stream of any size, under the digests that a signer would give it.
fn node(data: &[u8]) -> bool {
    let mut input = Input(data);
    let Ok(geometry) = Geometry::new(input.u64()) else { return false };
    let height = 1 + input.u8() % geometry.root().height;
    let id = NodeId { height, index: input.u64() % geometry.count(height) };
    let frame = input.0;

    let Some(bitmap) = frame.first_chunk().copied().map(u128::from_le_bytes) else { return false };
    let Some(split) = frame.len().checked_sub(32 * bitmap.count_ones() as usize) else {
        return false;
    };
    let (index, digests) = frame.split_at(split);
    let slots = (0..128).filter(|slot| bitmap >> slot & 1 == 1);
    let mut hashes = geometry.zero_hashes(id);
    slots.zip(digests.as_chunks().0).for_each(|(slot, digest)| hashes.set(slot, Digest(*digest)));
    let (digest, index_digest) = (geometry.digest_of(&hashes), Digest::of(index));

    let Ok((node, encoded)) = Node::decode(frame, &geometry, id, &digest, &index_digest) else {
        return false;
    };
    assert_eq!((&node.hashes, encoded, node.index.stored().0), (&hashes, index, bitmap));
    assert!(encoded.len() <= Index::max_size(height) && frame.len() <= Node::MAX_FRAME_SIZE);
    let longest = if height > 1 { Node::MAX_FRAME_SIZE } else { BLOCK_SIZE };
    for slot in node.index.stored().iter() {
        let child = node.index.get(slot).unwrap();
        assert!(id.child(slot).index < geometry.count(height - 1));
        assert!((1..=longest).contains(&(child.location.length as usize)));
        assert_eq!(child.index_digest.is_some(), height > 1);
    }
    for (digest, index_digest) in [(Digest::of(data), index_digest), (digest, Digest::of(data))] {
        assert!(Node::decode(frame, &geometry, id, &digest, &index_digest).is_err());
    }
    true
}

fn node_seeds() -> Vec<Vec<u8>> {
    let root_of = |size: u64| {
        let geometry = Geometry::new(size).unwrap();
        let blocks = (0..9).map(|part| (geometry.blocks() * part / 9, part as u8 % 4)).collect();
        let (pack, _, index) = Pack::of(&geometry, &blocks);
        let height = [geometry.root().height - 1];
        [&size.to_le_bytes()[..], &height, &[0; 8], pack.get(index.unwrap().location)].concat()
    };
    [1, 300_000, 1 << 25, MAX_STREAM_SIZE].map(root_of).into()
}

/// What the packer writes for a sparse stream, a reader finds from the root.
fn round_trip(data: &[u8]) -> bool {
    let mut input = Input(data);
    let size = (1_u64 << (input.u8() % 41)).saturating_sub(input.u16().into());
    let Ok(geometry) = Geometry::new(size) else { return false };
    let entries = input.0.chunks(6).take(32).map(Input);
    let blocks = entries.map(|mut entry| (entry.u8(), entry.u64() % geometry.blocks()));
    let blocks = blocks.map(|(byte, block)| (block, byte)).collect();
    let (pack, root_hash, index) = Pack::of(&geometry, &blocks);

    let mut found = BTreeMap::new();
    let root = |index: Pointer| (geometry.root(), index.location, root_hash, index.sha256);
    let mut pending = Vec::from_iter(index.map(root));
    while let Some((id, location, digest, index_digest)) = pending.pop() {
        let frame = pack.get(location);
        let (node, _) = Node::decode(frame, &geometry, id, &digest, &index_digest).unwrap();
        for slot in node.index.stored().iter() {
            let (child, digest) = (node.index.get(slot).unwrap(), node.hashes.get(slot));
            if let Some(index_digest) = child.index_digest {
                pending.push((id.child(slot), child.location, digest, index_digest));
            } else {
                assert_eq!(Digest::of(pack.get(child.location)), digest);
                found.insert(id.index * FANOUT + slot as u64, pack.get(child.location)[0]);
            }
        }
    }
    assert_eq!(found, blocks);
    true
}

fn text(seed: u64) -> Block {
    let mut rng = fastrand::Rng::with_seed(seed);
    let words = std::iter::repeat_with(|| ["block ", "heals ", "the ", "\n"][rng.usize(..4)]);
    Vec::from_iter(words.flat_map(str::bytes).take(BLOCK_SIZE)).try_into().unwrap()
}

/// Whatever the frame, the block is the right one or none.
fn frame(dictionary: Option<&Dictionary>, frame: &[u8]) -> bool {
    let (Ok(mut decompressor), wanted) = (Decompressor::new(dictionary), text(0)) else {
        return false;
    };
    let digest = Digest::of(&wanted);
    let accepted = decompressor.block(frame, &digest).inspect(|block| assert!(*block == wanted));
    assert!(decompressor.block(&wanted, &digest).is_ok(), "a bad frame spoils no later one");
    accepted.is_ok()
}

fn frame_seeds(dictionary: Option<&Dictionary>) -> Vec<Vec<u8>> {
    let frame = |level| Compressor::new(level, dictionary).unwrap().frame(&text(0)).unwrap();
    vec![frame(1), frame(19), text(0).into()]
}

fn dictionary(data: &[u8]) -> bool {
    let mut input = Input(data);
    let len = input.u16();
    let stored = input.bytes(len.into());
    Dictionary::decode(stored, &Digest::of(stored)).is_ok_and(|found| frame(Some(&found), input.0))
}

fn dictionary_seeds() -> Vec<Vec<u8>> {
    let dictionary = Dictionary::train(&Vec::from_iter((1..64).map(text)), 1024).unwrap();
    let stored = dictionary.encode().unwrap();
    let seed =
        |frame: Vec<u8>| [&(stored.len() as u16).to_le_bytes()[..], &stored, &frame].concat();
    frame_seeds(Some(&dictionary)).into_iter().map(seed).collect()
}
