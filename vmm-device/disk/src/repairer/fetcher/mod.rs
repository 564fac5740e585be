//! Decides which ranges to fetch, when, and from which origin.
//!
//! A frame is fetched once for all who wait for it, neighbours share a request, and what a guest
//! waits for has requests of its own. [`crate::congestion`] says when there is room for one.

mod frame;
mod origins;
mod outcome;
mod pending;
mod wants;

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::time::{Duration, Instant};

use rekindle_format::{BLOCK_BYTES, Packs};

pub(crate) use self::frame::{Content, Frame, Urgency};
pub use self::frame::{Fetch, FetchFailure, FetchId};
use self::origins::FailureCounts;
pub use self::origins::MAX_ORIGINS;
pub(crate) use self::origins::Origins;
pub(crate) use self::pending::PendingFetch;
use self::wants::{NegativeEntry, Stage, WantList};
use crate::congestion::{Budget, Class, POLL};

/// Bytes between two frames that cost less than the headers of another request.
const MAX_GAP: u64 = 256;
/// Where damage is scattered, a request to an origin this far away takes in the sound blocks between:
/// as many as the link carries in a part of a round trip, up to a limit.
const FAR: Duration = Duration::from_millis(10);
const GAPS_PER_ROUND_TRIP: f64 = 4.0;
const MAX_FAR_GAP: u64 = 128 << 10;
const SCATTERED_FOR: Duration = Duration::from_secs(2);

/// What one disk may have in flight, however fast the link is.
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

pub(crate) struct Fetcher<W> {
    packs: Packs,
    pub(crate) origins: Origins,
    budget: Budget,
    /// The budget allows the healer no fetch before this.
    background_at: Option<Instant>,
    wants: WantList<W>,
    pub(crate) pending: BTreeMap<FetchId, PendingFetch>,
    refused: HashMap<Frame, NegativeEntry>,
    last_id: FetchId,
    fetched_bytes: u64,
    scattered_until: Option<Instant>,
    /// The queues that it waits in, by origin.
    wait_queues: Vec<(usize, Class)>,
    /// What the origins that it waits for had sent when it last said that they advance.
    delivered: [u64; MAX_ORIGINS],
}

