//! The devices other than drives, and the one thread that they share.
//!
//! Each is a [`Service`]: a state machine that never waits. So one thread can run them all, and
//! any other thread can take a device's lock between two of its turns. One whose turns are slow gets a
//! pool to itself.

mod pool;
#[cfg(test)]
pub(crate) mod testing;

use std::os::fd::BorrowedFd;
use std::time::Instant;

pub use pool::{Handle, Pool};
use serde_json::Value;

use crate::queue::{Broken, Queues};

/// A turn handles about this many buffers of each queue.
pub(crate) const TURN: usize = 64;

/// When a device wants its next turn, if no event brings one sooner.
pub type NextTurn = Option<Instant>;

pub(crate) fn sooner(one: NextTurn, other: NextTurn) -> NextTurn {
    one.into_iter().chain(other).min()
}

pub trait Service: Send + 'static {
    /// The device ID of the virtio specification.
    fn device_type(&self) -> u32;

    /// Those beyond [`crate::queue::FEATURES`].
    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> Vec<u16>;

    fn config_space(&self) -> Vec<u8> {
        Vec::new()
    }

    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}

    /// Brings a turn each time that it becomes readable or writable. It never changes.
    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// A driver has accepted these features.
    fn start(&mut self, _features: u64) {}

    /// Forgets the driver, and the buffers that it gave.
    fn reset(&mut self) {}

    /// What a snapshot keeps, beside the settings and the queues.
    fn save(&self) -> Value {
        Value::Null
    }

    /// After [`Service::start`], if the saved device had a driver.
    fn restore(&mut self, _saved: Value) -> serde_json::Result<()> {
        Ok(())
    }

    /// One turn: a bounded amount of whatever can be done now.
    fn serve(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken>;
}
