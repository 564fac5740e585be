//! The timing of a network link, for [`crate::Proxy`] to keep to.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

/// A sender that wakes late may make up for this much, as a socket's buffer would let it.
const SLACK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// Toward the client, for all connections together.
    pub bits_per_second: u64,
    /// Added to each request, and to each new connection.
    pub round_trip: Duration,
}

impl Link {
    pub const FAST: Self =
        Self { bits_per_second: 1_000_000_000, round_trip: Duration::from_micros(250) };
    pub const SLOW: Self =
        Self { bits_per_second: 100_000_000, round_trip: Duration::from_micros(5500) };

    pub fn time_for(self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 * 8.0 / self.bits_per_second as f64)
    }

    /// Connections take turns in pieces of a millisecond.
    pub(crate) fn piece_size(self) -> u64 {
        (self.bits_per_second / 8000).max(1500)
    }
}

/// When the link has carried all that it has been given.
#[derive(Default)]
pub(crate) struct Schedule(Mutex<Option<Instant>>);

impl Schedule {
    /// Waits until `bytes` that were ready at `ready` have crossed, and returns when that was due.
    pub(crate) fn carry(&self, link: Link, ready: Instant, bytes: u64) -> Instant {
        let mut free_at = self.0.lock().unwrap();
        let start = ready.max(Instant::now() - SLACK);
        let due = free_at.map_or(start, |free_at| free_at.max(start)) + link.time_for(bytes);
        *free_at = Some(due);
        drop(free_at);
        sleep_until(due);
        due
    }
}

pub(crate) fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn senders_share_one_rate() {
        let (schedule, began) = (Schedule::default(), Instant::now());
        let send = || (0..10).fold(began, |ready, _| schedule.carry(Link::SLOW, ready, 12_500));
        thread::scope(|scope| drop([(); 4].map(|()| scope.spawn(send))));
        assert!(began.elapsed() >= Duration::from_millis(39));
    }
}
