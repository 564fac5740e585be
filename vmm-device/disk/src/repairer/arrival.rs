//! What happens as a fetch comes in: each frame that verifies is used, whatever else is wrong with
//! the reply, and the others are tried again or given up.

use std::borrow::Cow;
use std::fmt::Display;
use std::time::{Duration, Instant};

use rekindle_format::{BLOCK_BYTES, Block, FANOUT, FormatError, Slots};

use super::job::{Job, Role, Waiter};
use super::machine::Repairer;
use super::unpacker::{GROUP, Packed};
use crate::protocol::Response;
use crate::repairer::fetcher::{Content, Frame, PendingFetch};
use crate::repairer::{FetchFailure, FetchId};

impl Repairer {
    /// The next bytes of a fetch's range, which may be wrong.
    pub fn received(&mut self, now: Instant, id: FetchId, bytes: &[u8]) {
        let Some(mut fetch) = self.fetcher.pending.remove(&id) else { return };
        self.traffic.fetched_bytes += bytes.len() as u64;
        let origin = fetch.origin;
        let urgency = fetch.urgency;
        fetch.receive(now, bytes, |frames| {
            let urgencies = frames.iter().filter_map(|(frame, _)| self.fetcher.urgency(frame));
            self.work_for(now, urgencies.fold(urgency, Ord::min));
            self.unload(now, origin, frames)
        });
        self.fetcher.pending.insert(id, fetch);
    }

    /// The origin has sent `count` bytes of the pack that lie before the range.
    pub fn skipped(&mut self, now: Instant, id: FetchId, count: u64) {
        if let Some(fetch) = self.fetcher.pending.get_mut(&id) {
            fetch.skip(now, count);
        }
    }

    /// No more bytes will come, though there may have been too few.
    pub fn ended(&mut self, now: Instant, id: FetchId, result: Result<(), FetchFailure>) {
        let Some(fetch) = self.fetcher.pending.remove(&id) else { return };
        self.traffic.requests += 1;
        let origin = fetch.origin;
        match result {
            Ok(()) => {
                let missing = self.fetcher.end_answered(now, fetch);
                self.reject_as_wrong(now, origin, &missing, "its pack is cut short");
            }
            Err(FetchFailure::Refused { reason }) => {
                let mut missing = self.fetcher.end_answered(now, fetch);
                missing.extend(
                    missing.first().map(|it| self.fetcher.rest_of_pack(it)).unwrap_or_default(),
                );
                self.reject(now, origin, &missing, true, &reason);
            }
            Err(FetchFailure::Unreachable { reason, retry_after }) => {
                self.break_off(now, fetch, reason, retry_after);
            }
        }
    }

    pub(super) fn cancel_stalled_fetches(&mut self, now: Instant) {
        while let Some((id, reason)) = self.fetcher.find_stalled(now) {
            self.cancelled.push(id);
            self.ended(now, id, Err(FetchFailure::Unreachable { reason, retry_after: None }));
        }
    }

    fn break_off(
        &mut self,
        now: Instant,
        fetch: PendingFetch,
        reason: String,
        retry_after: Option<Duration>,
    ) {
        self.complain(now, &reason);
        self.fetcher.end_away(now, fetch, reason, retry_after);
        // Parking again tells each job why it waits.
        std::mem::take(&mut self.parked).into_values().for_each(|job| self.park(job));
    }

