//! The verified disk: serves a guest's requests from the overlay, the disk file and the daemon.
//!
//! Image bytes reach a request only through [`Job::offer`], once they have been hashed in memory
//! that the guest cannot touch, or from the pool, where the daemon has done that.
//!
//! A request that has to wait is parked, and holds up no other.

mod batch;
mod flush;
mod job;
mod overlay_io;
mod read_ahead;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Digest, FANOUT, Geometry, Slots};

use self::job::{Job, Wait};
use self::overlay_io::Flushes;
pub use self::overlay_io::{OverlayIo, OverlayResult};
use crate::overlay::Overlay;
use crate::page_pool::PoolView;
use crate::protocol::{
    ClientMessage, MAX_BLOCKS_PER_REQUEST, ReadStatus, Request, RequestId, Response, Scope,
};
use crate::verified::read_ahead::ReadAhead;
use crate::{Completed, DiskError, HashedBlocks, ImageFiles, IoRequest, Leaf, Op, Tree};

/// 4 MiB of hash blocks, which cover 512 MiB of data.
const CACHED_LEAVES: usize = 1024;
const MAX_READ_AHEAD_REQUESTS: usize = 16;

/// The blocks of one round, which stay in the processor's cache from the read to the copy.
const ROUND_BLOCKS: usize = 2 * MAX_BLOCKS_PER_REQUEST;

/// A job in a round of [`VerifiedDisk::commit`].
struct Member<R> {
    request_id: RequestId,
    job: Job<R>,
    /// The blocks of the image that it reads.
    blocks: Range<u64>,
    read: io::Result<()>,
    served: Result<(), DiskError>,
}

/// A read of the disk file for another thread. Each must come back to [`VerifiedDisk::local_result`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalRead {
    pub request_id: RequestId,
    pub blocks: Range<u64>,
}

pub struct VerifiedDisk<R> {
    files: ImageFiles,
    tree: Tree,
    overlay: Option<Overlay>,
    timeout: Duration,
    parked: BTreeMap<RequestId, Job<R>>,
    flushes: Flushes<R>,
    read_ahead_requests: BTreeSet<RequestId>,
    last_request_id: RequestId,
    read_ahead: ReadAhead,
    /// Jobs whose next step is to read the disk file.
    batch: VecDeque<(RequestId, Job<R>)>,
    /// Empty between calls, and kept for its allocation.
    round: Vec<Member<R>>,
    hashed: HashedBlocks,
    reads_elsewhere: usize,
    /// While fewer are under way, large reads go to other threads though they would not block.
    pub shared_reads: usize,
    stats: ReadStatus,
    pub(crate) pool: PoolView,
    /// For the daemon; the caller empties it after each call.
    pub outbox: Vec<ClientMessage>,
    /// For threads that may block; the caller empties both after each call.
    pub local_reads: Vec<LocalRead>,
    pub overlay_io: Vec<OverlayIo>,
}

impl<R: IoRequest> VerifiedDisk<R> {
    /// With no overlay the drive is read-only. A request fails once it has waited for `timeout`.
    pub fn new(
        geometry: Geometry,
        root_hash: Digest,
        files: ImageFiles,
        overlay: Option<Overlay>,
        timeout: Duration,
    ) -> Self {
        Self {
            files,
            tree: Tree::new(geometry, root_hash, CACHED_LEAVES),
            overlay,
            timeout,
            parked: BTreeMap::new(),
            flushes: Flushes::new(),
            read_ahead_requests: BTreeSet::new(),
            last_request_id: 0,
            read_ahead: ReadAhead::default(),
            batch: VecDeque::new(),
            round: Vec::new(),
            hashed: HashedBlocks::with_capacity(ROUND_BLOCKS),
            reads_elsewhere: 0,
            shared_reads: 0,
            stats: ReadStatus::default(),
            pool: PoolView::default(),
            outbox: Vec::new(),
            local_reads: Vec::new(),
            overlay_io: Vec::new(),
        }
    }

