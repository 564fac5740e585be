//! One disk file's part of the pool: its segments, the drives that map them, and what they have read.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rekindle_format::{BLOCK_BYTES, Block, Digest, ReleaseKind, Slots};

use super::link::{Link, Notice};
use super::segment::{Layout, SegmentWriter};
use crate::lock;
use crate::space::{Item, Rank};

/// A segment that no drive has read from for so long gives way to any other.
const IDLE_AFTER: Duration = Duration::from_secs(60);
/// Reads of 16 GiB are remembered, and then all are forgotten.
const MAX_SEEN_SPANS: usize = 32 << 10;

/// Only drives with the same key share segments, so none maps a block that it could not read anyway.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ImageKey {
    pub domain: String,
    pub root_hash: Digest,
    pub size: u64,
    pub is_memory: bool,
    /// The disk file's device and inode.
    pub disk: (u64, u64),
}

struct HeldSegment {
    writer: SegmentWriter,
    /// Those of the image that have a block here.
    spans: BTreeSet<u64>,
    inserted_bytes: u64,
    /// As last measured. It is more if a monitor has read holes, which no honest one does.
    allocated_bytes: u64,
    used_at: SystemTime,
}

impl HeldSegment {
    fn new(writer: SegmentWriter) -> Self {
        let used_at = SystemTime::now();
        Self { writer, spans: BTreeSet::new(), inserted_bytes: 0, allocated_bytes: 0, used_at }
    }

    fn bytes(&self) -> u64 {
        self.inserted_bytes.max(self.allocated_bytes)
    }
}

#[derive(Default)]
struct State {
    segments: BTreeMap<usize, HeldSegment>,
    links: Vec<Arc<Link>>,
    /// By span: the blocks that have been read.
    seen: HashMap<u64, Slots>,
    left_at: Option<SystemTime>,
}

/// What an image holds.
pub(super) struct Holding {
    pub(super) segments: usize,
    pub(super) bytes: u64,
    /// Of those, the bytes that are not idle.
    pub(super) busy_bytes: u64,
    /// When its last drive left, if it has none.
    pub(super) left_at: Option<SystemTime>,
}

pub(super) struct PooledImage {
    pub(super) key: ImageKey,
    pub(super) layout: Layout,
    /// Stands for the state of the disk's files when they were last compared with the pool.
    pub(super) stamp: Mutex<Option<u64>>,
    state: Mutex<State>,
}

impl PooledImage {
    pub(super) fn new(key: ImageKey) -> Self {
        let kind = if key.is_memory { ReleaseKind::Snapshot } else { ReleaseKind::Disk };
        let layout = Layout::new(key.size, kind);
        Self { key, layout, stamp: Mutex::default(), state: Mutex::default() }
    }

    /// Tells the drive of each segment, now and from now on.
    pub(super) fn join(&self, link: Arc<Link>) -> io::Result<()> {
        let state = &mut *lock(&self.state);
        if self.layout.is_memory {
            // A clone maps it before anything is in it. More may have come to the disk file by now.
            self.segment(state, 0)?;
            state.seen.clear();
        }
        for (index, held) in &state.segments {
            link.notify(Notice::Added(*index, held.writer.as_fd()));
        }
        state.links.push(link);
        state.left_at = None;
        Ok(())
    }

    pub(super) fn leave(&self, link: &Arc<Link>) {
        let mut state = lock(&self.state);
        state.links.retain(|other| !Arc::ptr_eq(other, link));
        state.left_at = state.links.is_empty().then(SystemTime::now);
    }

    pub(super) fn notify_restored(&self, blocks: usize) {
        lock(&self.state).links.iter().for_each(|link| link.notify(Notice::Restored(blocks)));
    }

    pub(super) fn note_used(&self, segments: u64) {
        let now = SystemTime::now();
        let mut state = lock(&self.state);
        let used = state.segments.iter_mut().filter(|(index, _)| segments >> **index & 1 == 1);
        used.for_each(|(_, held)| held.used_at = now);
    }

    /// Notes a read of these `slots`, and returns the blocks of `span` that now belong in the pool.
    ///
    /// A disk's block that is read only once is left to the page cache. Of a snapshot's memory, a
    /// page that a clone has to wait for ends up as its own copy, so the whole span is taken at once.
    pub(super) fn note_read(&self, span: u64, slots: Slots) -> Slots {
        let state = &mut *lock(&self.state);
        if state.seen.len() >= MAX_SEEN_SPANS {
            state.seen.clear();
        }
        let seen = state.seen.entry(span).or_default();
        let wanted = match self.layout.is_memory {
            true if seen.is_empty() => !Slots::NONE,
            true => slots,
            false => slots & *seen,
        };
        *seen = *seen | slots;
        wanted & !self.ready_in(state, span)
    }

