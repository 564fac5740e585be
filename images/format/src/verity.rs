//! The hash file that `veritysetup` reads: a superblock, then the tree.

use crate::{BLOCK_BYTES, BLOCK_SIZE, Block, Digest, FANOUT, Geometry, NodeId};

pub fn superblock(geometry: &Geometry, root_hash: &Digest) -> Block {
    let one = 1_u32.to_le_bytes();
    let block_size = (BLOCK_SIZE as u32).to_le_bytes();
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

/// The root hash of a stream that is small enough to be in memory. It does not bind the size.
pub fn root_hash(stream: &[u8]) -> Digest {
    let padded = |bytes: &[u8]| Digest::of_parts(&[bytes, &[0; BLOCK_SIZE][bytes.len()..]]);
    let mut level = Vec::from_iter(stream.chunks(BLOCK_SIZE).map(padded));
    while level.len() > 1 {
        let node =
            |children: &[Digest]| padded(&Vec::from_iter(children.iter().flat_map(|it| it.0)));
        level = level.chunks(FANOUT as usize).map(node).collect();
    }
    level.pop().unwrap_or(Digest::ZERO_BLOCK)
}