    pub fn size(&self) -> u64 {
        let image = self.tree.geometry().size().next_multiple_of(512);
        self.overlay.as_ref().map_or(image, Overlay::size)
    }

    pub fn files(&self) -> &ImageFiles {
        &self.files
    }

    pub fn overlay(&mut self) -> Option<&mut Overlay> {
        self.overlay.as_mut()
    }

    /// A restarted daemon may have had to make new files.
    pub fn replace_files(&mut self, files: ImageFiles) {
        self.files = files;
    }

    pub fn stats(&self) -> ReadStatus {
        let waiting = || self.parked.values().filter(|job| job.wait.requested.is_some());
        ReadStatus {
            waiting_requests: waiting().count() as u64,
            waiting_for: waiting().find_map(|job| job.wait.reason.clone()),
            ..self.stats.clone()
        }
    }

    /// Someone else has found so many blocks of the disk file wrong.
    pub(crate) fn note_damage(&mut self, blocks: usize) {
        self.stats.damaged_blocks += blocks as u64;
    }

    /// Whether `span` is known to read as zeros, without asking the daemon.
    pub fn is_zero(&mut self, span: u64) -> bool {
        let is_written = |overlay: &mut Overlay| !matches!(overlay.held(span), Ok(Slots::NONE));
        !self.overlay.as_mut().is_some_and(is_written)
            && (span >= self.tree.geometry().spans()
                || matches!(self.tree.load(span, &*self.files.tree), Some(Leaf::Zeros { .. })))
    }

    pub fn submit(&mut self, now: Instant, request: R, done: &mut Completed<R>) {
        self.enqueue(now, request, done);
        self.commit(now, done);
    }

    /// Starts `request`, but leaves its reads of the disk file for [`VerifiedDisk::commit`].
    pub fn enqueue(&mut self, now: Instant, request: R, done: &mut Completed<R>) {
        self.stats.requests += 1;
        let op = request.op();
        let range = match op {
            Op::Flush => return self.flush(request, done),
            Op::Read { offset, len } | Op::Write { offset, len } | Op::Zero { offset, len } => {
                offset..offset.saturating_add(len)
            }
        };
        if range.end > self.size() {
            return self.finish(request, Err(DiskError::OutOfRange), done);
        }
        let blocks = range.start / BLOCK_BYTES..range.end.div_ceil(BLOCK_BYTES);
        if let Op::Read { .. } = op {
            self.read_ahead.observe(blocks.clone());
        }
        let request_id = self.next_request_id();
        let job = Job::new(request, range, now + self.timeout);
        self.proceed(now, request_id, job, Ok(()), done);
        self.repair_ahead(blocks.start);
    }

    pub fn handle_response(
        &mut self,
        now: Instant,
        request_id: RequestId,
        response: Response,
        done: &mut Completed<R>,
    ) {
        if response.is_final() && self.read_ahead_requests.remove(&request_id) {
            return self
                .read_ahead
                .guessed(matches!(response, Response::Repaired { repaired: 1.., .. }));
        }
        let Some(mut job) = self.parked.remove(&request_id) else { return };
        let requested = job.wait.requested.take_if(|_| response.is_final());
        let result = match (response, requested) {
            (Response::Waiting(reason), _) => {
                job.wait.reason = Some(reason);
                Ok(())
            }
            (Response::Unstored(reason), _) => {
                self.stats.unstored_repairs += 1;
                self.stats.unstored_because = Some(reason);
                Ok(())
            }
            (Response::Fetched(blocks), _) => {
                job.wait.fetched = blocks.into();
                Ok(())
            }
            (Response::Data(path), Some(Request::Hashes { span, .. })) => {
                self.stats.sources.tree.served(path.len() / BLOCK_SIZE);
                self.stats.sources.tree.stalled(job.wait.length(now));
                match self.tree.accept(span, &path) {
                    Some(leaf) => self.learn(&mut job, leaf),
                    None => Err(job.unavailable("the daemon sent a wrong hash block")),
                }
            }
            (Response::Data(data), Some(Request::Blocks { slots, .. })) => {
                let sources = &mut self.stats.sources;
                let fetched = job.wait.fetched.min(slots.len());
                sources.origin.served(fetched);
                sources.host.served(slots.len() - fetched);
                let slowest = if fetched > 0 { &mut sources.origin } else { &mut sources.host };
                slowest.stalled(job.wait.length(now));
                let sent = data.as_chunks().0;
                let len = sent.len().min(slots.len());
                let _ = self.hashed.fill(len, |blocks| {
                    blocks.copy_from_slice(&sent[..len]);
                    Ok(())
                });
                job.offer(slots.iter().zip(self.hashed.iter()), self.overlay.as_mut())
                    .and_then(|_| job.expect_served("the daemon sent a wrong block"))
            }
            // The slow disk may yet have the right bytes.
            (Response::Failed(_), _) if job.wait.local.is_some() => Ok(()),
            (Response::Failed(reason), _) => Err(job.unavailable(&reason)),
            _ => Err(job.unavailable("the daemon's answer makes no sense")),
        };
        self.proceed(now, request_id, job, result, done);
        self.commit(now, done);
    }

