//! The bandwidth that all of a host's healers share.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::lock;

/// A request takes no more of the budget than this part of a second, so that turns are short.
const REQUESTS_PER_SECOND: u64 = 4;

/// Clones share it.
#[derive(Clone, Default)]
pub struct Budget {
    bytes_per_second: Option<u64>,
    paid_until: Arc<Mutex<Option<Instant>>>,
}

impl Budget {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self { bytes_per_second, ..Self::default() }
    }

    pub(crate) fn request_size(&self) -> u64 {
        let size = |rate: u64| (rate / REQUESTS_PER_SECOND).max(super::SMALLEST_REQUEST);
        self.bytes_per_second.map_or(u64::MAX, size)
    }

    /// Books a fetch, and says when the same disk may start its next. Each booking joins the end
    /// of one queue, so disks take turns.
    pub(crate) fn spend(&self, now: Instant, bytes: u64) -> Instant {
        let Some(rate) = self.bytes_per_second else { return now };
        let mut paid_until = lock(&self.paid_until);
        let start = paid_until.map_or(now, |until| until.max(now));
        *paid_until.insert(start + Duration::from_secs_f64(bytes as f64 / rate as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_share_the_rate_evenly_and_idle_time_is_not_saved_up() {
        let budget = Budget::new(Some(1000));
        let start = budget.spend(Instant::now(), 0) + Duration::from_secs(1000);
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