impl<W: PartialEq> Fetcher<W> {
    pub(crate) fn new(packs: Packs, origins: Origins, budget: Budget) -> Self {
        Self {
            packs,
            origins,
            budget,
            background_at: None,
            wants: WantList::new(),
            pending: BTreeMap::new(),
            refused: HashMap::new(),
            last_id: 0,
            fetched_bytes: 0,
            scattered_until: None,
            wait_queues: Vec::new(),
            delivered: [0; _],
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
        if self.origins.len() == 0 {
            return Err("the host does not have it, and no origin is configured".to_owned());
        }
        if self.packs.find(frame.location).is_none() {
            return Err("the release's index points outside its packs".to_owned());
        }
        if let Some(reason) = self.refused.get(&frame).and_then(|it| it.reason(now, urgency)) {
            return Err(reason.to_owned());
        }
        self.wants.add(frame, urgency, waiter);
        Ok(())
    }

    pub(crate) fn forget(&mut self, frame: &Frame, is_leaving: impl Fn(&W) -> bool) {
        let Some(want) = self.wants.all.get_mut(frame) else { return };
        let leaving = want.waiters.extract_if(.., |waiter| is_leaving(waiter)).last();
        want.departed = leaving.or(want.departed.take());
        if want.waiters.is_empty() && want.stage != Stage::InFlight {
            self.wants.remove(frame);
        }
    }

    pub(crate) fn note_scattered_damage(&mut self, now: Instant) {
        self.scattered_until = Some(now + SCATTERED_FOR);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.wants.all.is_empty() && self.pending.is_empty()
    }

    pub(crate) fn waiters(&self, frame: &Frame) -> &[W] {
        self.wants.all.get(frame).map_or(&[], |want| &want.waiters)
    }

    pub(crate) fn urgency(&self, frame: &Frame) -> Option<Urgency> {
        self.wants.all.get(frame).map(|want| want.urgency)
    }

    /// Who wanted `frame` last, if nobody waits for it any more.
    pub(crate) fn departed(&self, frame: &Frame) -> Option<&W> {
        self.wants.all.get(frame).filter(|want| want.waiters.is_empty())?.departed.as_ref()
    }

    /// Ends the want for `frame`, and returns its waiters.
    pub(crate) fn remove(&mut self, frame: &Frame) -> Vec<W> {
        self.wants.remove(frame)
    }

    pub(crate) fn wake_at(&self, now: Instant) -> Option<Instant> {
        if self.is_idle() {
            return None;
        }
        let budget_at = self.background_at.filter(|at| *at > now);
        let timers = [self.origins.next_ready(now), self.wants.first_rest_ends(), budget_at];
        timers.into_iter().flatten().chain([now + POLL]).min()
    }

    /// Whether what is wanted has come nearer since the last call: the budget is being paid off, or
    /// an origin that it waits for has sent a block's worth, to any disk.
    pub(crate) fn has_advanced(&mut self, now: Instant) -> bool {
        let mut has_advanced = self.background_at.is_some_and(|at| at > now)
            && (0..self.origins.len()).any(|origin| !self.origins.is_failing(origin));
        let asked = self.pending.values().map(|fetch| fetch.origin);
        for origin in asked.chain(self.wait_queues.iter().map(|(origin, _)| *origin)) {
            let delivered = self.origins.link(origin).delivered();
            if !self.origins.is_away(origin) && delivered >= self.delivered[origin] + BLOCK_BYTES {
                self.delivered[origin] = delivered;
                has_advanced = true;
            }
        }
        has_advanced
    }

    /// The next fetch to start, if the limits and the origins allow one.
    pub(crate) fn next_fetch(&mut self, now: Instant) -> Option<Fetch> {
        self.wants.end_rests(now);
        let mut wait_queues = Vec::new();
        for urgency in [Urgency::Guest, Urgency::Ahead, Urgency::Profile, Urgency::Background] {
            let Some((first, origin)) = self.first_in_queue(now, urgency) else { continue };
            match self.start(now, first, origin, urgency) {
                None => wait_queues.push((origin, urgency.class())),
                fetch => return fetch,
            }
        }
        for origin in 0..self.origins.len() {
            for class in
                Class::ALL.into_iter().filter(|class| !wait_queues.contains(&(origin, *class)))
            {
                self.origins.link(origin).leave_queue(class);
            }
        }
        self.wait_queues = wait_queues;
        None
    }

    fn first_in_queue(&self, now: Instant, urgency: Urgency) -> Option<(Frame, usize)> {
        let mut queued = self.wants.queued(urgency).peekable();
        let is_unpaid =
            urgency == Urgency::Background && self.background_at.is_some_and(|at| now < at);
        if queued.peek().is_none() || is_unpaid || !self.has_room(urgency) {
            return None;
        }
        let mut load = [0; MAX_ORIGINS];
        self.pending.values().for_each(|fetch| load[fetch.origin] += 1);
        let choose = |failures| self.origins.choose(now, urgency, failures, &load);
        choose(&const { FailureCounts::NONE })?;
        queued.find_map(|(frame, want)| Some((*frame, choose(&want.failures)?)))
    }

    fn start(
        &mut self,
        now: Instant,
        first: Frame,
        origin: usize,
        urgency: Urgency,
    ) -> Option<Fetch> {
        let (pack, pack_range) = self.packs.find(first.location)?;
        let mut most = self.limits(urgency).request_bytes;
        if self.origins.is_away(origin) {
            most = most.min(PROBE_SIZE);
        }
        if urgency == Urgency::Background {
            most = most.min(self.budget.request_size());
        }
        let gap = self.largest_gap(now, origin);
        let mut frames = Vec::new();
        let mut buffer = Vec::new();
        let mut range = 0..0;
        let wants = &mut self.wants;
        let transfer = self.origins.link(origin).start(now, urgency.class(), |allowed| {
            let prefix = wants.all.get_mut(&first).and_then(|want| want.prefix.take());
            buffer = prefix.filter(|(from, _)| *from == origin).unwrap_or_default().1;
            let start = first.location.offset + buffer.len() as u64;
            frames = neighbours(
                wants,
                first,
                origin,
                gap,
                pack_range.end.min(start + most.min(allowed)),
            );
            range = start..frames.iter().map(|frame| frame.location.end()).fold(start, u64::max);
            range.end - range.start
        })?;
        frames.iter().for_each(|frame| self.wants.move_to(*frame, Stage::InFlight));
        let size = range.end - range.start;
        if urgency == Urgency::Background {
            self.background_at = Some(self.budget.spend(now, size));
        }
        self.origins.asked(origin);
        let fetch = PendingFetch {
            origin,
            urgency,
            is_of_use: false,
            transfer,
            is_probe: self.origins.is_failing(origin),
            frames: frames.into(),
            buffer,
            position: first.location.offset,
            size,
            received: 0,
            advanced_at: now,
            skipped: 0,
            neared_at: now,
        };
        self.last_id += 1;
        self.pending.insert(self.last_id, fetch);
        let range = range.start - pack_range.start..range.end - pack_range.start;
        Some(Fetch { id: self.last_id, origin, pack, range })
    }

    fn largest_gap(&self, now: Instant, origin: usize) -> u64 {
        let link = self.origins.link(origin);
        if self.scattered_until.is_none_or(|until| now >= until) || link.round_trip() < FAR {
            return MAX_GAP;
        }
        let bytes = link.rate() as f64 * link.round_trip().as_secs_f64() / GAPS_PER_ROUND_TRIP;
        (bytes as u64).clamp(MAX_GAP, MAX_FAR_GAP)
    }

    fn limits(&self, urgency: Urgency) -> Limits {
        match urgency {
            Urgency::Guest => return GUEST_LIMITS,
            Urgency::Profile => return PROFILE_LIMITS,
            Urgency::Ahead | Urgency::Background => {}
        }
        let round_trips =
            (0..self.origins.len()).map(|origin| self.origins.link(origin).round_trip());
        let for_link = (round_trips.max().unwrap_or_default().as_secs_f64() * LINK_RATE) as u64;
        let bytes = for_link
            .max(self.fetched_bytes / PART_OF_FETCHED)
            .clamp(SMALLEST_WINDOW, LARGEST_WINDOW);
        Limits { requests: 16, bytes, request_bytes: bytes / 3 }
    }

    fn has_room(&self, urgency: Urgency) -> bool {
        let share = |urgency| if urgency == Urgency::Ahead { Urgency::Background } else { urgency };
        let own = self.pending.values().filter(|fetch| share(fetch.urgency) == share(urgency));
        let (requests, bytes) =
            own.fold((0, 0), |(requests, bytes), fetch| (requests + 1, bytes + fetch.size));
        let limits = self.limits(urgency);
        requests < limits.requests && bytes < limits.bytes
    }
}

/// `first`, and the queued frames that follow it closely and end by `limit`.
fn neighbours<W>(
    wants: &WantList<W>,
    first: Frame,
    origin: usize,
    mut gap: u64,
    limit: u64,
) -> Vec<Frame> {
    let mut frames = vec![first];
    let mut end = first.location.end();
    for (frame, want) in wants.all.range((Bound::Excluded(first), Bound::Unbounded)) {
        if frame.location.offset > end + gap || frame.location.end() > limit {
            break;
        }
        if matches!(want.stage, Stage::Queued(_)) && !want.failures.is_exhausted(origin) {
            end = end.max(frame.location.end());
            frames.push(*frame);
        } else {
            // Another request brings it.
            gap = MAX_GAP;
        }
    }
    frames
}
