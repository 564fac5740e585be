//! Packs streams, reads them back through the index, and checks the tree against `veritysetup`.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::Command;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rekindle_format::*;

type Blocks = BTreeMap<u64, Block>;

struct Memory(Vec<u8>);

impl FrameSink for Memory {
    fn append(&mut self, frame: &[u8]) -> io::Result<Location> {
        let location = Location { offset: self.0.len() as u64, length: frame.len() as u32 };
        self.0.extend(frame);
        Ok(location)
    }
}

impl Memory {
    fn at(&self, location: Location) -> &[u8] {
        &self.0[location.offset as usize..location.end() as usize]
    }
}

/// Odd contents compress, and even ones do not.
fn content(number: u64) -> Block {
    let mut block = [b'.'; BLOCK_SIZE];
    fastrand::Rng::with_seed(number).fill(&mut block[..BLOCK_SIZE >> (number % 2 * 4)]);
    block
}

fn pack(size: u64, blocks: &Blocks, dictionary: Option<&Dictionary>) -> (Stream, Memory) {
    let mut memory = Memory(layout::PACK_HEADER.to_vec());
    let mut packer = Packer::new(Geometry::new(size).unwrap(), &mut memory);
    let mut compressor = Compressor::new(3, dictionary).unwrap();
    for (&at, block) in blocks {
        packer.add(at, Digest::of_block(block), || compressor.frame(block)).unwrap();
    }
    (packer.finish(dictionary).unwrap(), memory)
}

fn unpack(stream: &Stream, memory: &Memory) -> Result<Blocks, FormatError> {
    let geometry = Geometry::new(stream.size)?;
    let dictionary =
        stream.dictionary.map(|at| Dictionary::decode(memory.at(at.location), &at.sha256));
    let mut decompressor = Decompressor::new(dictionary.transpose()?.as_ref())?;
    let root =
        stream.index.map(|at| Child { location: at.location, index_digest: Some(at.sha256) });
    let mut todo: Vec<_> =
        root.map(|root| (geometry.root(), stream.root_hash, root)).into_iter().collect();
    let mut blocks = Blocks::new();
    while let Some((id, digest, child)) = todo.pop() {
        let frame = memory.at(child.location);
        let Some(index_digest) = child.index_digest else {
            blocks.insert(id.index, decompressor.block(frame, &digest)?);
            continue;
        };
        let (node, _) = Node::decode(frame, &geometry, id, &digest, &index_digest)?;
        for slot in node.index.stored().iter() {
            todo.push((id.child(slot), node.hashes.get(slot), node.index.get(slot).unwrap()));
        }
    }
    Ok(blocks)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn streams_of_any_size_come_back(
        bits in 0..=40_u32,
        short in any::<u64>(),
        runs in prop::collection::vec((any::<u64>(), 1..150_u64, 0..20_u64), 0..6),
    ) {
        let size = (1_u64 << bits) - short % (1_u64 << bits).div_ceil(2);
        let count = size.div_ceil(BLOCK_BYTES);
        let blocks = runs
            .iter()
            .flat_map(|&(at, len, first)| (0..len).map(move |n| ((at % count + n) % count, content(first + n))))
            .collect();
        let (stream, memory) = pack(size, &blocks, None);
        prop_assert!(unpack(&stream, &memory).unwrap() == blocks);
    }
}

#[test]
fn no_changed_byte_of_a_pack_changes_the_stream() {
    let blocks = Blocks::from([(0, content(1)), (3, content(3)), (200, content(1))]);
    let (stream, mut memory) = pack(300 * BLOCK_BYTES, &blocks, None);
    let mut refused = 0;
    for at in layout::PACK_HEADER.len()..memory.0.len() {
        memory.0[at] ^= 0x10;
        match unpack(&stream, &memory) {
            Ok(read) => assert!(read == blocks, "byte {at}"),
            Err(_) => refused += 1,
        }
        memory.0[at] ^= 0x10;
    }
    assert!(refused > memory.0.len() * 9 / 10);
}

#[test]
fn equal_blocks_and_subtrees_are_stored_once() {
    let blocks = (0..128 * 128).map(|at| (at, content(2))).collect();
    let (stream, memory) = pack(128 * 128 * BLOCK_BYTES, &blocks, None);
    assert!(memory.0.len() < BLOCK_SIZE + 2 * Node::MAX_FRAME_SIZE);
    assert!(unpack(&stream, &memory).unwrap() == blocks);
}