    /// `blocks` is `None` or empty if the read failed.
    pub fn local_result(
        &mut self,
        now: Instant,
        request_id: RequestId,
        blocks: Option<&HashedBlocks>,
        done: &mut Completed<R>,
    ) {
        self.reads_elsewhere = self.reads_elsewhere.saturating_sub(1);
        let Some(mut job) = self.parked.remove(&request_id) else { return };
        let slots = job.wait.local.take().unwrap_or_default();
        job.wait.overlap_at = None;
        let result = job.offer(
            slots.zip(blocks.into_iter().flat_map(HashedBlocks::iter)),
            self.overlay.as_mut(),
        );
        if job.wait.since.is_some() {
            self.stats.sources.disk.stalled(job.wait.length(now));
        }
        job.wait.since = Some(now);
        let result = result.map(|served| {
            self.stats.sources.disk.served(served);
            self.repair(request_id, &mut job);
        });
        self.proceed(now, request_id, job, result, done);
        self.commit(now, done);
    }

    /// When [`VerifiedDisk::tick`] is next due.
    pub fn wake_at(&self) -> Option<Instant> {
        self.parked.values().map(Job::wake_at).min()
    }

    pub fn tick(&mut self, now: Instant, done: &mut Completed<R>) {
        let due: Vec<_> = self.parked.extract_if(.., |_, job| job.wake_at() <= now).collect();
        for (request_id, mut job) in due {
            let mut result = Ok(());
            if now >= job.deadline {
                let reason = job.wait.reason.as_deref().unwrap_or("no answer came");
                result =
                    Err(job.unavailable(&format!("gave up after {:?}: {reason}", self.timeout)));
            } else {
                job.wait.overlap_at = None;
                let repair_request = Request::Blocks { span: job.span, slots: job.needed };
                self.send(request_id, &mut job, repair_request);
            }
            self.proceed(now, request_id, job, result, done);
        }
        self.commit(now, done);
    }

    pub fn abandon(&mut self) {
        self.batch.clear();
        self.flushes.abandon();
        let request_ids = std::mem::take(&mut self.parked).into_keys();
        self.outbox.extend(request_ids.map(ClientMessage::Cancel));
    }

