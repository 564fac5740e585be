//! The one policy for the link: how much may be asked of an origin at once, and whose turn it is.
//!
//! All disks that use an origin share its [`OriginLink`]. It keeps about a second of the measured
//! rate in flight, so a slow link has a short queue and no request needs a deadline. Guests have a
//! window of their own. While they use it, healing gets a small one, but never none.

mod budget;
mod estimator;
mod wait_queue;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::{Duration, Instant};

pub use self::budget::Budget;
use self::estimator::{Estimator, Mark};
use self::wait_queue::{Room, WaitQueue};
use crate::lock;

/// Whoever waits for a turn looks again this often, in case one has been left unused.
pub(crate) const POLL: Duration = Duration::from_millis(250);

/// A smaller request would be mostly headers.
const SMALLEST_REQUEST: u64 = 8 << 10;
/// Beside guests, healing gets this part of the link.
const BACKGROUND_PART: u64 = 8;
/// Requests in flight: they double with each round that succeeds, and halve with each failure.
const FEWEST_REQUESTS: usize = 4;
const FIRST_REQUESTS: usize = 32;
const MOST_REQUESTS: usize = 512;
/// While an origin serves nobody, the disks that it has failed try again one after the other.
const RETRY_SPACING: Duration = Duration::from_millis(400);
const LONGEST_RETRY_QUEUE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Guest,
    /// A guest is expected to want it.
    Prefetch,
    Background,
}

impl Class {
    pub(crate) const ALL: [Self; 3] = [Self::Guest, Self::Prefetch, Self::Background];
}

#[derive(Clone, Default)]
pub struct OriginLink(Arc<Mutex<State>>);

struct State {
    estimator: Estimator,
    /// By their order of starting.
    transfers: BTreeMap<u64, Load>,
    counter: u64,
    newest_finished: u64,
    most_requests: usize,
    last_used: Option<Instant>,
    guest_seen: Option<Instant>,
    /// Beside guests on a saturated link, healing waits until then.
    background_at: Option<Instant>,
    wait_queues: [WaitQueue; 3],
    next_retry: Option<Instant>,
    successes: u64,
}

struct Load {
    class: Class,
    /// The bytes that are yet to come.
    bytes: u64,
    last_heard: Instant,
}

impl Default for State {
    fn default() -> Self {
        Self {
            estimator: Estimator::default(),
            transfers: BTreeMap::new(),
            counter: 0,
            newest_finished: 0,
            most_requests: FIRST_REQUESTS,
            last_used: None,
            guest_seen: None,
            background_at: None,
            wait_queues: Default::default(),
            next_retry: None,
            successes: 0,
        }
    }
}

impl State {
    fn yields_to_guests(&self, now: Instant, class: Class) -> bool {
        class == Class::Background
            && self.guest_seen.is_some_and(|at| now < at + self.estimator.horizon())
    }

    fn window(&self, now: Instant, class: Class) -> u64 {
        self.estimator.window(if self.yields_to_guests(now, class) { BACKGROUND_PART } else { 1 })
    }

    fn room(&self, now: Instant, class: Class) -> Room {
        // Connections share a full link evenly, so there a small window would still take half.
        let is_paced = self.yields_to_guests(now, class) && self.estimator.is_saturated();
        if is_paced && self.background_at.is_some_and(|at| now < at) {
            return Room::None;
        }
        let competes = |other| other == class || (class, other) == (Class::Prefetch, Class::Guest);
        let loads = self.transfers.iter();
        let loads = loads.filter(|(id, it)| competes(it.class) && !self.is_stalled(now, **id, it));
        let (requests, bytes) =
            loads.fold((0, 0), |(requests, bytes), (_, load)| (requests + 1, bytes + load.bytes));
        let most = self.most_requests / if class == Class::Background { 2 } else { 1 };
        let window = self.window(now, class);
        if requests >= most || bytes >= window {
            Room::None
        } else if is_paced || requests + 1 == most || bytes + request_size(window) >= window {
            Room::ForOne
        } else {
            Room::ForMore
        }
    }

    /// Silent, and not because it is queued behind others. It must not hold up the rest.
    fn is_stalled(&self, now: Instant, id: u64, load: &Load) -> bool {
        now > load.last_heard + self.estimator.horizon()
            && (self.newest_finished > id || self.estimator.is_silent(now))
    }
}

fn request_size(window: u64) -> u64 {
    (window / 2).max(SMALLEST_REQUEST)
}

/// A disk's place among the users of an origin.
pub(crate) struct LinkUser {
    link: OriginLink,
    id: u64,
    waker: Waker,
    /// When it may try again after a failure, unless there have been more successes than these.
    retry: Option<(Instant, u64)>,
}

