//! The hash file that `veritysetup` reads: a superblock, then the tree.

use crate::{BLOCK_BYTES, BLOCK_SIZE, Block, Digest, Geometry, NodeId};

pub fn superblock(geometry: &Geometry, root_hash: &Digest) -> Block {
    let (one, block_size) = (1_u32.to_le_bytes(), (BLOCK_SIZE as u32).to_le_bytes());
    let fields: [(usize, &[u8]); 8] = [
        (0, b"verity"),
        (8, &one),                // superblock version
        (12, &one),               // hash format
        (16, &root_hash.0[..16]), // UUID; derived, so that exports are reproducible
        (32, b"sha256"),
        (64, &block_size), // of data
        (68, &block_size), // of the tree
        (72, &geometry.blocks().to_le_bytes()),
    ];
    let mut block = [0; BLOCK_SIZE];
    for (at, field) in fields {
        block[at..at + field.len()].copy_from_slice(field);
    }
    block
}

/// Where `node` lies in the hash file. `None` for a stream of one block, which has no tree.
pub fn offset(geometry: &Geometry, node: NodeId) -> Option<u64> {
    (geometry.blocks() > 1).then(|| (1 + geometry.position(node)) * BLOCK_BYTES)
}
