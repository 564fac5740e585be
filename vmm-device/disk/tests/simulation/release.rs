//! Small releases with trees of up to three levels, drawn from a pool of contents so that blocks
//! repeat within one release and across two.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::LazyLock;

use fastrand::Rng;
use rekindle_format::layout::PACK_HEADER;
use rekindle_format::*;

const PACK_SIZE: usize = 24 << 10;

struct Pool {
    dictionary: Dictionary,
    /// Each content with its frame.
    contents: Vec<(Block, Vec<u8>)>,
}

static POOL: LazyLock<Pool> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    let content = |number| {
        let mut block = std::array::from_fn(|at| (at % 251) as u8);
        rng.fill(&mut block[..if number % 8 == 0 { BLOCK_SIZE } else { 200 }]);
        block
    };
    let blocks: Vec<Block> = (0..120).map(content).collect();
    let dictionary = Dictionary::train(&blocks, 1024).expect("the blocks are alike");
    let mut compressor = Compressor::new(1, Some(&dictionary)).unwrap();
    let contents = blocks.iter().map(|block| (*block, compressor.frame(block).unwrap())).collect();
    Pool { dictionary, contents }
});

/// The packs, and the size at which another begins.
struct Sink(Vec<Vec<u8>>, usize);

impl FrameSink for Sink {
    fn append(&mut self, frame: &[u8]) -> io::Result<Location> {
        if self.0.last().is_none_or(|pack| pack.len() > self.1) {
            self.0.push(PACK_HEADER.to_vec());
        }
        let offset = self.0.iter().map(|pack| pack.len() as u64).sum();
        self.0.last_mut().unwrap().extend(frame);
        Ok(Location { offset, length: frame.len() as u32 })
    }
}

pub struct Release {
    pub geometry: Geometry,
    pub stream: Stream,
    pub packs: Packs,
    pub files: BTreeMap<Digest, Vec<u8>>,
    pub blocks: BTreeMap<u64, Block>,
}

/// Where the data lies and the guest works: at the start, the end and the edges of nodes.
pub fn busy_block(rng: &mut Rng, blocks: u64) -> u64 {
    let edge = rng.choice([0, 128, 3968, 16384, blocks]).unwrap();
    (edge.min(blocks) + rng.u64(..32)).saturating_sub(16).min(blocks - 1)
}

impl Release {
    pub fn random(rng: &mut Rng) -> Self {
        let count = rng.choice([1, 2, 20, 128, 129, 140, 140, 4000, 16390]).unwrap();
        let size = count * BLOCK_BYTES - if rng.bool() { rng.u64(..BLOCK_BYTES) } else { 0 };
        let geometry = Geometry::new(size).unwrap();
        let places =
            (0..rng.u32(..90)).map(|_| (busy_block(rng, count), rng.usize(..POOL.contents.len())));
        let places: BTreeMap<_, _> = places.collect();

        let (mut sink, mut blocks) = (Sink(Vec::new(), PACK_SIZE), BTreeMap::new());
        let mut packer = Packer::new(geometry.clone(), &mut sink);
        let mut contents = Vec::new();
        for (at, content) in places {
            let (mut block, mut frame) = POOL.contents[content].clone();
            if size < (at + 1) * BLOCK_BYTES {
                block[(size % BLOCK_BYTES) as usize..].fill(0);
                frame = block.to_vec();
            }
            contents.push((at, block, frame));
        }
        let profile_length = if rng.bool() { rng.usize(..=contents.len()) } else { 0 };
        for (at, block, frame) in rng.choose_multiple(&contents, profile_length) {
            packer.add_to_profile(*at, Digest::of_block(block), || Ok(frame.clone())).unwrap();
        }
        for (at, block, frame) in contents {
            packer.add(at, Digest::of_block(&block), || Ok(frame)).unwrap();
            blocks.insert(at, block);
        }
        let stream = packer.finish(Some(&POOL.dictionary)).unwrap();
        Self::of(geometry, stream, sink, blocks)
    }

    /// Distinct blocks that do not compress.
    pub fn noise(seed: u64, count: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let geometry = Geometry::new(count * BLOCK_BYTES).unwrap();
        let mut sink = Sink(Vec::new(), usize::MAX);
        let mut blocks = BTreeMap::new();
        let mut packer = Packer::new(geometry.clone(), &mut sink);
        for at in 0..count {
            let mut block = [0; BLOCK_SIZE];
            rng.fill(&mut block);
            packer.add(at, Digest::of_block(&block), || Ok(block.to_vec())).unwrap();
            blocks.insert(at, block);
        }
        let stream = packer.finish(None).unwrap();
        Self::of(geometry, stream, sink, blocks)
    }

    fn of(geometry: Geometry, stream: Stream, sink: Sink, blocks: BTreeMap<u64, Block>) -> Self {
        let pack = |bytes: &Vec<u8>| Pack::new(Digest::of(bytes), bytes.len() as u64);
        let packs = Packs(sink.0.iter().map(pack).collect());
        let files = packs.0.iter().map(|pack| pack.sha256).zip(sink.0).collect();
        Self { geometry, stream, packs, files, blocks }
    }

    pub fn block(&self, at: u64) -> &Block {
        self.blocks.get(&at).unwrap_or(&[0; BLOCK_SIZE])
    }

    pub fn contents(&self) -> BTreeSet<&Block> {
        self.blocks.values().filter(|block| !is_zero(*block)).collect()
    }
}
