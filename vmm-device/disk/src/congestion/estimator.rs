//! Measures an origin's rate, as BBR does: by what it delivered to all requests during one of them.
//!
//! A low sample counts only from a request that is overdue. Any other may mean that little was asked.

use std::time::{Duration, Instant};

/// The window is what the origin delivers in this time, and in two round trips.
const QUEUE_TIME: Duration = Duration::from_secs(1);
const FIRST_RATE: u64 = 256 << 10;
const SMALLEST_WINDOW: u64 = 16 << 10;
const LARGEST_WINDOW: u64 = 256 << 20;

pub(super) struct Estimator {
    /// In bytes a second.
    rate: u64,
    /// The rate is known to be all that the link has.
    is_saturated: bool,
    quickest_request: Option<Duration>,
    delivered: u64,
    last_delivery: Option<Instant>,
}

/// The start of a request.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub(super) time: Instant,
    delivered: u64,
}

impl Default for Estimator {
    fn default() -> Self {
        Self {
            rate: FIRST_RATE,
            is_saturated: false,
            quickest_request: None,
            delivered: 0,
            last_delivery: None,
        }
    }
}

impl Estimator {
    pub(super) fn rate(&self) -> u64 {
        self.rate
    }

    pub(super) fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Capped, since on a slow link even the quickest request is mostly its bytes.
    pub(super) fn round_trip(&self) -> Duration {
        self.quickest_request.unwrap_or_default().min(QUEUE_TIME)
    }

    pub(super) fn horizon(&self) -> Duration {
        QUEUE_TIME + 2 * self.round_trip()
    }

    /// With one `part` of the queue.
    pub(super) fn window(&self, part: u64) -> u64 {
        let time = QUEUE_TIME / part as u32 + 2 * self.round_trip();
        let bytes = self.rate as f64 * time.as_secs_f64();
        (bytes as u64).clamp(SMALLEST_WINDOW / part, LARGEST_WINDOW)
    }

    /// For no more than a few seconds, since the rate may be out of date.
    pub(super) fn time_for(&self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.rate.max(1) as f64).min(4 * QUEUE_TIME)
    }

    pub(super) fn is_saturated(&self) -> bool {
        self.is_saturated
    }

    pub(super) fn is_silent(&self, now: Instant) -> bool {
        self.last_delivery.is_none_or(|at| now > at + self.horizon())
    }

    pub(super) fn mark(&self, now: Instant) -> Mark {
        Mark { time: now, delivered: self.delivered }
    }

    pub(super) fn deliver(&mut self, now: Instant, bytes: u64) {
        self.delivered += bytes;
        self.last_delivery = Some(now);
    }

    pub(super) fn sample(&self, now: Instant, since: Mark) -> u64 {
        let time = now.saturating_duration_since(since.time).max(Duration::from_micros(100));
        ((self.delivered - since.delivered) as f64 / time.as_secs_f64()) as u64
    }

    pub(super) fn learn_if_overdue(&mut self, now: Instant, since: Mark) {
        if now > since.time + self.horizon() {
            self.rate = self.sample(now, since);
            self.is_saturated = true;
        }
    }

    /// The request has ended well.
    pub(super) fn learn(&mut self, now: Instant, since: Mark) {
        let took = now.saturating_duration_since(since.time);
        self.quickest_request = Some(self.quickest_request.map_or(took, |least| least.min(took)));
        let sample = self.sample(now, since);
        self.is_saturated &= sample / 2 < self.rate;
        self.rate = self.rate.max(sample);
    }
}
