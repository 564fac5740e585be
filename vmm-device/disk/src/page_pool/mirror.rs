//! Keeps a pooled image and its disk file in step: verified blocks go into the pool and out of the
//! page cache, and damage to the file, which no read of them would now find, is undone.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_format::{BLOCK_BYTES, Block, Digest, FANOUT, Geometry, NodeId, Slots, hash_blocks};
use rustix::fs::Advice;

use super::image::PooledImage;
use super::link::Report;
use super::page_cache::{self, CachedCopies};
use super::store::PagePool;
use crate::os::HostFile;
use crate::worker::LenderFiles;
use crate::{BlockBuffer, Leaf, MappedDisk, SharedStorage, Storage, Tree, read_blocks};

const CACHED_LEAVES: usize = 64;
const BATCH: usize = FANOUT as usize;
const RETRY_WHEN_FULL: Duration = Duration::from_secs(1);

/// Writes blocks back to the disk file, by their numbers. It blocks, and is false if it failed.
pub type Restore = Box<dyn Fn(Vec<(u64, Block)>) -> bool + Send>;

/// A worker's files. Any of them may hold anything.
pub struct PoolSource {
    pub disk: Arc<HostFile>,
    pub tree: SharedStorage,
    pub lenders: Box<dyn Fn() -> LenderFiles + Send>,
    pub restore: Restore,
}

pub(super) struct Mirror {
    pool: Arc<PagePool>,
    pub(super) image: Arc<PooledImage>,
    source: PoolSource,
    tree: Tree,
    disk: Arc<MappedDisk>,
    lenders: LenderFiles,
    buffer: Option<BlockBuffer>,
    full_until: Option<Instant>,
    copies: CachedCopies,
}

impl Mirror {
    pub(super) fn new(
        pool: Arc<PagePool>,
        image: Arc<PooledImage>,
        mut source: PoolSource,
    ) -> io::Result<Self> {
        let geometry = Geometry::new(image.key.size).map_err(io::Error::other)?;
        source.disk = Arc::new(HostFile::new(source.disk.reopen()?));
        // It reads no further than it needs.
        let _ = rustix::fs::fadvise(source.disk.file(), 0, None, Advice::Random);
        Ok(Self {
            pool,
            tree: Tree::new(geometry, image.key.root_hash, CACHED_LEAVES),
            image,
            disk: MappedDisk::new(source.disk.clone()),
            lenders: LenderFiles::default(),
            source,
            buffer: None,
            full_until: None,
            copies: CachedCopies::default(),
        })
    }

    /// Adds those blocks of a drive's reads that belong in the pool, and are sound in the file.
    pub(super) fn admit(&mut self, now: Instant, report: &Report) {
        self.image.note_used(report.used_segments);
        self.copies.note_report(report);
        self.follow_lenders();
        let mut wanted = Vec::new();
        for read in &report.reads {
            let end = read.end.min(self.tree.geometry().blocks());
            for span in read.start / FANOUT..end.div_ceil(FANOUT) {
                let slot = |block: u64| block.saturating_sub(span * FANOUT).min(FANOUT) as usize;
                let read = Slots::range(slot(read.start)..slot(end));
                if !(self.image.ready(span) & read).is_empty() {
                    self.copies.note(span);
                }
                let slots = self.image.note_read(span, read);
                if !slots.is_empty() && self.full_until.is_none_or(|until| now >= until) {
                    let slots = slots & self.data_blocks(span).unwrap_or_default();
                    wanted.extend(slots.iter().map(|slot| span * FANOUT + slot as u64));
                }
            }
        }
        wanted.sort_unstable();
        wanted.dedup();
        if !wanted.chunks(BATCH).all(|blocks| self.add(now, blocks)) {
            self.full_until = Some(now + RETRY_WHEN_FULL);
        }
    }

    /// False if there is no room.
    fn add(&mut self, now: Instant, wanted: &[u64]) -> bool {
        if !self.pool.charge(now, &self.image.key, wanted.len() as u64 * BLOCK_BYTES) {
            return false;
        }
        // Into private memory first: a map may point at what some drive must not see.
        let buffer = self.read(wanted);
        let mut digests = [Digest::ZERO_BLOCK; BATCH];
        hash_blocks(buffer[..wanted.len()].iter().enumerate(), &mut digests);
        let is_sound = |at: &usize| match self.tree.load(wanted[*at] / FANOUT, &*self.source.tree) {
            Some(Leaf::Hashes(hashes)) => hashes.get(slot_of(wanted[*at])) == digests[*at],
            _ => false,
        };
        let sound = Vec::from_iter((0..wanted.len()).filter(is_sound));
        let has_room =
            sound.chunk_by(|one, next| follows(&wanted[*one], &wanted[*next])).all(|run| {
                let first = wanted[run[0]];
                self.copies.note(first / FANOUT);
                self.image
                    .insert(first / FANOUT, slot_of(first), &buffer[run[0]..][..run.len()])
                    .is_ok()
            });
        self.buffer = Some(buffer);
        has_room
    }