impl OriginLink {
    /// `waker` is called when the disk's turn may have come.
    pub(crate) fn join(&self, waker: Waker) -> LinkUser {
        let mut state = self.state();
        state.counter += 1;
        LinkUser { link: self.clone(), id: state.counter, waker, retry: None }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }
}

impl LinkUser {
    /// Starts a transfer if it is this disk's turn, and otherwise joins the queue. `size` is given
    /// the most that a request should ask for, and returns what it does ask for.
    pub(crate) fn start(
        &self,
        now: Instant,
        class: Class,
        size: impl FnOnce(u64) -> u64,
    ) -> Option<Transfer> {
        let state = &mut *self.link.state();
        if class != Class::Background {
            state.guest_seen = Some(now);
        }
        let is_idle = state.last_used.is_none_or(|at| now > at + state.estimator.horizon());
        if is_idle && state.transfers.is_empty() {
            state.most_requests = FIRST_REQUESTS;
        }
        let room = state.room(now, class);
        if !state.wait_queues[class as usize].take_turn(now, self.id, &self.waker, room) {
            return None;
        }
        let bytes = size(request_size(state.window(now, class)));
        if state.yields_to_guests(now, class) {
            state.background_at = Some(now + state.estimator.time_for(bytes * BACKGROUND_PART));
        }
        state.counter += 1;
        state.last_used = Some(now);
        state.transfers.insert(state.counter, Load { class, bytes, last_heard: now });
        Some(Transfer {
            link: self.link.clone(),
            id: state.counter,
            mark: state.estimator.mark(now),
        })
    }

    pub(crate) fn leave_queue(&self, class: Class) {
        self.link.state().wait_queues[class as usize].leave(self.id);
    }

    /// In bytes a second: as last measured, or a guess.
    pub(crate) fn rate(&self) -> u64 {
        self.link.state().estimator.rate()
    }

    /// The bytes that the origin has sent to all disks.
    pub(crate) fn delivered(&self) -> u64 {
        self.link.state().estimator.delivered()
    }

    /// The time in which the origin should serve all that is in flight.
    pub(crate) fn horizon(&self) -> Duration {
        self.link.state().estimator.horizon()
    }

    pub(crate) fn round_trip(&self) -> Duration {
        self.link.state().estimator.round_trip()
    }

    /// The origin has failed this disk, which joins the queue of those that will try again.
    pub(crate) fn book_retry(&mut self, now: Instant) {
        let mut state = self.link.state();
        let at = state.next_retry.map_or(now, |next| next.clamp(now, now + LONGEST_RETRY_QUEUE));
        state.next_retry = Some(at + RETRY_SPACING);
        self.retry = Some((at, state.successes));
    }

    pub(crate) fn awaits_retry(&self, now: Instant) -> bool {
        self.retry.is_some_and(|(at, seen)| now < at && seen == self.link.state().successes)
    }
}

impl Drop for LinkUser {
    fn drop(&mut self) {
        self.link.state().wait_queues.iter_mut().for_each(|wait_queue| wait_queue.leave(self.id));
    }
}

/// One request's part of a window, which is free again when this is dropped.
pub(crate) struct Transfer {
    link: OriginLink,
    id: u64,
    mark: Mark,
}

impl Transfer {
    pub(crate) fn receive(&self, now: Instant, bytes: u64, was_asked_for: bool) {
        let state = &mut *self.link.state();
        state.estimator.deliver(now, bytes);
        state.last_used = Some(now);
        if let Some(load) = state.transfers.get_mut(&self.id) {
            load.bytes = load.bytes.saturating_sub(if was_asked_for { bytes } else { 0 });
            load.last_heard = now;
            if load.class != Class::Background {
                state.guest_seen = Some(now);
            }
        }
        state.estimator.learn_if_overdue(now, self.mark);
        state.wait_queues.iter().for_each(WaitQueue::wake_first);
    }

    pub(crate) fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.mark.time)
    }

    /// The origin's, to all disks, since this began.
    pub(crate) fn rate(&self, now: Instant) -> u64 {
        self.link.state().estimator.sample(now, self.mark)
    }

    pub(crate) fn succeed(self, now: Instant) {
        let mut state = self.link.state();
        state.estimator.learn(now, self.mark);
        state.successes += 1;
        state.next_retry = None;
        state.newest_finished = state.newest_finished.max(self.id);
        state.most_requests = (state.most_requests + 1).min(MOST_REQUESTS);
    }

    /// Not for a disk that keeps failing, which would otherwise slow the others down.
    pub(crate) fn fail(self) {
        let mut state = self.link.state();
        state.most_requests = (state.most_requests / 2).max(FEWEST_REQUESTS);
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let mut state = self.link.state();
        state.transfers.remove(&self.id);
        state.wait_queues.iter().for_each(WaitQueue::wake_first);
    }
}
