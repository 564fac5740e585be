//! The virtio-mmio transport, version 2.

#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use virtio_bindings::virtio_mmio::*;
use vmm_sys_util::eventfd::EventFd;

use super::TransportState;
use super::common::{Common, Register};
use super::interrupt::{Delivery, Source};
use crate::virtio::{GuestRam, VirtioDevice};

/// The bytes of address space that one device takes.
pub const SIZE: u64 = 0x1000;
/// Where the driver writes a queue's index, as 32 bits, to notify it.
pub const NOTIFY_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

const CONFIG_OFFSET: u64 = VIRTIO_MMIO_CONFIG as u64;
const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;

/// One line serves every source.
impl Delivery for EventFd {
    fn line(&self, _: Source) -> Option<&EventFd> {
        Some(self)
    }
}

pub struct MmioTransport(Common);

impl MmioTransport {
    /// `irq` is signalled once for each interrupt, so it suits an edge-triggered line.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        memory: Arc<GuestRam>,
        irq: EventFd,
    ) -> io::Result<Self> {
        Common::new(device, memory, Arc::new(irq)).map(Self)
    }

    /// One for each queue, and the same across resets. A hypervisor may signal them itself for
    /// writes to [`NOTIFY_OFFSET`], in place of calling [`MmioTransport::write`].
    pub fn kicks(&self) -> &[EventFd] {
        &self.0.kicks
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG_OFFSET) {
            self.0.device.read_config(offset, data);
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(&mut *data) {
            *word = self.read_register(offset as u32).to_le_bytes();
        } else {
            data.fill(0);
        }
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG_OFFSET) {
            self.0.device.write_config(offset, data);
        } else if let Ok(word) = data.try_into() {
            self.write_register(offset as u32, u32::from_le_bytes(word));
        }
    }

    /// For a paused device.
    pub fn save(&self) -> io::Result<TransportState> {
        self.0.save()
    }

    /// For a new transport, whose device is paused. It touches no guest memory.
    pub fn restore(&mut self, saved: TransportState) -> io::Result<()> {
        self.0.restore(saved)
    }

    fn read_register(&self, register: u32) -> u32 {
        let common = &self.0;
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => common.device.device_type(),
            VIRTIO_MMIO_DEVICE_FEATURES => common.read(Register::DeviceFeatures),
            VIRTIO_MMIO_QUEUE_NUM_MAX => common.read(Register::QueueMaxSize),
            VIRTIO_MMIO_QUEUE_READY => common.read(Register::QueueReady),
            VIRTIO_MMIO_INTERRUPT_STATUS => common.line.causes(),
            VIRTIO_MMIO_STATUS => common.read(Register::Status),
            // A length of all ones says that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            VIRTIO_MMIO_CONFIG_GENERATION => common.read(Register::ConfigGeneration),
            _ => 0,
        }
    }

    fn write_register(&mut self, register: u32, value: u32) {
        let register = match register {
            VIRTIO_MMIO_QUEUE_NOTIFY => return self.0.kick(value as usize),
            VIRTIO_MMIO_INTERRUPT_ACK => return self.0.line.acknowledge(value),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => Register::DeviceFeaturesSelect,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => Register::DriverFeaturesSelect,
            VIRTIO_MMIO_DRIVER_FEATURES => Register::DriverFeatures,
            VIRTIO_MMIO_STATUS => Register::Status,
            VIRTIO_MMIO_QUEUE_SEL => Register::QueueSelect,
            VIRTIO_MMIO_QUEUE_NUM => Register::QueueSize,
            VIRTIO_MMIO_QUEUE_READY => Register::QueueReady,
            VIRTIO_MMIO_QUEUE_DESC_LOW => Register::QueueDescriptors(0),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => Register::QueueDescriptors(1),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => Register::QueueAvailable(0),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => Register::QueueAvailable(1),
            VIRTIO_MMIO_QUEUE_USED_LOW => Register::QueueUsed(0),
            VIRTIO_MMIO_QUEUE_USED_HIGH => Register::QueueUsed(1),
            _ => return,
        };
        self.0.write(register, value);
    }
}
