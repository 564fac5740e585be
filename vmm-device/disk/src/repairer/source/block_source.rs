//! What the repairer asks of a source of blocks. No source is trusted: bytes get out of one only as
//! a [`VerifiedBlock`], and only [`WantedBlock::read_from`] makes those.

use std::ops::Deref;

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Block, Digest, Location};

use super::catalog::Place;
use crate::Storage;

pub(crate) trait BlockSource: Send {
    /// Whether it should have the block, as far as is known without reading or fetching. The healer
    /// leaves such blocks for last, and first fetches the others while an origin can be reached.
    fn is_expected_to_have(&self, _wanted: &WantedBlock) -> bool {
        false
    }

    /// An error ends the whole request, and not only this block.
    fn supply(&mut self, wanted: &WantedBlock) -> Result<Supply, String>;

    /// There has been nothing to repair for a while.
    fn close_files(&mut self) {}
}

/// A block that is wrong on the disk.
pub(crate) struct WantedBlock {
    pub(crate) digest: Digest,
    /// Where it belongs.
    pub(crate) place: Place,
    /// Its frame in the release's packs. A block of zeros has none.
    pub(crate) location: Option<Location>,
    /// Where the catalog last saw equal blocks.
    pub(crate) copies: Vec<Place>,
}

impl WantedBlock {
    /// Block number `block` of `file`, if that is the wanted one.
    pub(super) fn read_from(&self, file: &dyn Storage, block: u32) -> Option<VerifiedBlock> {
        let mut bytes = Box::new([0; BLOCK_SIZE]);
        file.read(&mut *bytes, u64::from(block) * BLOCK_BYTES).ok()?;
        (Digest::of_block(&bytes) == self.digest).then_some(VerifiedBlock(bytes))
    }
}

pub(crate) struct VerifiedBlock(Box<Block>);

impl Deref for VerifiedBlock {
    type Target = Block;

    fn deref(&self) -> &Block {
        &self.0
    }
}

pub(crate) enum Supply {
    /// The next source is tried.
    Absent,
    Zeros,
    Copy(VerifiedBlock),
    /// It is on its way, and is verified when it arrives.
    Fetching,
    /// The source has to fetch something else first. The request goes on when that has arrived.
    NotReady,
    /// No source has it, for this reason.
    Unavailable(String),
}

impl From<Option<VerifiedBlock>> for Supply {
    fn from(copy: Option<VerifiedBlock>) -> Self {
        copy.map_or(Self::Absent, Self::Copy)
    }
}
