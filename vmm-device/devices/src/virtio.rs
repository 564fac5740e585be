//! What a virtio device offers a transport.
//!
//! The transport owns the registers: status, feature negotiation and the queues' addresses. The
//! device owns the queues from [`VirtioDevice::activate`] until [`VirtioDevice::reset`], and
//! touches guest memory at no other time.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use virtio_queue::Queue;
use vmm_sys_util::eventfd::EventFd;

use crate::written::DirtyBitmap;

/// The guest's RAM.
pub type GuestRam = vm_memory::GuestMemoryMmap<DirtyBitmap>;

/// How a device gets the driver's attention. Called from the device's own threads, so it must not
/// wait for a lock that the transport holds while it calls the device.
pub trait Interrupt: Send + Sync {
    /// The device has added to the used ring of the queue with this index.
    fn queue_used(&self, queue: usize);

    /// The configuration space has changed.
    fn config_changed(&self);

    /// The driver has broken a ring, and the device does nothing more until it is reset.
    fn needs_reset(&self);

    /// An eventfd by which another process can do [`Interrupt::queue_used`].
    fn bypass(&self) -> io::Result<EventFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A queue as the driver has set it up. The device checks it, and applies `EVENT_IDX` to it.
pub struct ActiveQueue {
    pub queue: Queue,
    /// Signalled when the driver notifies this queue. Must be non-blocking.
    pub kick: EventFd,
}

/// All that a device needs once the driver has set `DRIVER_OK`.
pub struct Activation {
    pub memory: Arc<GuestRam>,
    /// The features that the driver accepted: a subset of [`VirtioDevice::features`].
    pub features: u64,
    /// One for each entry of [`VirtioDevice::queue_sizes`], ready or not.
    pub queues: Vec<ActiveQueue>,
    pub interrupt: Arc<dyn Interrupt>,
}

#[derive(Debug, thiserror::Error)]
pub enum ActivateError {
    #[error("queue {0} is not ready, or lies outside the guest's memory")]
    BadQueue(usize),
    #[error("what serves the device cannot be reached: {0}")]
    Worker(#[source] io::Error),
}

/// How far an active device has come with a queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuePosition {
    pub used: u16,
    /// Heads that were taken, and are to be started again.
    pub unfinished: Vec<u16>,
}

/// What a snapshot keeps of a device, beside its transport's registers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceState {
    /// By queue; none unless the device is active.
    pub positions: Vec<QueuePosition>,
    pub own: Value,
}

pub trait VirtioDevice: Send {
    /// The device ID of the virtio specification.
    fn device_type(&self) -> u32;

    /// Every feature on offer, `VERSION_1` and the ring features included.
    fn features(&self) -> u64;

    /// The largest size of each queue.
    fn queue_sizes(&self) -> &[u16];

    /// Fills `data` from the configuration space. Bytes past its end read as zeros.
    fn read_config(&self, offset: u64, data: &mut [u8]);

    /// Writes to the configuration space, which is read-only unless a device says otherwise.
    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}

    /// Starts serving the queues. After an error the transport sets `DEVICE_NEEDS_RESET`.
    fn activate(&mut self, activation: Activation) -> Result<(), ActivateError>;

    /// Abandons the requests in flight. Once it returns, the device touches no guest memory and
    /// raises no interrupt until it is activated again. Does nothing to an inactive device.
    fn reset(&mut self);

    /// For a paused device.
    fn save(&self) -> io::Result<DeviceState> {
        Err(io::Error::other("another process holds its state"))
    }

    /// For a paused device, which has just been activated if the saved one was active.
    fn restore(&mut self, _state: DeviceState) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Fills `data` from byte `offset` of `space`, and with zeros past its end.
pub fn read_space(space: &[u8], offset: u64, data: &mut [u8]) {
    let rest = usize::try_from(offset).ok().and_then(|at| space.get(at..)).unwrap_or_default();
    let (known, beyond) = data.split_at_mut(rest.len().min(data.len()));
    known.copy_from_slice(&rest[..known.len()]);
    beyond.fill(0);
}

pub(crate) fn has_feature(features: u64, bit: u32) -> bool {
    features & 1 << bit != 0
}

/// A timeout for `epoll` that does not end before `time`.
pub(crate) fn millis_until(time: Instant) -> i32 {
    let left = time.saturating_duration_since(Instant::now());
    left.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX)
}