    /// Changes whenever the disk file, its map or a lender does.
    pub(super) fn stamp(&mut self) -> u64 {
        self.follow_lenders();
        let mut hasher = DefaultHasher::new();
        for file in self.lenders.values().chain([&self.source.disk]) {
            let found = file.file().metadata().ok();
            found.map(|it| (it.ctime(), it.ctime_nsec(), it.len())).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Compares the file with what the pool has of `span`, and restores the blocks that differ.
    /// Returns how many did, or `None` if they cannot be stored.
    pub(super) fn audit(&mut self, span: u64) -> Option<usize> {
        let ready = self.image.ready(span);
        let block = |slot: usize| span * FANOUT + slot as u64;
        let buffer = self.read(&Vec::from_iter(ready.iter().map(block)));
        let mut damaged = Vec::new();
        self.image.visit(span, ready, |first, run| {
            let pairs = (first..).zip(run).zip(&buffer[ready.rank(first)..]);
            let wrong = pairs.filter(|((_, pooled), found)| pooled != found);
            damaged.extend(wrong.map(|((slot, pooled), _)| (block(slot), *pooled)));
        });
        self.buffer = Some(buffer);
        self.copies.note(span);
        let count = damaged.len();
        (count == 0 || (self.source.restore)(damaged)).then_some(count)
    }

    /// Gives back the memory that it worked in, and the page cache's copies. A lender's stay, since
    /// other images read them.
    pub(super) fn rest(&mut self) {
        let due = self.copies.take_due();
        if due.is_empty() {
            return;
        }
        let disk = self.source.disk.clone();
        let spans = self.tree.geometry().spans();
        let needless = due.range(..spans).map(|(&span, &drops_unread)| {
            let zeros = self.data_blocks(span).map_or(Slots::NONE, |data| !data);
            let unread = if drops_unread { !self.image.seen(span) } else { Slots::NONE };
            (span, self.image.ready(span) | zeros | unread)
        });
        page_cache::drop_blocks(disk.file(), needless);
        self.image.unmap_blocks();
        self.buffer = None;
    }

    /// Those that are not zeros. `None` if the host's copy of the tree does not say.
    fn data_blocks(&mut self, span: u64) -> Option<Slots> {
        let all = self.tree.geometry().children(NodeId::leaf(span));
        Some(match self.tree.load(span, &*self.source.tree)? {
            Leaf::Hashes(hashes) => all & !hashes.zero_blocks(all),
            Leaf::Zeros { .. } => Slots::NONE,
        })
    }

    /// The file's `blocks`, end to end. One that cannot be read is zeros, which the pool never has.
    fn read(&mut self, blocks: &[u64]) -> BlockBuffer {
        let mut buffer = self.buffer.take().unwrap_or_else(|| BlockBuffer::new(BATCH));
        let mut rest = &mut buffer[..];
        for run in blocks.chunk_by(follows) {
            let own;
            (own, rest) = rest.split_at_mut(run.len());
            let read = |to: &mut [u8], at| self.disk.read(to, at);
            if read_blocks(self.tree.geometry(), run[0], own, read).is_err() {
                own.as_flattened_mut().fill(0);
            }
        }
        buffer
    }

    fn follow_lenders(&mut self) {
        let lenders = (self.source.lenders)();
        if !Arc::ptr_eq(&lenders, &self.lenders) {
            self.disk = MappedDisk::new(self.source.disk.clone());
            lenders.iter().for_each(|(slot, file)| self.disk.set(*slot, Some(file.clone())));
            self.lenders = lenders;
        }
    }
}

fn slot_of(block: u64) -> usize {
    (block % FANOUT) as usize
}

/// Whether two blocks are neighbours in one span.
fn follows(one: &u64, next: &u64) -> bool {
    one + 1 == *next && slot_of(*next) != 0
}
