//! The bandwidth that all of a host's healers share.

use std::time::{Duration, Instant};

pub(crate) struct Budget {
    bytes_per_second: Option<u64>,
    paid_until: Instant,
}

impl Budget {
    pub(crate) fn new(now: Instant, bytes_per_second: Option<u64>) -> Self {
        Self { bytes_per_second, paid_until: now }
    }

    /// Books a fetch, and says when the same disk may start its next. Each booking joins the end
    /// of one line, so disks take turns.
    pub(crate) fn spend(&mut self, now: Instant, bytes: u64) -> Instant {
        let Some(rate) = self.bytes_per_second else { return now };
        self.paid_until =
            self.paid_until.max(now) + Duration::from_secs_f64(bytes as f64 / rate as f64);
        self.paid_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_share_the_rate_evenly_and_idle_time_is_not_saved_up() {
        let created = Instant::now();
        let start = created + Duration::from_secs(1000);
        let mut budget = Budget::new(created, Some(1000));
        let mut disks = [(start, 0); 3];
        while let Some((next, fetched)) =
            disks.iter_mut().min().filter(|(next, _)| *next < start + Duration::from_secs(30))
        {
            (*next, *fetched) = (budget.spend(*next, 500), *fetched + 500);
        }
        for (_, fetched) in disks {
            assert!((10_000..=10_500).contains(&fetched), "{fetched}");
        }
    }
}
