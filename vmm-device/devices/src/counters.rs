//! What a device has done, for any thread to read. The names are those of Firecracker's metrics.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use serde_json::Value;
use serde_json::json;

/// Gives what has happened since the last call.
pub trait Report: Send + Sync {
    fn report(&self) -> Value;
}

#[derive(Debug, Default)]
pub struct Counter {
    total: AtomicU64,
    reported: AtomicU64,
}

impl Counter {
    pub fn get(&self) -> u64 {
        self.total.load(Relaxed)
    }

    pub fn add(&self, amount: u64) {
        self.total.fetch_add(amount, Relaxed);
    }
}

impl Report for Counter {
    fn report(&self) -> Value {
        let total = self.get();
        total.wrapping_sub(self.reported.swap(total, Relaxed)).into()
    }
}

/// How many microseconds something took the last time.
#[derive(Debug, Default)]
pub struct LastTime(AtomicU64);

impl LastTime {
    pub fn record(&self, time: Duration) {
        self.0.store(time.as_micros() as u64, Relaxed);
    }
}

impl Report for LastTime {
    fn report(&self) -> Value {
        self.0.load(Relaxed).into()
    }
}

/// The shortest and longest time ever, and the sum since the last report.
#[derive(Debug, Default)]
pub struct Latency {
    /// Inverted, so that the default of zero means "none yet".
    not_min: AtomicU64,
    max: AtomicU64,
    sum: Counter,
}

impl Latency {
    pub fn record(&self, time: Duration) {
        let micros = time.as_micros() as u64;
        self.not_min.fetch_max(!micros, Relaxed);
        self.max.fetch_max(micros, Relaxed);
        self.sum.add(micros);
    }
}

impl Report for Latency {
    fn report(&self) -> Value {
        let max = self.max.load(Relaxed);
        let min = max.min(!self.not_min.load(Relaxed));
        json!({ "min_us": min, "max_us": max, "sum_us": self.sum.report() })
    }
}

/// Defines a struct whose report is an object. A field without a type is a [`Counter`].
#[macro_export]
macro_rules! counters {
    (@type) => { $crate::counters::Counter };
    (@type $kind:ty) => { $kind };
    ($name:ident { $($(#[$doc:meta])* $field:ident $(: $kind:ty)?),* $(,)? }) => {
        #[derive(Debug, Default)]
        pub struct $name {
            $($(#[$doc])* pub $field: $crate::counters!(@type $($kind)?),)*
        }

        impl $crate::counters::Report for $name {
            fn report(&self) -> $crate::counters::Value {
                [$((stringify!($field), $crate::counters::Report::report(&self.$field))),*]
                    .into_iter()
                    .collect()
            }
        }
    };
}
