//! The blocks of a folder. One that needs several gets a hashed index, so that a guest reads, and
//! a host fetches, at most three of them to find a name.

use super::{BLOCK_SIZE, Error, PutLe};

const ENTRY_HEADER: usize = 8;
/// Where the pointers start in the index's root, and in its other blocks.
const ROOT_POINTERS: usize = 32;
const NODE_POINTERS: usize = 8;
const POINTER_SIZE: usize = 8;
const HASH_TEA: u8 = 2;
const TYPE_FOLDER: u8 = 2;

type Block = [u8; BLOCK_SIZE];
/// The lowest hash that a block holds, and its number in the folder.
type IndexEntry = (u32, u32);

#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub name: &'a [u8],
    pub inode: u32,
    pub file_type: u8,
}

impl Entry<'_> {
    fn size(&self) -> usize {
        ENTRY_HEADER + self.name.len().next_multiple_of(4)
    }
}

/// The result has an index exactly if it is more than one block.
pub(super) fn blocks(own: u32, parent: u32, mut entries: Vec<Entry>) -> Result<Vec<Block>, Error> {
    let dots = [(&b"."[..], own), (b"..", parent)];
    let dots = dots.map(|(name, inode)| Entry { name, inode, file_type: TYPE_FOLDER });
    if dots.iter().chain(&entries).map(Entry::size).sum::<usize>() <= BLOCK_SIZE {
        return Ok(vec![leaf(&[&dots[..], &entries].concat())]);
    }

    entries.sort_by_cached_key(|entry| hash(entry.name));
    let mut blocks = vec![leaf(&dots)];
    let mut pointers = Vec::new();
    let mut rest = &entries[..];
    let mut last_hash = None;
    while let Some(first) = rest.first() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|entry| {
            used += entry.size();
            used <= BLOCK_SIZE
        });
        let taken;
        (taken, rest) = rest.split_at(fitting.count());
        // The lowest bit says that names with this hash begin in the block before.
        let lowest = hash(first.name);
        pointers.push((lowest | u32::from(last_hash == Some(lowest)), blocks.len() as u32));
        last_hash = taken.last().map(|entry| hash(entry.name));
        blocks.push(leaf(taken));
    }

    let has_nodes = pointers.len() > capacity(ROOT_POINTERS);
    if has_nodes {
        let node = |pointers: &[IndexEntry]| {
            let mut block = leaf(&[Entry { name: b"", inode: 0, file_type: 0 }]);
            put_pointers(&mut block, NODE_POINTERS, pointers);
            blocks.push(block);
            (pointers[0].0, blocks.len() as u32 - 1)
        };
        pointers = pointers.chunks(capacity(NODE_POINTERS)).map(node).collect();
    }
    if pointers.len() > capacity(ROOT_POINTERS) {
        return Err(Error::Unfit("a folder holds more names than ext4 can index"));
    }
    let info_size = 8;
    blocks[0].put(ROOT_POINTERS - 4, &[HASH_TEA, info_size, has_nodes.into()]);
    put_pointers(&mut blocks[0], ROOT_POINTERS, &pointers);
    Ok(blocks)
}

/// The last entry stretches to the end of the block.
fn leaf(entries: &[Entry]) -> Block {
    let mut block = [0; BLOCK_SIZE];
    let mut at = 0;
    for (index, entry) in entries.iter().enumerate() {
        let size = if index + 1 == entries.len() { BLOCK_SIZE - at } else { entry.size() };
        block.put32(at, entry.inode);
        block.put16(at + 4, size as u16);
        block.put(at + 6, &[entry.name.len() as u8, entry.file_type]);
        block.put(at + ENTRY_HEADER, entry.name);
        at += size;
    }
    block
}

fn capacity(start: usize) -> usize {
    (BLOCK_SIZE - start) / POINTER_SIZE
}

fn put_pointers(block: &mut Block, start: usize, pointers: &[IndexEntry]) {
    for (index, &(hash, target)) in pointers.iter().enumerate() {
        block.put32(start + index * POINTER_SIZE, hash);
        block.put32(start + index * POINTER_SIZE + 4, target);
    }
    // The first hash is implied, and these take its place.
    block.put16(start, capacity(start) as u16);
    block.put16(start + 2, pointers.len() as u16);
}

/// ext4's TEA hash, of unsigned bytes, with no seed.
fn hash(name: &[u8]) -> u32 {
    let mut state = [0x6745_2301_u32, 0xefcd_ab89];
    for start in (0..name.len()).step_by(16) {
        let rest = &name[start..];
        let mut key = [u32::from_ne_bytes([rest.len() as u8; 4]); 4];
        for (word, bytes) in key.iter_mut().zip(rest.chunks(4)) {
            *word = bytes.iter().fold(*word, |word, &byte| word << 8 | u32::from(byte));
        }
        let [mut left, mut right] = state;
        for round in 1..=16 {
            let sum = 0x9e37_79b9_u32.wrapping_mul(round);
            let mix = |half: u32, a, b| {
                (half << 4).wrapping_add(a) ^ half.wrapping_add(sum) ^ (half >> 5).wrapping_add(b)
            };
            left = left.wrapping_add(mix(right, key[0], key[1]));
            right = right.wrapping_add(mix(left, key[2], key[3]));
        }
        state = [state[0].wrapping_add(left), state[1].wrapping_add(right)];
    }
    // The highest even number means the end of a folder.
    (state[0] & !1).min(u32::MAX - 3)
}
