//! The virtio block device, over any [`Disk`].
//!
//! [`Engine`] is the whole device, and has no thread and no transport. [`Block`] runs it on a
//! thread for a transport, and the vhost-user server runs it in its own loop.

mod device;
mod engine;
pub(crate) mod events;
mod properties;
mod request;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use rekindle_disk::Disk;

pub use crate::queue::{Journal, Ring};
pub use device::Block;
pub use engine::Engine;
pub use properties::{Cache, DiskProperties, Settings};
pub use request::BlockRequest;

use crate::counters::Latency;

crate::counters!(Counters {
    read_count,
    read_bytes,
    read_agg: Latency,
    /// With discard and write-zeroes requests.
    write_count,
    write_bytes,
    write_agg: Latency,
    flush_count,
    /// Sound requests that the disk could not carry out.
    execute_fails,
    /// Requests that never reached the disk, and broken rings.
    invalid_reqs_count,
    queue_event_count,
    rate_limiter_throttled_events,
    /// Changes of the disk.
    update_count,
});

/// The storage behind a block device.
pub type BlockDisk = Box<dyn Disk<BlockRequest>>;
