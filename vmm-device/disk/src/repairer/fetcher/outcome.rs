//! What becomes of a fetch's frames when it ends without them, and when a fetch is given up.

use std::time::{Duration, Instant};

use rekindle_format::BLOCK_BYTES;

use super::origins::FailureCounts;
use super::wants::{NegativeEntry, RefusalPeriod, Stage};
use super::{FetchId, Fetcher, Frame, PendingFetch, Urgency};

/// A guest waits so long for a frame that every origin refuses. Logins are renewed, uploads reach
/// mirrors and portals let go, whereas an I/O error may end the guest.
const REFUSAL_GRACE: Duration = Duration::from_secs(15);
const SHORTEST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(2);
/// Between two refusals of one period.
const LONGEST_GAP: Duration = Duration::from_secs(6);
/// How long a frame that was given up fails at once, without a request.
const REFUSAL_MEMORY: Duration = Duration::from_secs(5);
const MAX_REFUSALS_REMEMBERED: usize = 4096;

/// A fetch that brings less than a block in this time is resumed on a new connection.
const LONGEST_STALL: Duration = Duration::from_secs(15);
/// An overdue fetch moves to an origin that is so many times as fast.
const WORTH_MOVING: u64 = 4;

impl<W: PartialEq> Fetcher<W> {
    /// The origin has finished its answer. Returns the frames that were not in it.
    pub(crate) fn end_answered(&mut self, now: Instant, fetch: PendingFetch) -> Vec<Frame> {
        self.fetched_bytes += fetch.received;
        if fetch.is_of_use {
            self.origins.served(fetch.origin);
            fetch.transfer.succeed(now);
        } else {
            self.origins.refused(now, fetch.origin);
            if !fetch.is_probe {
                fetch.transfer.fail();
            }
        }
        fetch.frames.into()
    }

    /// The fetch has broken off. What is left of it is asked for again.
    pub(crate) fn end_away(
        &mut self,
        now: Instant,
        fetch: PendingFetch,
        reason: String,
        retry_after: Option<Duration>,
    ) {
        let has_advanced = fetch.received >= BLOCK_BYTES;
        self.origins.went_away(now, fetch.origin, reason, retry_after, has_advanced);
        if let Some(want) = fetch.frames.front().and_then(|frame| self.wants.all.get_mut(frame)) {
            want.prefix = Some((fetch.origin, fetch.buffer));
        }
        for frame in fetch.frames {
            // The origins that have refused it may be back before this one is.
            let want = self.wants.all.get_mut(&frame).filter(|_| fetch.received == 0);
            if let Some(want) = want.filter(|want| want.urgency == Urgency::Guest) {
                want.failures = FailureCounts::NONE;
            }
            self.retry(frame);
        }
        if !fetch.is_probe {
            fetch.transfer.fail();
        }
    }

    /// A fetch that is better given up, and why.
    pub(crate) fn find_stalled(&self, now: Instant) -> Option<(FetchId, String)> {
        let (&id, fetch) = self.pending.iter().find(|(_, fetch)| self.is_stalled(now, fetch))?;
        let origin = self.origins.name(fetch.origin);
        let seconds = fetch.transfer.age(now).as_secs();
        let why = format!("origin {origin} is too slow: {} bytes in {seconds} s", fetch.received);
        Some((id, why))
    }

    fn is_stalled(&self, now: Instant, fetch: &PendingFetch) -> bool {
        let overdue = 2 * self.origins.link(fetch.origin).horizon();
        let is_moving = |within| now < fetch.advanced_at + within;
        if fetch.transfer.age(now) < overdue {
            return false;
        }
        let next = fetch.frames.front().and_then(|frame| self.wants.all.get(frame));
        let other =
            next.and_then(|want| self.origins.best_rate_beside(fetch.origin, &want.failures));
        let is_better =
            |rate| rate / WORTH_MOVING > fetch.transfer.rate(now) || !is_moving(overdue);
        let is_nearing = now < fetch.neared_at + LONGEST_STALL;
        other.is_some_and(is_better) || !is_moving(LONGEST_STALL) && !is_nearing
    }

    /// The queued frames that no guest waits for, from `first` to the end of its pack. An origin
    /// that lacks the one lacks these too.
    pub(crate) fn rest_of_pack(&self, first: &Frame) -> Vec<Frame> {
        let end = self.packs.find(first.location).map_or(0, |(_, pack)| pack.end);
        let rest =
            self.wants.all.range(first..).take_while(|(frame, _)| frame.location.offset < end);
        let queued = rest.filter(|(_, want)| {
            want.urgency != Urgency::Guest && matches!(want.stage, Stage::Queued(_))
        });
        queued.map(|(frame, _)| *frame).collect()
    }

    /// `origin` did not supply `frame`. Returns the waiters if they are to give up.
    pub(crate) fn count_failure(
        &mut self,
        now: Instant,
        frame: Frame,
        origin: usize,
        is_final: bool,
        reason: &str,
    ) -> Vec<W> {
        let Some(want) = self.wants.all.get_mut(&frame) else { return Vec::new() };
        want.failures.add(origin, is_final);
        if want.waiters.is_empty() || !self.origins.are_all_exhausted(&want.failures) {
            self.retry(frame);
            return Vec::new();
        }
        // Time in the queue of a working link is no time of refusal.
        let fetched_bytes = self.fetched_bytes;
        let period = want.refusals.filter(|period| {
            now < period.last + LONGEST_GAP || period.fetched_bytes == fetched_bytes
        });
        let first = period.map_or(now, |period| period.first);
        want.refusals = Some(RefusalPeriod { first, last: now, fetched_bytes });
        let waited = now - first;
        if want.urgency == Urgency::Guest && waited < REFUSAL_GRACE {
            want.failures = FailureCounts::NONE;
            let rest = waited.clamp(SHORTEST_REST, LONGEST_REST);
            self.wants.move_to(frame, Stage::Resting(now + rest));
            return Vec::new();
        }
        if self.refused.len() >= MAX_REFUSALS_REMEMBERED {
            self.refused.clear();
        }
        let refusal = NegativeEntry {
            until: now + REFUSAL_MEMORY,
            urgency: want.urgency,
            reason: reason.to_owned(),
        };
        self.refused.insert(frame, refusal);
        self.wants.remove(&frame)
    }

    /// Whether every origin has refused `frame`, and it is still to be asked for.
    pub(crate) fn is_resting(&self, frame: &Frame) -> bool {
        self.wants.all.get(frame).is_some_and(|want| matches!(want.stage, Stage::Resting(_)))
    }

    fn retry(&mut self, frame: Frame) {
        match self.waiters(&frame).is_empty() {
            true => drop(self.wants.remove(&frame)),
            false => self.wants.enqueue(frame),
        }
    }
}
