//! The frames that somebody waits for, in the order in which they should be asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::frame::{Frame, Urgency};
use super::origins::FailureCounts;

pub(super) struct Want<W> {
    pub(super) waiters: Vec<W>,
    /// The last waiter to leave while it was in flight.
    pub(super) departed: Option<W>,
    pub(super) urgency: Urgency,
    pub(super) stage: Stage,
    pub(super) failures: FailureCounts,
    pub(super) refusals: Option<RefusalPeriod>,
    /// An origin, and the start of the frame that it sent before a transfer broke off.
    pub(super) prefix: Option<(usize, Vec<u8>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// With its key in the queue.
    Queued(u64),
    /// It is queued again at this time.
    Resting(Instant),
    InFlight,
}

/// Why a frame was given up, so that it fails at once for a while.
pub(super) struct NegativeEntry {
    pub(super) until: Instant,
    /// Of those who gave up. A guest waits longer than the healer.
    pub(super) urgency: Urgency,
    pub(super) reason: String,
}

/// A period in which every origin has refused one frame.
#[derive(Clone, Copy)]
pub(super) struct RefusalPeriod {
    pub(super) first: Instant,
    pub(super) last: Instant,
    /// What the disk had fetched by the last.
    pub(super) fetched_bytes: u64,
}

impl NegativeEntry {
    pub(super) fn reason(&self, now: Instant, urgency: Urgency) -> Option<&str> {
        let applies = self.urgency == Urgency::Guest || urgency != Urgency::Guest;
        (now < self.until && applies).then_some(&self.reason)
    }
}

pub(super) struct WantList<W> {
    pub(super) all: BTreeMap<Frame, Want<W>>,
    /// By urgency, oldest first.
    queues: [BTreeMap<u64, Frame>; 4],
    resting: BTreeSet<(Instant, Frame)>,
    counter: u64,
}

impl<W> WantList<W> {
    pub(super) fn new() -> Self {
        Self {
            all: BTreeMap::new(),
            queues: Default::default(),
            resting: BTreeSet::new(),
            counter: 0,
        }
    }

    pub(super) fn add(&mut self, frame: Frame, urgency: Urgency, waiter: W) {
        let Some(want) = self.all.get_mut(&frame) else {
            let want = Want {
                waiters: vec![waiter],
                departed: None,
                urgency,
                stage: Stage::InFlight,
                failures: FailureCounts::NONE,
                refusals: None,
                prefix: None,
            };
            self.all.insert(frame, want);
            return self.enqueue(frame);
        };
        want.waiters.push(waiter);
        if urgency < want.urgency {
            let before = std::mem::replace(&mut want.urgency, urgency);
            if let Stage::Queued(key) = want.stage {
                self.queues[before as usize].remove(&key);
                self.enqueue(frame);
            }
        }
    }

    pub(super) fn remove(&mut self, frame: &Frame) -> Vec<W> {
        self.move_to(*frame, Stage::InFlight);
        self.all.remove(frame).map_or(Vec::new(), |want| want.waiters)
    }

    pub(super) fn enqueue(&mut self, frame: Frame) {
        self.counter += 1;
        self.move_to(frame, Stage::Queued(self.counter));
    }

    pub(super) fn move_to(&mut self, frame: Frame, stage: Stage) {
        let Some(want) = self.all.get_mut(&frame) else { return };
        let queue = &mut self.queues[want.urgency as usize];
        match std::mem::replace(&mut want.stage, stage) {
            Stage::Queued(key) => drop(queue.remove(&key)),
            Stage::Resting(until) => drop(self.resting.remove(&(until, frame))),
            Stage::InFlight => {}
        }
        match stage {
            Stage::Queued(key) => drop(queue.insert(key, frame)),
            Stage::Resting(until) => drop(self.resting.insert((until, frame))),
            Stage::InFlight => {}
        }
    }

    pub(super) fn queued(&self, urgency: Urgency) -> impl Iterator<Item = (&Frame, &Want<W>)> {
        self.queues[urgency as usize].values().filter_map(|frame| self.all.get_key_value(frame))
    }

    pub(super) fn end_rests(&mut self, now: Instant) {
        while let Some(&(_, frame)) = self.resting.first().filter(|(until, _)| *until <= now) {
            self.enqueue(frame);
        }
    }

    pub(super) fn first_rest_ends(&self) -> Option<Instant> {
        self.resting.first().map(|(until, _)| *until)
    }
}
