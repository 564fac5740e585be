//! A verified drive: serves a guest's requests from the overlay, the disk file and the daemon.
//!
//! Image bytes reach a request only through [`Job::offer`], once they have been hashed in memory
//! that the guest cannot touch. A request that has to wait is parked, and holds up no other.

mod batch;
mod job;
mod overlay_io;
mod stats;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Digest, FANOUT, Geometry, Slots};

use self::job::{Job, Wait};
use self::overlay_io::Flushes;
pub use self::overlay_io::{OverlayIo, OverlayResult};
pub use self::stats::{ReadStats, Source, SourceStats, Sources};
use crate::read_ahead::ReadAhead;
use crate::{
    Answer, Ask, Completed, DiskError, Hashed, ImageFiles, Leaf, MAX_BLOCKS_PER_ASK, Op, Outgoing,
    Overlay, Request, Scope, Ticket, Tree,
};

/// 4 MiB of hash blocks, which cover 512 MiB of data.
const CACHED_LEAVES: usize = 1024;
const MAX_GUESSES: usize = 16;

/// A read of the disk file for another thread. Each must come back to [`Reader::local_result`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalRead {
    pub ticket: Ticket,
    pub blocks: Range<u64>,
}

pub struct Reader<R> {
    files: ImageFiles,
    tree: Tree,
    overlay: Option<Overlay>,
    patience: Duration,
    parked: BTreeMap<Ticket, Job<R>>,
    flushes: Flushes<R>,
    guesses: BTreeSet<Ticket>,
    last_ticket: Ticket,
    read_ahead: ReadAhead,
    /// Jobs whose next step is to read the disk file.
    batch: VecDeque<(Ticket, Job<R>)>,
    /// Empty between calls, and kept for its allocation.
    round: Vec<batch::Member<R>>,
    hashed: Hashed,
    reads_elsewhere: usize,
    /// While fewer are under way, large reads go to other threads though they would not block.
    pub shared_reads: usize,
    stats: ReadStats,
    /// For the daemon; the caller empties it after each call.
    pub outbox: Vec<Outgoing>,
    /// For threads that may block; the caller empties both after each call.
    pub local_reads: Vec<LocalRead>,
    pub overlay_io: Vec<OverlayIo>,
}

