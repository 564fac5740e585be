//! Private memory for blocks that are yet to be believed.

use std::io;
use std::ops::{Deref, DerefMut};

use rekindle_format::{BLOCK_SIZE, Block, Digest, hash_blocks};

const CACHE_LINE: usize = 64;

/// Blocks that start on a cache line, where they are quickest to copy and to hash.
pub struct BlockBuffer {
    bytes: Vec<u8>,
    start: usize,
}

impl BlockBuffer {
    pub fn new(blocks: usize) -> Self {
        let bytes = vec![0; blocks * BLOCK_SIZE + CACHE_LINE];
        Self { start: CACHE_LINE - bytes.as_ptr().addr() % CACHE_LINE, bytes }
    }
}

impl Deref for BlockBuffer {
    type Target = [Block];

    fn deref(&self) -> &[Block] {
        self.bytes[self.start..].as_chunks().0
    }
}

impl DerefMut for BlockBuffer {
    fn deref_mut(&mut self) -> &mut [Block] {
        self.bytes[self.start..].as_chunks_mut().0
    }
}

/// Blocks with their digests. Nothing can change a block and leave its digest as it was.
pub struct HashedBlocks {
    blocks: BlockBuffer,
    digests: Box<[Digest]>,
    len: usize,
}

impl HashedBlocks {
    pub fn with_capacity(blocks: usize) -> Self {
        let digests = vec![Digest::ZERO_BLOCK; blocks].into();
        Self { blocks: BlockBuffer::new(blocks), digests, len: 0 }
    }

    /// Replaces the contents with `len` blocks from `read`, or with none if that fails.
    pub fn fill(
        &mut self,
        len: usize,
        read: impl FnOnce(&mut [Block]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.len = 0;
        read(&mut self.blocks[..len])?;
        hash_blocks(self.blocks[..len].iter().enumerate(), &mut self.digests);
        self.len = len;
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Block, &Digest)> {
        self.blocks[..self.len].iter().zip(&self.digests)
    }

    /// Empties it, and lends its memory.
    pub(crate) fn scratch(&mut self, len: usize) -> &mut [Block] {
        self.len = 0;
        &mut self.blocks[..len]
    }
}
