//! A limit on log lines that a guest or an origin can trigger.

use std::time::{Duration, Instant};

const BURST: u32 = 5;
const PERIOD: Duration = Duration::from_secs(10);

/// Lets a short burst through in each period.
#[derive(Debug, Default)]
pub struct Throttle {
    period_start: Option<Instant>,
    admitted: u32,
}

impl Throttle {
    pub fn admit(&mut self, now: Instant) -> bool {
        if self.period_start.is_none_or(|start| now.duration_since(start) >= PERIOD) {
            *self = Self { period_start: Some(now), admitted: 0 };
        }
        self.admitted = self.admitted.saturating_add(1);
        self.admitted <= BURST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_one_burst_per_period() {
        let mut throttle = Throttle::default();
        let start = Instant::now();
        for now in [start, start + PERIOD] {
            assert_eq!((0..1000).filter(|_| throttle.admit(now)).count(), BURST as usize);
        }
    }
}
