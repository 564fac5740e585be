//! Decides which ranges to fetch, when, and from which origin.
//!
//! A frame is fetched once for all who wait for it, neighbours share a request, and what a guest
//! waits for has requests of its own, so that background work never stands in its way.

mod origins;

use std::collections::{BTreeMap, HashMap};
use std::ops::{Bound, Range};
use std::time::{Duration, Instant};

use rekindle_format::{Digest, Location, NodeId, Packs};

pub use self::origins::MAX_ORIGINS;
use self::origins::{Origins, Strikes};

/// Bytes between two frames that cost less than the headers of another request.
const MAX_GAP: u64 = 256;
/// How long a frame that no origin could supply fails at once, without a request.
const REFUSAL_MEMORY: Duration = Duration::from_secs(5);
const MAX_REFUSALS_REMEMBERED: usize = 4096;

/// What may be in flight for guests that wait.
const GUEST_LIMITS: Limits = Limits { requests: 32, bytes: 4 << 20, request_bytes: 128 << 10 };
const PROFILE_LIMITS: Limits = Limits { requests: 32, bytes: 2 << 20, request_bytes: 512 << 10 };

/// What is in flight when the daemon dies has to be fetched again. So for all other work it is only
/// what keeps a link of this many bytes a second busy, or a small part of what has been fetched.
const LINK_RATE: f64 = 125e6;
const PART_OF_FETCHED: u64 = 64;
const SMALLEST_WINDOW: u64 = 128 << 10;
const LARGEST_WINDOW: u64 = 3 << 20;

/// A request to an origin that was last seen away risks no more than this, or one frame.
const PROBE_SIZE: u64 = 16 << 10;

struct Limits {
    requests: usize,
    bytes: u64,
    request_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    Guest,
    /// A guest is expected to want it soon.
    Ahead,
    /// The boot profile lists it.
    Profile,
    Background,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Frame {
    pub(crate) location: Location,
    pub(crate) content: Content,
}

/// What a frame must turn out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Content {
    Block(Digest),
    Node { id: NodeId, digest: Digest, index_digest: Digest },
    Dictionary(Digest),
    Profile(Digest),
}

pub type FetchId = u64;

/// A request for the caller to make. It must end in time, with a result for [`crate::Mender`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fetch {
    pub id: FetchId,
    /// A position in the list of origins.
    pub origin: usize,
    pub pack: Digest,
    pub range: Range<u64>,
    /// It is for the healer, and no guest is waiting or about to.
    pub background: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FetchFailure {
    /// Worth waiting for.
    Away { reason: String, retry_after: Option<Duration> },
    /// Waiting will not help.
    Lacks { reason: String },
}

struct Want<W> {
    waiters: Vec<W>,
    /// The last waiter to leave while it was in flight.
    departed: Option<W>,
    urgency: Urgency,
    /// Its key in the queue; `None` while it is in flight.
    queued: Option<u64>,
    strikes: Strikes,
}

/// A fetch that is under way.
pub(crate) struct Flight {
    pub(crate) origin: usize,
    pub(crate) frames: Vec<Frame>,
    /// In the packs laid end to end.
    pub(crate) range: Range<u64>,
    urgency: Urgency,
    started: Instant,
}

pub(crate) struct Fetcher<W> {
    packs: Packs,
    pub(crate) origins: Origins,
    wants: BTreeMap<Frame, Want<W>>,
    /// By urgency, oldest first.
    queues: [BTreeMap<u64, Frame>; 4],
    flights: BTreeMap<FetchId, Flight>,
    refused: HashMap<Frame, (Instant, String)>,
    counter: u64,
    fetched_bytes: u64,
    quickest_fetch: Option<Duration>,
}

impl<W: PartialEq> Fetcher<W> {
    pub(crate) fn new(packs: Packs, origins: Vec<String>, seed: u64) -> Self {
        let (wants, queues, flights, refused) = Default::default();
        let origins = Origins::new(origins, seed);
        Self {
            packs,
            origins,
            wants,
            queues,
            flights,
            refused,
            counter: 0,
            fetched_bytes: 0,
            quickest_fetch: None,
        }
    }

