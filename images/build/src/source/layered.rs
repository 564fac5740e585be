//! A stream that a repository has, with changes laid over it. What has not changed is known by its
//! digest, and is read only if it has to be stored anew.

use std::io;
use std::sync::Arc;

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Block, BlockSet, Digest, FANOUT};

use super::stored::StoredStream;

/// Fills blocks of one span, from the given one on.
pub type ReadBlocks = dyn Fn(u64, &mut [Block]) -> io::Result<()> + Send + Sync;

/// What a guest has written to a drive or to its memory.
#[derive(Clone)]
pub struct Changes {
    /// Of the whole stream, in bytes.
    pub size: u64,
    pub blocks: BlockSet,
    /// Those of them that may not be zeros. Only these are read.
    pub data: BlockSet,
    pub read: Arc<ReadBlocks>,
}

pub(crate) struct Layered {
    pub changes: Changes,
    /// `None` for zeros.
    pub under: Option<StoredStream>,
}

impl Layered {
    /// Those that may not be zeros.
    pub fn blocks(&self) -> BlockSet {
        let mut all = self.under.as_ref().map(StoredStream::blocks).unwrap_or_default();
        self.changes.blocks.spans().for_each(|(span, slots)| all.remove(span, slots));
        all.extend(&self.changes.data);
        all
    }

    pub fn unchanged(&self, block: u64) -> Option<Digest> {
        let (digest, _) = self.under.as_ref()?.find(block)?;
        (!self.changes.blocks.contains(block)).then_some(digest)
    }

    /// `bytes` lie in [`Layered::blocks`].
    pub fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let first = offset / BLOCK_BYTES;
        let skipped = (offset % BLOCK_BYTES) as usize;
        let mut blocks = vec![[0; BLOCK_SIZE]; (skipped + bytes.len()).div_ceil(BLOCK_SIZE)];
        let source = |block: &u64| self.changes.data.contains(*block).then_some(block / FANOUT);
        let numbers = Vec::from_iter(first..first + blocks.len() as u64);
        for run in numbers.chunk_by(|one, next| source(one) == source(next)) {
            let part = &mut blocks[(run[0] - first) as usize..][..run.len()];
            match (source(&run[0]), &self.under) {
                (Some(_), _) => (self.changes.read)(run[0], part)?,
                (None, Some(under)) => under.read(run[0], part)?,
                (None, None) => {}
            }
        }
        bytes.copy_from_slice(&blocks.as_flattened()[skipped..][..bytes.len()]);
        Ok(())
    }
}