#[test]
fn a_dictionary_shrinks_similar_blocks() {
    let similar = |at: u64| {
        let mut block = content(2);
        block[..8].copy_from_slice(&at.to_le_bytes());
        (at, block)
    };
    let blocks: Blocks = (0..200).map(similar).collect();
    let samples: Vec<_> = blocks.values().copied().collect();
    let (stream, memory) = pack(1 << 20, &blocks, Dictionary::train(&samples, 8192).as_ref());
    assert!(memory.0.len() < 200 * BLOCK_SIZE / 10);
    assert!(unpack(&stream, &memory).unwrap() == blocks);
}

#[test]
fn root_hashes_are_those_of_veritysetup() {
    let folder = tempfile::tempdir().unwrap();
    for (count, step) in [(1, 1), (2, 1), (128, 1), (129, 7), (16384, 999), (16385, 4096), (300, 0)]
    {
        let places = (0..count).filter(|at| step > 0 && at % step == 0);
        let blocks: Blocks = places.map(|at| (at, content(at))).collect();
        let path = folder.path().join(count.to_string());
        let file = std::fs::File::create(&path).unwrap();
        file.set_len(count * BLOCK_BYTES).unwrap();
        for (at, block) in &blocks {
            file.write_all_at(block, at * BLOCK_BYTES).unwrap();
        }
        let output = Command::new("veritysetup")
            .args(["format", "--salt=-"])
            .args([&path, &path.with_extension("hash")])
            .output()
            .expect("veritysetup is installed");
        let ours = pack(count * BLOCK_BYTES, &blocks, None).0.root_hash.to_string();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains(&ours), "{count} blocks: {ours} is not in {report}");
    }
}

#[test]
fn a_stream_shares_its_parent_s_frames_and_its_delta_gives_the_very_leaves() {
    let geometry = Geometry::new(700 * BLOCK_BYTES).unwrap();
    let leaf = |stream: &Stream, memory: &Memory, span: u64| {
        let Pointer { location, sha256 } = stream.index?;
        let root = geometry.root();
        let (root, _) =
            Node::decode(memory.at(location), &geometry, root, &stream.root_hash, &sha256).unwrap();
        let child = root.index.get(span as usize)?;
        let digest = root.hashes.get(span as usize);
        let id = NodeId::leaf(span);
        Some(
            Node::decode(memory.at(child.location), &geometry, id, &digest, &child.index_digest?)
                .unwrap()
                .0,
        )
    };
    let mut rebuilt = 0;
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Numbers of contents, some of which repeat. 0 is a block of zeros.
        let mut numbers = Vec::from_iter((0..700).map(|_| rng.u64(..600).saturating_sub(100)));
        let blocks_of = |numbers: &[u64]| -> Blocks {
            (0..)
                .zip(numbers)
                .filter(|(_, it)| **it > 0)
                .map(|(at, it)| (at, content(*it)))
                .collect()
        };
        let (old, mut memory) = pack(geometry.size(), &blocks_of(&numbers), None);
        let read =
            |frames: &[Location]| Ok(frames.iter().map(|it| memory.at(*it).to_vec()).collect());
        let parent = Parent::load(&old, read).unwrap();
        for new in 1000..1003 {
            let at = rng.usize(..600);
            numbers[at..].rotate_right(rng.usize(..50));
            numbers[at] = new;
        }

        let blocks = blocks_of(&numbers);
        let mut packer = Packer::new(geometry.clone(), &mut memory).sharing_with(Some(&parent));
        let mut made = 0;
        for (&at, block) in &blocks {
            let frame = || {
                made += 1;
                Ok(block.to_vec())
            };
            packer.add(at, Digest::of_block(block), frame).unwrap();
        }
        let new = packer.finish(None).unwrap();
        assert!(made <= 3 && unpack(&new, &memory).unwrap() == blocks, "seed {seed}");
        let delta = Delta::decode(memory.at(new.delta.unwrap().location)).unwrap();
        for span in 0..geometry.spans() {
            let source = |span| leaf(&old, &memory, span);
            let made = delta.rebuild(&geometry, span, source).inspect(|_| rebuilt += 1);
            assert!(made.or(source(span)) == leaf(&new, &memory, span), "seed {seed}, span {span}");
        }
    }
    assert!(rebuilt > 40);
}