    /// Has `waiter` wait for `frame`, or says why that would be in vain.
    pub(crate) fn want(
        &mut self,
        now: Instant,
        frame: Frame,
        urgency: Urgency,
        waiter: W,
    ) -> Result<(), String> {
        if let Some(want) = self.wants.get_mut(&frame) {
            want.waiters.push(waiter);
            if urgency < want.urgency {
                let queued = want.queued.map(|key| self.queues[want.urgency as usize].remove(&key));
                want.urgency = urgency;
                if queued.is_some() {
                    self.enqueue(frame);
                }
            }
            return Ok(());
        }
        if self.origins.is_empty() {
            return Err("the host does not have it, and no origin is configured".to_owned());
        }
        if self.packs.find(frame.location).is_none() {
            return Err("the release's index points outside its packs".to_owned());
        }
        if let Some((_, reason)) = self.refused.get(&frame).filter(|(until, _)| now < *until) {
            return Err(reason.clone());
        }
        let strikes = Strikes::default();
        self.wants.insert(
            frame,
            Want { waiters: vec![waiter], departed: None, urgency, queued: None, strikes },
        );
        self.enqueue(frame);
        Ok(())
    }

    pub(crate) fn forget(&mut self, frame: &Frame, is_leaving: impl Fn(&W) -> bool) {
        let Some(want) = self.wants.get_mut(frame) else { return };
        want.departed = want
            .waiters
            .extract_if(.., |waiter| is_leaving(waiter))
            .last()
            .or(want.departed.take());
        if want.waiters.is_empty() && want.queued.is_some() {
            self.remove(frame);
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.wants.is_empty() && self.flights.is_empty()
    }

    pub(crate) fn waiters(&self, frame: &Frame) -> &[W] {
        self.wants.get(frame).map_or(&[], |want| &want.waiters)
    }

    /// Who wanted `frame` last, if nobody waits for it any more.
    pub(crate) fn departed(&self, frame: &Frame) -> Option<&W> {
        self.wants.get(frame).filter(|want| want.waiters.is_empty())?.departed.as_ref()
    }

    /// Ends the want for `frame`, and returns its waiters.
    pub(crate) fn remove(&mut self, frame: &Frame) -> Vec<W> {
        let Some(want) = self.wants.remove(frame) else { return Vec::new() };
        if let Some(key) = want.queued {
            self.queues[want.urgency as usize].remove(&key);
        }
        want.waiters
    }

    /// Ends a fetch. Each of its frames must then be removed, retried or struck.
    pub(crate) fn land(&mut self, id: FetchId) -> Option<Flight> {
        self.flights.remove(&id)
    }

    /// `flight` brought bytes.
    pub(crate) fn measure(&mut self, now: Instant, flight: &Flight) {
        self.fetched_bytes += flight.range.end - flight.range.start;
        let took = now - flight.started;
        self.quickest_fetch = Some(self.quickest_fetch.map_or(took, |quickest| quickest.min(took)));
    }

    pub(crate) fn retry(&mut self, frame: Frame) {
        if self.wants.get(&frame).is_some_and(|want| want.waiters.is_empty()) {
            self.wants.remove(&frame);
        }
        self.enqueue(frame);
    }

    /// `origin` did not supply `frame`. Returns the waiters if no origin is left to try.
    pub(crate) fn strike(
        &mut self,
        now: Instant,
        frame: Frame,
        origin: usize,
        is_final: bool,
        reason: &str,
    ) -> Vec<W> {
        let Some(want) = self.wants.get_mut(&frame) else { return Vec::new() };
        want.strikes.add(origin, is_final);
        if !self.origins.all_struck_out(&want.strikes) {
            self.retry(frame);
            return Vec::new();
        }
        if self.refused.len() >= MAX_REFUSALS_REMEMBERED {
            self.refused.clear();
        }
        self.refused.insert(frame, (now + REFUSAL_MEMORY, reason.to_owned()));
        self.remove(&frame)
    }

    /// When a pause of an origin ends, if anything waits for that.
    pub(crate) fn wake_at(&self, now: Instant) -> Option<Instant> {
        let anything_queued = self.queues.iter().any(|queue| !queue.is_empty());
        self.origins.next_ready(now).filter(|_| anything_queued)
    }

    /// The next fetch to start, if the limits and the origins allow one.
    pub(crate) fn next_fetch(&mut self, now: Instant, least: Urgency) -> Option<Fetch> {
        let mut load = [0; MAX_ORIGINS];
        self.flights.values().for_each(|flight| load[flight.origin] += 1);
        let (urgency, first, origin) =
            [Urgency::Guest, Urgency::Ahead, Urgency::Profile, Urgency::Background]
                .into_iter()
                .find_map(|urgency| {
                    let choose = |strikes| self.origins.choose(now, urgency, strikes, &load);
                    if urgency > least
                        || !self.has_room(urgency)
                        || choose(&const { Strikes::NONE }).is_none()
                    {
                        return None;
                    }
                    self.queues[urgency as usize].values().find_map(|frame| {
                        Some((urgency, *frame, choose(&self.wants.get(frame)?.strikes)?))
                    })
                })?;
        let (pack, pack_range) = self.packs.find(first.location)?;
        let is_probe = self.origins.is_away(origin);
        let size = if is_probe { PROBE_SIZE } else { self.limits(urgency).request_bytes };
        let limit = first.location.offset + size;
        let flight = self.board(now, first, origin, urgency, limit.min(pack_range.end));
        let range = flight.range.start - pack_range.start..flight.range.end - pack_range.start;
        self.counter += 1;
        self.flights.insert(self.counter, flight);
        let background = urgency == Urgency::Background;
        Some(Fetch { id: self.counter, origin, pack, range, background })
    }

    fn limits(&self, urgency: Urgency) -> Limits {
        match urgency {
            Urgency::Guest => return GUEST_LIMITS,
            Urgency::Profile => return PROFILE_LIMITS,
            Urgency::Ahead | Urgency::Background => {}
        }
        let for_link = (self.quickest_fetch.unwrap_or_default().as_secs_f64() * LINK_RATE) as u64;
        let bytes = for_link
            .max(self.fetched_bytes / PART_OF_FETCHED)
            .clamp(SMALLEST_WINDOW, LARGEST_WINDOW);
        Limits { requests: 16, bytes, request_bytes: bytes / 3 }
    }

    fn has_room(&self, urgency: Urgency) -> bool {
        let share = |urgency| if urgency == Urgency::Ahead { Urgency::Background } else { urgency };
        let flights =
            self.flights.values().filter(|flight| share(flight.urgency) == share(urgency));
        let (requests, bytes) = flights.fold((0, 0), |(requests, bytes), flight| {
            (requests + 1, bytes + (flight.range.end - flight.range.start))
        });
        let limits = self.limits(urgency);
        requests < limits.requests && bytes < limits.bytes
    }

    /// Takes `first` off the queue, and with it the wanted frames that follow it closely.
    fn board(
        &mut self,
        now: Instant,
        first: Frame,
        origin: usize,
        urgency: Urgency,
        limit: u64,
    ) -> Flight {
        let range = first.location.offset..first.location.end();
        let mut flight = Flight { origin, frames: Vec::new(), range, urgency, started: now };
        for (frame, want) in self.wants.range_mut((Bound::Included(first), Bound::Unbounded)) {
            let Location { offset, .. } = frame.location;
            let fits = offset <= flight.range.end + MAX_GAP && frame.location.end() <= limit;
            if *frame != first && !fits {
                break;
            }
            if let Some(key) = want.queued.take_if(|_| !want.strikes.is_out(origin)) {
                self.queues[want.urgency as usize].remove(&key);
                flight.range.end = flight.range.end.max(frame.location.end());
                flight.frames.push(*frame);
            }
        }
        flight
    }

    fn enqueue(&mut self, frame: Frame) {
        if let Some(want) = self.wants.get_mut(&frame) {
            self.counter += 1;
            want.queued = Some(self.counter);
            self.queues[want.urgency as usize].insert(self.counter, frame);
        }
    }
}
