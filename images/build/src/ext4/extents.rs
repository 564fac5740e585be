//! The tree that maps a file's blocks to the disk's.

use super::{BLOCK_SIZE, Error, PutLe};

pub(super) const ROOT_SIZE: usize = 60;
/// Longer ones would mean blocks that are allocated but not written.
pub(super) const MAX_LENGTH: u32 = 1 << 15;
const MAGIC: u16 = 0xf30a;
/// Of a node's header too.
const ENTRY_SIZE: usize = 12;

type Entry = [u8; ENTRY_SIZE];

#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub in_file: u32,
    pub on_disk: u32,
    pub length: u32,
}

/// Returns the root, for the inode. `store` writes each other node, and returns its block.
pub(super) fn tree(
    extents: &[Extent],
    mut store: impl FnMut(&[u8]) -> Result<u32, Error>,
) -> Result<[u8; ROOT_SIZE], Error> {
    let leaf_entry = |extent: &Extent| {
        let mut entry = [0; ENTRY_SIZE];
        entry.put32(0, extent.in_file);
        entry.put16(4, extent.length as u16);
        entry.put32(8, extent.on_disk);
        entry
    };
    let mut entries: Vec<Entry> = extents.iter().map(leaf_entry).collect();
    let mut depth = 0;
    while entries.len() > capacity(ROOT_SIZE) {
        let parent_entry = |children: &[Entry]| {
            let mut entry = [0; ENTRY_SIZE];
            entry.put(0, &children[0][..4]);
            entry.put32(4, store(&node::<BLOCK_SIZE>(children, depth))?);
            Ok(entry)
        };
        let parents = entries.chunks(capacity(BLOCK_SIZE)).map(parent_entry);
        entries = parents.collect::<Result<_, Error>>()?;
        depth += 1;
    }
    Ok(node(&entries, depth))
}

fn capacity(node_size: usize) -> usize {
    node_size / ENTRY_SIZE - 1
}

fn node<const SIZE: usize>(entries: &[Entry], depth: u16) -> [u8; SIZE] {
    let mut node = [0; SIZE];
    let header = [MAGIC, entries.len() as u16, capacity(SIZE) as u16, depth];
    node.put(0, header.map(u16::to_le_bytes).as_flattened());
    node.put(ENTRY_SIZE, entries.as_flattened());
    node
}
