//! Repairs the blocks of a boot profile ahead of the guest, once a guest has needed the daemon.
//!
//! It is a client of the repairer like any other, whose requests never leave this process. A sound disk
//! never starts it. Whatever fails here is left for the guest to ask for.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rekindle_format::{BootProfile, Digest, FormatError, Pointer, Slots};

use super::job::{PREFETCH_CLIENT, Requester};
use crate::protocol::{Request, RequestId, Response, Scope};
use crate::repairer::fetcher::{Content, Frame};

/// With the fetcher's limits, this keeps enough wanted for its requests to be large.
const MAX_OPEN: usize = 96;
/// So many spans have their hash blocks fetched together, before any of their blocks.
const LEAVES_AHEAD: usize = 512;
/// A block that is not in the page cache cannot be judged, but the attempt has it read in.
const ATTEMPTS: u8 = 4;
const RETRY_AFTER: Duration = Duration::from_millis(25);

#[derive(Clone, Copy)]
struct Entry {
    span: u64,
    slots: Slots,
    attempt: u8,
}

#[derive(Default)]
pub(super) struct Prefetch {
    /// The profile, until it is asked for.
    pointer: Option<Pointer>,
    due: VecDeque<Entry>,
    /// In the order of their times.
    again: VecDeque<(Instant, Entry)>,
    open: BTreeMap<RequestId, Entry>,
    last_request_id: RequestId,
    /// The responses to its requests.
    pub(super) inbox: Vec<(RequestId, Response)>,
}

impl Prefetch {
    pub(super) fn new(pointer: Option<Pointer>) -> Self {
        Self { pointer, ..Self::default() }
    }

    /// The profile's frame, the first time that this is called.
    pub(super) fn take_frame(&mut self) -> Option<Frame> {
        let Pointer { location, sha256 } = self.pointer.take()?;
        Some(Frame { location, content: Content::Profile(sha256) })
    }

    pub(super) fn is_under_way(&self) -> bool {
        !self.due.is_empty() || !self.open.is_empty()
    }

    pub(super) fn wake_at(&self, now: Instant) -> Option<Instant> {
        let next = self.due.front().map(|_| now).or(self.again.front().map(|(at, _)| *at));
        next.filter(|_| self.open.len() < MAX_OPEN).or(self.inbox.first().map(|_| now))
    }

    /// Fails only if `frame` is not the signed one, since no origin has a better profile than that.
    pub(super) fn accept(&mut self, digest: &Digest, frame: &[u8]) -> Result<(), FormatError> {
        if Digest::of(frame) != *digest {
            return Err(FormatError::Mismatch("boot profile"));
        }
        let entries = BootProfile::decode(frame).inspect_err(|why| tracing::warn!("{why}"));
        for entries in entries.unwrap_or_default().chunks(LEAVES_AHEAD) {
            let leaves = entries.iter().map(|&(span, _)| (span, Slots::NONE));
            let requests = leaves.chain(entries.iter().copied());
            self.due.extend(requests.map(|(span, slots)| Entry { span, slots, attempt: 1 }));
        }
        Ok(())
    }

    pub(super) fn next_request(&mut self, now: Instant) -> Option<(Requester, Request)> {
        for (request_id, response) in
            self.inbox.drain(..).filter(|(_, response)| response.is_final())
        {
            if let Some(entry) = self.open.remove(&request_id).filter(|it| it.attempt < ATTEMPTS)
                && let Response::Repaired { left: 1.., failure: None, .. } = response
            {
                let entry = Entry { attempt: entry.attempt + 1, ..entry };
                self.again.push_back((now + RETRY_AFTER, entry));
            }
        }
        if self.open.len() >= MAX_OPEN {
            return None;
        }
        let again = self.again.pop_front_if(|(at, _)| *at <= now).map(|(_, entry)| entry);
        let entry = again.or_else(|| self.due.pop_front())?;
        self.last_request_id += 1;
        self.open.insert(self.last_request_id, entry);
        let request = Request::Repair { span: entry.span, slots: entry.slots, scope: Scope::Ahead };
        Some((Requester { client: PREFETCH_CLIENT, request_id: self.last_request_id }, request))
    }
}
