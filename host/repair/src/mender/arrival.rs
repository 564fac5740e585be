//! What happens when a fetch ends: each frame that verifies is used, whatever else is wrong with
//! the reply, and the others are tried again or given up.

use std::time::Instant;

use rekindle_format::{FANOUT, FormatError};

use super::{Mender, Role, Waiter};
use crate::fetcher::{Content, Flight, Frame};
use crate::{FetchFailure, FetchId};

impl Mender {
    /// `result` holds the bytes from the start of the range on, which may be too few or wrong.
    pub fn fetched(&mut self, now: Instant, id: FetchId, result: Result<&[u8], FetchFailure>) {
        let Some(flight) = self.fetcher.land(id) else { return };
        self.stats.requests += 1;
        match result {
            Ok(bytes) => self.unload(now, &flight, bytes),
            Err(FetchFailure::Lacks { reason }) => {
                self.fetcher.origins.answered(flight.origin);
                self.reject(now, flight.origin, &flight.frames, true, &reason);
            }
            Err(FetchFailure::Away { reason, retry_after }) => {
                self.complain(now, &reason);
                self.fetcher.origins.went_away(now, flight.origin, reason, retry_after);
                flight.frames.into_iter().for_each(|frame| self.fetcher.retry(frame));
                // Parking again tells each job why it waits.
                std::mem::take(&mut self.parked).into_values().for_each(|job| self.park(job));
            }
        }
    }

    fn unload(&mut self, now: Instant, flight: &Flight, bytes: &[u8]) {
        self.fetcher.origins.answered(flight.origin);
        self.fetcher.measure(now, flight);
        self.stats.fetched_bytes += bytes.len() as u64;
        let (mut rejected, mut problem) = (Vec::new(), None);
        for frame in &flight.frames {
            let start = (frame.location.offset - flight.range.start) as usize;
            let used = match bytes.get(start..start + frame.location.length as usize) {
                Some(bytes) => self.take(now, frame, bytes).map_err(|why| why.to_string()),
                None => Err("its pack is cut short".to_owned()),
            };
            if let Err(why) = used {
                rejected.push(*frame);
                problem.get_or_insert(why);
            }
        }
        if let Some(problem) = problem {
            let origin = self.fetcher.origins.name(flight.origin);
            let reason = format!("origin {origin} answered wrongly: {problem}");
            self.reject(now, flight.origin, &rejected, false, &reason);
        }
    }

    /// Checks a frame's bytes, and gives them to all who wait.
    fn take(&mut self, now: Instant, frame: &Frame, bytes: &[u8]) -> Result<(), FormatError> {
        let stored = match &frame.content {
            Content::Block(digest) => {
                let block = self.nodes.decompressor()?.block(bytes, digest)?;
                self.stats.fetched_blocks += 1;
                if let Some(&Waiter { role: Role::Block(at), .. }) = self.fetcher.departed(frame) {
                    // It has been paid for. Nobody is left to tell if it cannot be stored.
                    let _ = self.write(at, digest, &block);
                }
                for Waiter { asker, role } in self.fetcher.remove(frame) {
                    if let (Role::Block(at), Some(mut job)) = (role, self.parked.remove(&asker)) {
                        job.fetched += 1;
                        self.store(&mut job, slot_of(at), digest, &block);
                        self.settle(job, slot_of(at));
                    }
                }
                return Ok(());
            }
            Content::Node { id, digest, index_digest } => {
                self.nodes.accept_node((*id, digest, index_digest), bytes)?
            }
            Content::Dictionary(digest) => self.nodes.accept_dictionary(digest, bytes)?,
        };
        if let Err(error) = stored {
            self.complain(now, &format!("the hash tree could not be stored: {error}"));
        }
        for Waiter { asker, role } in self.fetcher.remove(frame) {
            if role == Role::Blocked
                && let Some(job) = self.parked.remove(&asker)
            {
                self.proceed(now, job);
            }
        }
        Ok(())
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
        self.fetcher.origins.refused(now, origin);
        for &frame in frames {
            for Waiter { asker, role } in self.fetcher.strike(now, frame, origin, is_final, reason)
            {
                let is_needed = role != Role::Expecting;
                let Some(mut job) = is_needed.then(|| self.parked.remove(&asker)).flatten() else {
                    continue;
                };
                match role {
                    Role::Block(at) if job.lose(slot_of(at), reason.to_owned()).is_ok() => {
                        self.settle(job, slot_of(at));
                    }
                    _ => self.fail(job, reason.to_owned()),
                }
            }
        }
    }

    /// One of the job's fetches is over.
    fn settle(&mut self, mut job: super::Job, slot: usize) {
        job.fetching.remove(slot);
        if job.fetching.is_empty() {
            self.finish(job);
        } else {
            self.parked.insert(job.asker, job);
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
