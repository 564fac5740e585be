//! The digest of one block of an overlay.

use rekindle_format::Block;

pub(super) type Sum = [u8; 4];

/// Makes the digests of one overlay. They depend on it and on the block's number, so that a block
/// in the wrong place does not pass.
#[derive(Clone, Copy)]
pub(super) struct Seed(u32);

impl Seed {
    pub(super) fn new(id: &[u8; 16]) -> Self {
        Self(crc32fast::hash(id))
    }

    pub(super) fn sum(self, number: u64, block: &Block) -> Sum {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.0 ^ number as u32);
        hasher.update(block);
        hasher.finalize().to_le_bytes()
    }

    /// Stands for any content, after a write that failed has left part of its data.
    pub(super) fn wildcard(self, number: u64) -> Sum {
        (!self.0 ^ number as u32).to_le_bytes()
    }

    pub(super) fn matches(self, number: u64, block: &Block, sum: Sum) -> bool {
        sum == self.sum(number, block) || sum == self.wildcard(number)
    }
}