    pub(super) fn ready(&self, span: u64) -> Slots {
        self.ready_in(&lock(&self.state), span)
    }

    /// The blocks of `span` that some drive has read.
    pub(super) fn seen(&self, span: u64) -> Slots {
        lock(&self.state).seen.get(&span).copied().unwrap_or_default()
    }

    fn ready_in(&self, state: &State, span: u64) -> Slots {
        let (index, within) = self.layout.locate(span);
        state.segments.get(&index).map_or(Slots::NONE, |held| held.writer.segment().ready(within))
    }

    /// The first span from `from` on that has a block in the pool.
    pub(super) fn next_span(&self, from: u64) -> Option<u64> {
        let state = lock(&self.state);
        state.segments.values().find_map(|held| held.spans.range(from..).next().copied())
    }

    /// Visits each run of the `wanted` blocks that the pool has, with its first slot.
    pub(super) fn visit(&self, span: u64, wanted: Slots, mut visit: impl FnMut(usize, &[Block])) {
        let (index, within) = self.layout.locate(span);
        if let Some(held) = lock(&self.state).segments.get(&index) {
            held.writer.segment().runs(within, wanted).for_each(|(first, run)| visit(first, run));
        }
    }

    /// Adds `blocks`, which have been verified as those from slot `first` of `span` on.
    pub(super) fn insert(&self, span: u64, first: usize, blocks: &[Block]) -> io::Result<()> {
        let (index, within) = self.layout.locate(span);
        let state = &mut *lock(&self.state);
        let held = self.segment(state, index)?;
        let new = Slots::range(first..first + blocks.len()) & !held.writer.segment().ready(within);
        for run in new.runs() {
            held.writer.insert(within, run.start, &blocks[run.start - first..run.end - first])?;
            held.spans.insert(span);
            held.inserted_bytes += run.len() as u64 * BLOCK_BYTES;
        }
        held.used_at = SystemTime::now();
        Ok(())
    }

    fn segment<'a>(&self, state: &'a mut State, index: usize) -> io::Result<&'a mut HeldSegment> {
        Ok(match state.segments.entry(index) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(place) => {
                let writer = SegmentWriter::create(self.layout)?;
                state.links.iter().for_each(|it| it.notify(Notice::Added(index, writer.as_fd())));
                place.insert(HeldSegment::new(writer))
            }
        })
    }

    pub(super) fn unmap_blocks(&self) {
        lock(&self.state).segments.values().for_each(|held| held.writer.unmap_blocks());
    }

    pub(super) fn measure(&self) {
        for held in lock(&self.state).segments.values_mut() {
            held.allocated_bytes = held.writer.allocated();
        }
    }

    pub(super) fn holding(&self) -> Holding {
        let now = SystemTime::now();
        let state = lock(&self.state);
        let busy = state.segments.values().filter(|held| self.rank(&state, held, now) > Rank::Idle);
        Holding {
            segments: state.segments.len(),
            bytes: state.segments.values().map(HeldSegment::bytes).sum(),
            busy_bytes: busy.map(HeldSegment::bytes).sum(),
            left_at: state.left_at,
        }
    }

    /// Evicting a running clone's RAM would free nothing. A drive can do without its segments.
    fn rank(&self, state: &State, held: &HeldSegment, now: SystemTime) -> Rank {
        match state.links.is_empty() {
            false if self.layout.is_memory => Rank::Running,
            false if now < held.used_at + IDLE_AFTER => Rank::Background,
            _ => Rank::Idle,
        }
    }

    /// One for each segment.
    pub(super) fn items(self: &Arc<Self>) -> Vec<Box<dyn Item>> {
        let now = SystemTime::now();
        let state = lock(&self.state);
        let item = |(&index, held): (_, &HeldSegment)| {
            let rank = self.rank(&state, held, now);
            Box::new(SegmentItem { image: self.clone(), index, rank, used_at: held.used_at }) as _
        };
        state.segments.iter().map(item).collect()
    }
}

struct SegmentItem {
    image: Arc<PooledImage>,
    index: usize,
    rank: Rank,
    used_at: SystemTime,
}

impl Item for SegmentItem {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn last_used(&self) -> Option<SystemTime> {
        Some(self.used_at)
    }

    fn evict(&self) -> u64 {
        let layout = self.image.layout;
        let mut state = lock(&self.image.state);
        if layout.is_memory && !state.links.is_empty() {
            return 0;
        }
        let Some(held) = state.segments.remove(&self.index) else { return 0 };
        state.links.iter().for_each(|link| link.notify(Notice::Evicted(self.index)));
        let spans = layout.first_span(self.index)..layout.first_span(self.index + 1);
        state.seen.retain(|span, _| !spans.contains(span));
        // Freeing its pages takes a while.
        drop(state);
        held.bytes()
    }

    fn trim(&self, _bytes: u64) -> u64 {
        self.evict()
    }
}
