//! Rate limiters: token buckets for bytes and for operations.
//!
//! A request goes ahead while a bucket holds any token, and may leave it in debt. So one that is
//! larger than the bucket still passes, and no device has to put a request back.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const NANOS_PER_MILLI: i128 = 1_000_000;
/// Keeps the arithmetic far from overflow. Both are beyond any use.
const MAX_TOKENS: u64 = 1 << 60;
const MAX_REFILL_MS: u64 = 1 << 40;
/// A longer wait is taken in parts.
const MAX_WAIT_NANOS: i128 = 3_600_000 * NANOS_PER_MILLI;

/// `size` tokens for each `refill_time`, in milliseconds. If either is zero, there is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Rate {
    pub size: u64,
    pub one_time_burst: Option<u64>,
    pub refill_time: u64,
}

impl Rate {
    fn in_effect(self) -> Option<Self> {
        let one_time_burst = self.one_time_burst.filter(|&burst| burst > 0);
        (self.size > 0 && self.refill_time > 0).then_some(Self { one_time_burst, ..self })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub bandwidth: Option<Rate>,
    pub ops: Option<Rate>,
}

impl Limits {
    /// `old`, with the rates that `change` names. `None` if nothing is limited then.
    pub fn merge(old: Option<Self>, change: Option<Self>) -> Option<Self> {
        let old = old.unwrap_or_default();
        let change = change.unwrap_or_default();
        let bandwidth = change.bandwidth.or(old.bandwidth).and_then(Rate::in_effect);
        let ops = change.ops.or(old.ops).and_then(Rate::in_effect);
        Some(Self { bandwidth, ops }).filter(|limits| *limits != Self::default())
    }
}

#[derive(Debug)]
struct TokenBucket {
    /// One token is `period` units, and each nanosecond adds `size` units, so nothing is rounded.
    level: i128,
    size: i128,
    period: i128,
    burst: u64,
    filled_at: Option<Instant>,
}

impl TokenBucket {
    fn new(rate: Rate) -> Option<Self> {
        let rate = rate.in_effect()?;
        let size = i128::from(rate.size.min(MAX_TOKENS));
        let period = i128::from(rate.refill_time.min(MAX_REFILL_MS)) * NANOS_PER_MILLI;
        let burst = rate.one_time_burst.unwrap_or(0);
        Some(Self { level: size * period, size, period, burst, filled_at: None })
    }

    fn blocked_until(&mut self, now: Instant) -> Option<Instant> {
        let elapsed = now.saturating_duration_since(self.filled_at.replace(now).unwrap_or(now));
        let added = (elapsed.as_nanos() as i128).saturating_mul(self.size);
        self.level = self.level.saturating_add(added).min(self.size * self.period);
        let missing = self.period - self.level;
        let wait = ((missing + self.size - 1) / self.size).min(MAX_WAIT_NANOS);
        (missing > 0).then(|| now + Duration::from_nanos(wait as u64))
    }

    fn charge(&mut self, tokens: u64) {
        let free = tokens.min(self.burst);
        self.burst -= free;
        self.level -= i128::from((tokens - free).min(MAX_TOKENS)) * self.period;
    }
}

#[derive(Debug, Default)]
pub struct Limiter {
    bytes: Option<TokenBucket>,
    ops: Option<TokenBucket>,
}

impl Limiter {
    pub fn new(limits: Option<Limits>) -> Self {
        let mut limiter = Self::default();
        limiter.update(limits.unwrap_or_default());
        limiter
    }

    /// Each rate that `change` names starts afresh, with a full bucket.
    pub fn update(&mut self, change: Limits) {
        for (bucket, rate) in [(&mut self.bytes, change.bandwidth), (&mut self.ops, change.ops)] {
            if let Some(rate) = rate {
                *bucket = TokenBucket::new(rate);
            }
        }
    }

    /// `None` if a request may go ahead, and else when to ask again.
    pub fn blocked_until(&mut self, now: Instant) -> Option<Instant> {
        let buckets = self.bytes.iter_mut().chain(&mut self.ops);
        buckets.filter_map(|bucket| bucket.blocked_until(now)).max()
    }

    /// Pays for one request that went ahead.
    pub fn charge(&mut self, bytes: u64) {
        self.bytes.iter_mut().for_each(|bucket| bucket.charge(bytes));
        self.ops.iter_mut().for_each(|bucket| bucket.charge(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate(size: u64, burst: u64, refill_time: u64) -> Option<Rate> {
        Some(Rate { size, one_time_burst: Some(burst), refill_time })
    }

    /// How many requests of `bytes` pass in ten seconds, for a device that waits as it is told.
    fn passed(limits: Limits, bytes: u64) -> u64 {
        let mut limiter = Limiter::new(Some(limits));
        let start = Instant::now();
        let mut now = start;
        let mut count = 0;
        while now <= start + Duration::from_secs(10) && count < 100_000 {
            match limiter.blocked_until(now) {
                Some(later) => now = later,
                None => {
                    limiter.charge(bytes);
                    count += 1;
                }
            }
        }
        count
    }

    #[test]
    fn the_bucket_the_burst_and_the_rate_add_up() {
        assert_eq!(passed(Limits { bandwidth: None, ops: rate(10, 0, 1000) }, 9), 110);
        assert_eq!(passed(Limits { bandwidth: None, ops: rate(10, 50, 1000) }, 9), 160);
        assert_eq!(passed(Limits { bandwidth: rate(1000, 0, 100), ops: None }, 100), 1010);
        assert_eq!(passed(Limits { bandwidth: rate(1000, 0, 100), ops: rate(1, 0, 1000) }, 1), 11);
    }

    #[test]
    fn a_request_larger_than_the_bucket_passes_and_is_paid_for() {
        assert_eq!(passed(Limits { bandwidth: rate(1000, 0, 1000), ops: None }, 5000), 3);
    }

    #[test]
    fn zero_means_no_limit_and_no_value_overflows() {
        let max = u64::MAX;
        for (bandwidth, count) in
            [(rate(0, 0, 1), 100_000), (rate(1, 0, 0), 100_000), (rate(1, 0, max), 1)]
        {
            assert_eq!(passed(Limits { bandwidth, ops: rate(max, max, max) }, max), count);
        }
    }
}
