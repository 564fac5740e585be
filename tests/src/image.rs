//! Makes, damages and compares disk images. A seed always gives the same bytes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use fastrand::Rng;
use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Block, Digest};
use sha2::{Digest as _, Sha256};

use crate::MIB;

/// Like a real disk: runs of text, of noise, of zeros, and of blocks that occur elsewhere.
/// Its first block is noise.
pub fn mixed(path: &Path, size: u64, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let common: Vec<Block> = (0..16).map(|_| noise_block(&mut rng)).collect();
    let (mut kind, mut left) = (0, 1);
    write(path, size, || {
        if left == 0 {
            (kind, left) = (rng.u8(..8), rng.u32(1..48));
        }
        left -= 1;
        match kind {
            0..2 => noise_block(&mut rng),
            2..5 => text_block(&mut rng),
            5 => common[rng.usize(..common.len())],
            _ => [0; BLOCK_SIZE],
        }
    });
}

/// Distinct blocks that do not compress.
pub fn noise(path: &Path, size: u64, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    write(path, size, || noise_block(&mut rng));
}

/// One large hole, with noise in the byte ranges `data`.
pub fn sparse(path: &Path, size: u64, data: impl IntoIterator<Item = Range<u64>>, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let file = File::create(path).unwrap();
    file.set_len(size).unwrap();
    for range in data {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        rng.fill(&mut bytes);
        file.write_all_at(&bytes, range.start).unwrap();
    }
}

/// Overwrites `percent` of the blocks, chosen at random, with noise. Returns them in order.
pub fn damage(path: &Path, percent: u64, seed: u64) -> Vec<u64> {
    let blocks = path.metadata().unwrap().len().div_ceil(BLOCK_BYTES);
    let mut rng = Rng::with_seed(seed);
    let mut chosen = BTreeSet::new();
    while (chosen.len() as u64) < (blocks * percent).div_ceil(100) {
        chosen.insert(rng.u64(..blocks));
    }
    let chosen = Vec::from_iter(chosen);
    damage_blocks(path, &chosen, seed);
    chosen
}

/// Overwrites `blocks` with noise, and keeps the file's size.
pub fn damage_blocks(path: &Path, blocks: &[u64], seed: u64) {
    // Not the stream that an image of the same seed was made from.
    let mut rng = Rng::with_seed(!seed);
    let file = File::options().read(true).write(true).open(path).unwrap();
    let size = file.metadata().unwrap().len();
    for offset in blocks.iter().map(|block| block * BLOCK_BYTES) {
        let mut noise = noise_block(&mut rng);
        // Even a last block of one byte must change.
        file.read_exact_at(&mut noise[..1], offset).unwrap();
        noise[0] ^= rng.u8(1..);
        file.write_all_at(&noise[..(size - offset).min(BLOCK_BYTES) as usize], offset).unwrap();
    }
}

/// A copy that can be written to, whatever the original's mode.
pub fn copy(from: &Path, to: &Path) {
    io::copy(&mut File::open(from).unwrap(), &mut File::create(to).unwrap()).unwrap();
}

pub fn sha256(path: &Path) -> Digest {
    let mut hasher = Sha256::new();
    io::copy(&mut File::open(path).unwrap(), &mut hasher).unwrap();
    Digest(hasher.finalize().into())
}

/// The blocks in which two files of one size differ.
#[track_caller]
pub fn differences(left: &Path, right: &Path) -> Vec<u64> {
    let files = [left, right].map(|path| File::open(path).unwrap());
    let [size, other_size] = files.each_ref().map(|file| file.metadata().unwrap().len());
    assert_eq!(size, other_size, "the sizes of {left:?} and {right:?}");
    let mut blocks = Vec::new();
    for offset in (0..size).step_by(MIB as usize) {
        let is_hole = |file| match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
            Ok(data) => data >= offset + MIB,
            Err(errno) => errno == rustix::io::Errno::NXIO,
        };
        if files.iter().all(is_hole) {
            continue;
        }
        let [left, right] = files.each_ref().map(|file| {
            let mut bytes = vec![0; MIB.min(size - offset) as usize];
            file.read_exact_at(&mut bytes, offset).unwrap();
            bytes
        });
        let pairs =
            (offset / BLOCK_BYTES..).zip(left.chunks(BLOCK_SIZE).zip(right.chunks(BLOCK_SIZE)));
        blocks.extend(pairs.filter(|(_, (left, right))| left != right).map(|(block, _)| block));
    }
    blocks
}

#[track_caller]
pub fn assert_same(left: &Path, right: &Path) {
    let blocks = differences(left, right);
    let (count, first) = (blocks.len(), &blocks[..blocks.len().min(8)]);
    assert!(count == 0, "{left:?} and {right:?} differ in {count} blocks, from {first:?}");
}

fn write(path: &Path, size: u64, mut next: impl FnMut() -> Block) {
    let mut file = BufWriter::with_capacity(MIB as usize, File::create(path).unwrap());
    for offset in (0..size).step_by(BLOCK_SIZE) {
        file.write_all(&next()[..(size - offset).min(BLOCK_BYTES) as usize]).unwrap();
    }
    file.flush().unwrap();
}

fn noise_block(rng: &mut Rng) -> Block {
    let mut block = [0; BLOCK_SIZE];
    rng.fill(&mut block);
    block
}

/// Words from a vocabulary that all such blocks share, so that a dictionary helps.
fn text_block(rng: &mut Rng) -> Block {
    let mut block = [0; BLOCK_SIZE];
    for word in block.chunks_mut(16) {
        let mut letters = Rng::with_seed(rng.u64(..1000));
        word.fill_with(|| letters.u8(b'a'..=b'z'));
        word[15] = b' ';
    }
    block
}