    /// True if any of the frames was right.
    fn unload<'a>(&mut self, now: Instant, origin: usize, frames: &[(Frame, &'a [u8])]) -> bool {
        let mut rejected = Vec::new();
        let mut problem = None;
        let mut reject = |frame: &Frame, why: &dyn Display| {
            rejected.push(*frame);
            problem.get_or_insert_with(|| why.to_string());
        };
        let open = |(frame, bytes): &(Frame, &'a [u8])| match &self.nodes.cipher {
            Some(cipher) => cipher.open(frame.location, bytes).map(Cow::Owned),
            None => Some(Cow::Borrowed(*bytes)),
        };
        let opened = Vec::from_iter(frames.iter().map(open));
        let mut blocks = Vec::new();
        for ((frame, _), bytes) in frames.iter().zip(&opened) {
            let Some(bytes) = bytes else {
                reject(frame, &FormatError::Mismatch("encrypted frame"));
                continue;
            };
            match frame.content {
                Content::Block(digest) => blocks.push(Packed { frame, digest, bytes }),
                _ => self.take(now, frame, bytes).unwrap_or_else(|why| reject(frame, &why)),
            }
        }
        if !blocks.is_empty() {
            self.store_blocks(&blocks, reject);
        }
        self.reject_as_wrong(now, origin, &rejected, &problem.unwrap_or_default());
        rejected.len() < frames.len()
    }

    fn reject_as_wrong(&mut self, now: Instant, origin: usize, frames: &[Frame], problem: &str) {
        if !frames.is_empty() {
            let reason =
                format!("origin {} answered wrongly: {problem}", self.fetcher.origins.name(origin));
            self.reject(now, origin, frames, false, &reason);
        }
    }

    fn store_blocks(&mut self, blocks: &[Packed], mut reject: impl FnMut(&Frame, &dyn Display)) {
        let zstd = match self.nodes.decompressor() {
            Ok(zstd) => zstd,
            Err(why) => return blocks.iter().for_each(|packed| reject(packed.frame, &why)),
        };
        let mut unpacker = self.unpacker.take().unwrap_or_default();
        unpacker.each_group(&zstd, blocks, |group, buffer, right| {
            let written = self.write_runs(group, buffer, right);
            for (at, packed) in group.iter().enumerate() {
                match right.contains(at) {
                    true => self.deliver(packed, &buffer[at], written[at]),
                    false => reject(packed.frame, &FormatError::Mismatch("block")),
                }
            }
        });
        self.unpacker = Some(unpacker);
    }

    /// Writes those of the `right` blocks that are neighbours on the disk too, a run at a time.
    /// Returns where each went. What fails here is tried again block by block.
    fn write_runs(&self, group: &[Packed], buffer: &[Block], right: Slots) -> [Option<u64>; GROUP] {
        let whole_blocks = self.nodes.geometry.size() / BLOCK_BYTES;
        let mut places = [None; GROUP];
        for at in right.iter() {
            places[at] =
                self.fetcher.waiters(group[at].frame).iter().find_map(|waiter| match waiter.role {
                    Role::Block(block) if block < whole_blocks => Some(block),
                    _ => None,
                });
        }
        let mut start = 0;
        for run in places.chunk_by_mut(|one, next| one.is_some_and(|one| *next == Some(one + 1))) {
            let write = |first: u64| {
                let bytes = buffer[start..][..run.len()].as_flattened();
                self.store.own.disk.write(bytes, first * BLOCK_BYTES).is_ok()
            };
            if run.len() == 1 || !run[0].is_some_and(write) {
                run.fill(None);
            }
            start += run.len();
        }
        places
    }

    /// Gives a verified block to all who wait. The disk has it at `written` already.
    fn deliver(&mut self, packed: &Packed, block: &Block, written: Option<u64>) {
        let Packed { frame, digest, .. } = packed;
        self.traffic.fetched_blocks += 1;
        if let Some(&Waiter { role: Role::Block(at), .. }) = self.fetcher.departed(frame) {
            // It has been paid for. Nobody is left to tell if it cannot be stored.
            let _ = self.write(at, digest, block);
        }
        for Waiter { requester, role } in self.fetcher.remove(frame) {
            if let (Role::Block(at), Some(mut job)) = (role, self.parked.remove(&requester)) {
                let stored = if written == Some(at) {
                    self.store.note_settled(digest, at);
                    Ok(())
                } else {
                    self.write(at, digest, block)
                };
                job.fetched += 1;
                job.stored(slot_of(at), block, stored);
                self.settle(job, slot_of(at));
            }
        }
    }

    /// Checks a frame that is no block, and lets those who wait for it go on.
    fn take(&mut self, now: Instant, frame: &Frame, bytes: &[u8]) -> Result<(), FormatError> {
        let stored = match &frame.content {
            Content::Block(_) => return Err(FormatError::Mismatch("block")),
            Content::Profile(digest) => Ok(self.prefetch.accept(digest, bytes)?),
            Content::Node { id, digest, index_digest } => {
                self.nodes.accept_node((*id, digest, index_digest), bytes)?
            }
            Content::Dictionary(digest) => self.nodes.accept_dictionary(digest, bytes)?,
            Content::Delta(digest) => self.nodes.accept_delta(digest, bytes)?,
        };
        if let Err(error) = stored {
            self.complain(now, &format!("the hash tree could not be stored: {error}"));
        }
        self.unblock(now, frame);
        Ok(())
    }

    fn unblock(&mut self, now: Instant, frame: &Frame) {
        for Waiter { requester, role } in self.fetcher.remove(frame) {
            if role == Role::Blocked
                && let Some(job) = self.parked.remove(&requester)
            {
                self.proceed(now, job);
            }
        }
    }

    fn reject(
        &mut self,
        now: Instant,
        origin: usize,
        frames: &[Frame],
        is_final: bool,
        reason: &str,
    ) {
        self.complain(now, reason);
        for &frame in frames {
            if let Content::Delta(_) = frame.content {
                self.nodes.give_up_delta();
                self.unblock(now, &frame);
                continue;
            }
            for Waiter { requester, role } in
                self.fetcher.count_failure(now, frame, origin, is_final, reason)
            {
                let is_needed = role != Role::Expecting;
                let Some(mut job) = is_needed.then(|| self.parked.remove(&requester)).flatten()
                else {
                    continue;
                };
                match role {
                    Role::Block(at) if job.lose(slot_of(at), reason.to_owned()).is_ok() => {
                        self.settle(job, slot_of(at));
                    }
                    _ => self.fail(job, reason.to_owned()),
                }
            }
            if self.fetcher.is_resting(&frame) {
                self.explain_wait(&frame, reason);
            }
        }
    }

    fn explain_wait(&mut self, frame: &Frame, reason: &str) {
        for Waiter { requester, .. } in self.fetcher.waiters(frame).to_vec() {
            let job = self.parked.get_mut(&requester);
            if job.is_some_and(|job| !std::mem::replace(&mut job.knows_of_outage, true)) {
                self.respond(requester, Response::Waiting(reason.to_owned()));
            }
        }
    }

    /// One of the job's fetches is over.
    fn settle(&mut self, mut job: Job, slot: usize) {
        job.fetching.remove(slot);
        if job.fetching.is_empty() {
            self.finish(job);
        } else {
            self.parked.insert(job.requester, job);
        }
    }

    fn complain(&mut self, now: Instant, problem: &str) {
        if self.complaints.admit(now) {
            tracing::warn!("{problem}");
        }
    }
}

fn slot_of(block: u64) -> usize {
    (block % FANOUT) as usize
}