impl<R: Request> Reader<R> {
    /// With no overlay the drive is read-only. A request fails once it has waited for `patience`.
    pub fn new(
        geometry: Geometry,
        root_hash: Digest,
        files: ImageFiles,
        overlay: Option<Overlay>,
        patience: Duration,
    ) -> Self {
        Self {
            files,
            tree: Tree::new(geometry, root_hash, CACHED_LEAVES),
            overlay,
            patience,
            parked: BTreeMap::new(),
            flushes: Flushes::new(),
            guesses: BTreeSet::new(),
            last_ticket: 0,
            read_ahead: ReadAhead::default(),
            batch: VecDeque::new(),
            round: Vec::new(),
            hashed: Hashed::with_capacity(batch::ROUND_BLOCKS),
            reads_elsewhere: 0,
            shared_reads: 0,
            stats: ReadStats::default(),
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

    pub fn stats(&self) -> ReadStats {
        let waiting = || self.parked.values().filter(|job| job.wait.asked.is_some());
        ReadStats {
            waiting_requests: waiting().count() as u64,
            waiting_for: waiting().find_map(|job| job.wait.reason.clone()),
            ..self.stats.clone()
        }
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

    /// Starts `request`, but leaves its reads of the disk file for [`Reader::commit`].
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
        let ticket = self.next_ticket();
        let job = Job::new(request, range, now + self.patience);
        self.proceed(now, ticket, job, Ok(()), done);
        self.guess(blocks.start);
    }

    pub fn answer(
        &mut self,
        now: Instant,
        ticket: Ticket,
        answer: Answer,
        done: &mut Completed<R>,
    ) {
        if answer.is_final() && self.guesses.remove(&ticket) {
            return self.read_ahead.guessed(matches!(answer, Answer::Mended { repaired: 1.., .. }));
        }
        let Some(mut job) = self.parked.remove(&ticket) else { return };
        let asked = job.wait.asked.take_if(|_| answer.is_final());
        let result = match (answer, asked) {
            (Answer::Waiting(reason), _) => {
                job.wait.reason = Some(reason);
                Ok(())
            }
            (Answer::Unstored(reason), _) => {
                self.stats.unstored_repairs += 1;
                self.stats.unstored_because = Some(reason);
                Ok(())
            }
            (Answer::Fetched(blocks), _) => {
                job.wait.fetched = blocks.into();
                Ok(())
            }
            (Answer::Data(path), Some(Ask::Hashes { span, .. })) => {
                self.stats.sources.served(Source::Tree, path.len() / BLOCK_SIZE);
                self.stats.sources.stalled(Source::Tree, job.wait.length(now));
                match self.tree.accept(span, &path) {
                    Some(leaf) => self.learn(&mut job, leaf),
                    None => Err(job.unavailable("the daemon sent a wrong hash block")),
                }
            }
            (Answer::Data(data), Some(Ask::Blocks { slots, .. })) => {
                let (sources, fetched) =
                    (&mut self.stats.sources, job.wait.fetched.min(slots.len()));
                sources.served(Source::Origin, fetched);
                sources.served(Source::Host, slots.len() - fetched);
                let slowest = if fetched > 0 { Source::Origin } else { Source::Host };
                sources.stalled(slowest, job.wait.length(now));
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
            (Answer::Failed(_), _) if job.wait.local.is_some() => Ok(()),
            (Answer::Failed(reason), _) => Err(job.unavailable(&reason)),
            _ => Err(job.unavailable("the daemon's answer makes no sense")),
        };
        self.proceed(now, ticket, job, result, done);
        self.commit(now, done);
    }

    /// `blocks` is `None` or empty if the read failed.
    pub fn local_result(
        &mut self,
        now: Instant,
        ticket: Ticket,
        blocks: Option<&Hashed>,
        done: &mut Completed<R>,
    ) {
        self.reads_elsewhere = self.reads_elsewhere.saturating_sub(1);
        let Some(mut job) = self.parked.remove(&ticket) else { return };
        let slots = job.wait.local.take().unwrap_or_default();
        job.wait.overlap_at = None;
        let result =
            job.offer(slots.zip(blocks.into_iter().flat_map(Hashed::iter)), self.overlay.as_mut());
        if job.wait.since.is_some() {
            self.stats.sources.stalled(Source::Disk, job.wait.length(now));
        }
        job.wait.since = Some(now);
        let result = result.map(|served| {
            self.stats.sources.served(Source::Disk, served);
            self.repair(ticket, &mut job);
        });
        self.proceed(now, ticket, job, result, done);
        self.commit(now, done);
    }

    /// When [`Reader::tick`] is next due.
    pub fn wake_at(&self) -> Option<Instant> {
        self.parked.values().map(Job::wake_at).min()
    }

    pub fn tick(&mut self, now: Instant, done: &mut Completed<R>) {
        let due: Vec<_> = self.parked.extract_if(.., |_, job| job.wake_at() <= now).collect();
        for (ticket, mut job) in due {
            let mut result = Ok(());
            if now >= job.deadline {
                let reason = job.wait.reason.as_deref().unwrap_or("no answer came");
                result =
                    Err(job.unavailable(&format!("gave up after {:?}: {reason}", self.patience)));
            } else {
                job.wait.overlap_at = None;
                let ask = Ask::Blocks { span: job.span, slots: job.needed };
                self.ask(ticket, &mut job, ask);
            }
            self.proceed(now, ticket, job, result, done);
        }
        self.commit(now, done);
    }

    pub fn abandon(&mut self) {
        self.batch.clear();
        self.flushes.abandon();
        let tickets = std::mem::take(&mut self.parked).into_keys();
        self.outbox.extend(tickets.map(Outgoing::Cancel));
    }

    /// Takes `job` as far as it can go now, and then parks, batches or finishes it.
    fn proceed(
        &mut self,
        now: Instant,
        mut ticket: Ticket,
        mut job: Job<R>,
        mut result: Result<(), DiskError>,
        done: &mut Completed<R>,
    ) {
        loop {
            if result.is_ok() && !job.cold.is_empty() {
                ticket = self.next_ticket();
                self.overlay_io.push(OverlayIo::read(ticket, std::mem::take(&mut job.cold)));
                self.parked.insert(ticket, job);
                return;
            }
            if result.is_ok() && !job.needed.is_empty() {
                if job.wait.is_waiting() {
                    self.parked.insert(ticket, job);
                    return;
                }
                // A fresh ticket, so that a late answer to an earlier step is not taken for this.
                ticket = self.next_ticket();
                job.wait = Wait { since: Some(now), ..Wait::default() };
                if job.knows_hashes() {
                    return self.batch.push_back((ticket, job));
                }
                result = self.find_hashes(ticket, &mut job);
                continue;
            }
            if std::mem::take(&mut job.wait).asked.is_some() {
                self.outbox.push(Outgoing::Cancel(ticket));
            }
            if result.is_err() || job.is_complete() {
                return self.finish(job.request, result, done);
            }
            let blocks = self.tree.geometry().blocks();
            let (overlay, sources) = (self.overlay.as_mut(), &mut self.stats.sources);
            result =
                job.next_window(blocks, overlay, self.hashed.scratch(MAX_BLOCKS_PER_ASK), sources);
        }
    }

    fn find_hashes(&mut self, ticket: Ticket, job: &mut Job<R>) -> Result<(), DiskError> {
        if let Some(leaf) = self.tree.load(job.span, &*self.files.tree) {
            return self.learn(job, leaf);
        }
        self.ask(ticket, job, Ask::Hashes { span: job.span, urgent: true });
        Ok(())
    }

    fn learn(&mut self, job: &mut Job<R>, leaf: Leaf) -> Result<(), DiskError> {
        job.learn(leaf, self.overlay.as_mut(), &mut self.stats.sources)
    }

    /// The disk file has had its turn, and what `job` still needs is wrong there.
    fn repair(&mut self, ticket: Ticket, job: &mut Job<R>) {
        let Some(slot) = job.needed.first() else { return };
        self.stats.damaged_blocks += job.needed.len() as u64;
        if job.wait.asked.is_none() {
            self.ask(ticket, job, Ask::Blocks { span: job.span, slots: job.needed });
        }
        self.read_ahead.saw_damage();
        self.guess(job.span * FANOUT + slot as u64);
    }

    fn guess(&mut self, after: u64) {
        let blocks = self.tree.geometry().blocks();
        while self.guesses.len() < MAX_GUESSES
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
            let ticket = self.next_ticket();
            self.guesses.insert(ticket);
            self.outbox.push(Outgoing::Ask(ticket, Ask::Mend { span, slots, scope: Scope::Ahead }));
        }
    }

    fn ask(&mut self, ticket: Ticket, job: &mut Job<R>, ask: Ask) {
        job.wait.asked = Some(ask);
        self.outbox.push(Outgoing::Ask(ticket, ask));
    }

    fn next_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.last_ticket
    }

    fn finish(&mut self, request: R, result: Result<(), DiskError>, done: &mut Completed<R>) {
        if let Err(why) = &result {
            self.stats.failed_requests += 1;
            self.stats.failed_because = Some(why.to_string());
        }
        done.push((request, result));
    }
}

impl<R> Drop for Reader<R> {
    /// A guest that stops in good order keeps even the writes that it did not flush.
    fn drop(&mut self) {
        if let Some(Err(error)) = self.overlay.as_mut().map(Overlay::flush) {
            tracing::warn!("the overlay's last writes could not be stored: {error}");
        }
    }
}