    /// Takes `job` as far as it can go now, and then parks, batches or finishes it.
    fn proceed(
        &mut self,
        now: Instant,
        mut request_id: RequestId,
        mut job: Job<R>,
        mut result: Result<(), DiskError>,
        done: &mut Completed<R>,
    ) {
        loop {
            if result.is_ok() && std::mem::take(&mut job.awaits_flush) {
                return self.flushes.blocked.push(job);
            }
            if result.is_ok() && !job.cold.is_empty() {
                request_id = self.next_request_id();
                self.overlay_io.push(OverlayIo::read(request_id, std::mem::take(&mut job.cold)));
                self.parked.insert(request_id, job);
                return;
            }
            if result.is_ok() && !job.needed.is_empty() {
                if job.wait.is_waiting() {
                    self.parked.insert(request_id, job);
                    return;
                }
                // A fresh id, so that a late response to an earlier step is not taken for this.
                request_id = self.next_request_id();
                job.wait = Wait { since: Some(now), ..Wait::default() };
                if job.knows_hashes() {
                    return self.batch.push_back((request_id, job));
                }
                result = self.find_hashes(request_id, &mut job);
                continue;
            }
            if std::mem::take(&mut job.wait).requested.is_some() {
                self.outbox.push(ClientMessage::Cancel(request_id));
            }
            if result.is_err() || job.is_complete() {
                job.hashed_blocks().into_iter().for_each(|blocks| self.pool.note_miss(blocks));
                return self.finish(job.request, result, done);
            }
            let blocks = self.tree.geometry().blocks();
            let overlay = self.overlay.as_mut();
            let sources = &mut self.stats.sources;
            result = job.next_window(
                blocks,
                overlay,
                self.hashed.scratch(MAX_BLOCKS_PER_REQUEST),
                sources,
            );
            if result.is_ok() {
                result = job.take_pooled(&mut self.pool).map(|count| sources.pool.served(count));
            }
        }
    }

    fn find_hashes(&mut self, request_id: RequestId, job: &mut Job<R>) -> Result<(), DiskError> {
        if let Some(leaf) = self.tree.load(job.span, &*self.files.tree) {
            return self.learn(job, leaf);
        }
        self.send(request_id, job, Request::Hashes { span: job.span, urgent: true });
        Ok(())
    }

    fn learn(&mut self, job: &mut Job<R>, leaf: Leaf) -> Result<(), DiskError> {
        job.learn(leaf, self.overlay.as_mut(), &mut self.stats.sources)
    }

    /// The disk file has had its turn, and what `job` still needs is wrong there.
    fn repair(&mut self, request_id: RequestId, job: &mut Job<R>) {
        let Some(slot) = job.needed.first() else { return };
        self.stats.damaged_blocks += job.needed.len() as u64;
        if job.wait.requested.is_none() {
            self.send(request_id, job, Request::Blocks { span: job.span, slots: job.needed });
        }
        self.read_ahead.saw_damage();
        self.repair_ahead(job.span * FANOUT + slot as u64);
    }

    fn repair_ahead(&mut self, after: u64) {
        let blocks = self.tree.geometry().blocks();
        while self.read_ahead_requests.len() < MAX_READ_AHEAD_REQUESTS
            && let Some(due) = self.read_ahead.due(after)
            && due.start < blocks
        {
            let span = due.start / FANOUT;
            let end = due.end.min(blocks).min((span + 1) * FANOUT);
            let slots = Slots::range((due.start % FANOUT) as usize..(end - span * FANOUT) as usize);
            due.start = end;
            if let Some(Leaf::Zeros { .. }) = self.tree.load(span, &*self.files.tree) {
                continue;
            }
            let request_id = self.next_request_id();
            self.read_ahead_requests.insert(request_id);
            self.outbox.push(ClientMessage::Request(
                request_id,
                Request::Repair { span, slots, scope: Scope::Ahead },
            ));
        }
    }

    fn send(&mut self, request_id: RequestId, job: &mut Job<R>, repair_request: Request) {
        job.wait.requested = Some(repair_request);
        self.outbox.push(ClientMessage::Request(request_id, repair_request));
    }

    fn next_request_id(&mut self) -> RequestId {
        self.last_request_id += 1;
        self.last_request_id
    }

    fn finish(&mut self, request: R, result: Result<(), DiskError>, done: &mut Completed<R>) {
        if let Err(why) = &result {
            self.stats.failed_requests += 1;
            self.stats.failed_because = Some(why.to_string());
        }
        done.push((request, result));
    }
}

impl<R> Drop for VerifiedDisk<R> {
    /// A guest that stops in good order keeps even the writes that it did not flush.
    fn drop(&mut self) {
        if let Some(Err(error)) = self.overlay.as_mut().map(Overlay::flush) {
            tracing::warn!("the overlay's last writes could not be stored: {error}");
        }
    }
}
