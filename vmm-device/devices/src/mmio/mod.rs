//! The virtio-mmio transport, version 2: the registers through which a driver sets a device up.
//!
//! Any access, of any size and in any order, is safe. One that the specification does not allow is
//! ignored, and reads as zero. What the driver has negotiated cannot change under an active device.

mod interrupt;
mod saved;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use rekindle_disk::Throttle;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_ACKNOWLEDGE as ACKNOWLEDGE, VIRTIO_CONFIG_S_DRIVER as DRIVER,
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FAILED as FAILED,
    VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueState};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::virtio::{ActivateError, Activation, ActiveQueue, GuestRam, Interrupt, VirtioDevice};
use interrupt::InterruptLine;
pub use saved::TransportState;

/// The bytes of address space that one device takes.
pub const SIZE: u64 = 0x1000;
/// Where the driver writes a queue's index, as 32 bits, to notify it.
pub const NOTIFY_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

const CONFIG_OFFSET: u64 = VIRTIO_MMIO_CONFIG as u64;
const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;

/// All that the driver has written since the last reset.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: u32,
    queues: Vec<QueueRegisters>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct QueueRegisters {
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Registers {
    fn new(device: &dyn VirtioDevice) -> Self {
        let queue = |&size| QueueRegisters { size, ..QueueRegisters::default() };
        Self { queues: device.queue_sizes().iter().map(queue).collect(), ..Self::default() }
    }
}

pub struct Transport {
    device: Box<dyn VirtioDevice>,
    memory: Arc<GuestRam>,
    registers: Registers,
    kicks: Vec<EventFd>,
    line: Arc<InterruptLine>,
    complaints: Throttle,
}

impl Transport {
    /// `irq` is signalled once for each interrupt, so it suits an edge-triggered line.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        memory: Arc<GuestRam>,
        irq: EventFd,
    ) -> io::Result<Self> {
        let kicks = device.queue_sizes().iter().map(|_| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC));
        Ok(Self {
            kicks: kicks.collect::<io::Result<_>>()?,
            registers: Registers::new(&*device),
            line: Arc::new(InterruptLine::new(irq)),
            complaints: Throttle::default(),
            device,
            memory,
        })
    }

    /// One for each queue, and the same across resets. A hypervisor may signal them itself for
    /// writes to [`NOTIFY_OFFSET`], in place of calling [`Transport::write`].
    pub fn kicks(&self) -> &[EventFd] {
        &self.kicks
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG_OFFSET) {
            self.device.read_config(offset, data);
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(&mut *data) {
            *word = self.read_register(offset as u32).to_le_bytes();
        } else {
            data.fill(0);
        }
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG_OFFSET) {
            self.device.write_config(offset, data);
        } else if let Ok(word) = data.try_into() {
            self.write_register(offset as u32, u32::from_le_bytes(word));
        }
    }

    fn read_register(&self, register: u32) -> u32 {
        let registers = &self.registers;
        let selected = registers.selected_queue as usize;
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.device.device_type(),
            VIRTIO_MMIO_DEVICE_FEATURES => match registers.device_features_page {
                page @ 0..2 => (self.device.features() >> (32 * page)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => {
                self.device.queue_sizes().get(selected).map_or(0, |&max| max.into())
            }
            VIRTIO_MMIO_QUEUE_READY => {
                registers.queues.get(selected).is_some_and(|queue| queue.ready).into()
            }
            VIRTIO_MMIO_INTERRUPT_STATUS => self.line.causes(),
            VIRTIO_MMIO_STATUS if self.line.is_broken() => registers.status | NEEDS_RESET,
            VIRTIO_MMIO_STATUS => registers.status,
            // A length of all ones says that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            VIRTIO_MMIO_CONFIG_GENERATION => self.line.config_generation(),
            _ => 0,
        }
    }

    fn write_register(&mut self, register: u32, value: u32) {
        let registers = &mut self.registers;
        match register {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.status == ACKNOWLEDGE | DRIVER => {
                if let page @ 0..2 = registers.driver_features_page {
                    set_half(&mut registers.driver_features, page, value);
                }
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.selected_queue = value,
            VIRTIO_MMIO_QUEUE_NOTIFY => {
                if let Some(kick) = self.kicks.get(value as usize) {
                    // It fails only when the counter is full, and then the queue is signalled.
                    let _ = kick.write(1);
                }
            }
            VIRTIO_MMIO_INTERRUPT_ACK => self.line.acknowledge(value),
            VIRTIO_MMIO_STATUS => self.set_status(value),
            _ => self.write_queue_register(register, value),
        }
    }

    fn write_queue_register(&mut self, register: u32, value: u32) {
        let Registers { status, selected_queue, queues, .. } = &mut self.registers;
        let Some(queue) = queues.get_mut(*selected_queue as usize) else { return };
        if *status != ACKNOWLEDGE | DRIVER | FEATURES_OK {
            return;
        }
        match register {
            // Zero is no size either, so the activation refuses it.
            VIRTIO_MMIO_QUEUE_NUM => queue.size = value.try_into().unwrap_or(0),
            VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
            VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut queue.desc_table, 0, value),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut queue.desc_table, 1, value),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut queue.avail_ring, 0, value),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut queue.avail_ring, 1, value),
            VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut queue.used_ring, 0, value),
            VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut queue.used_ring, 1, value),
            _ => {}
        }
    }

    /// Each step needs the one before it. Only a reset clears a bit.
    fn set_status(&mut self, wanted: u32) {
        if wanted == 0 {
            // The device goes first, so that no interrupt of its own outlives the reset.
            self.device.reset();
            self.line.reset();
            self.registers = Registers::new(&*self.device);
            return;
        }
        self.registers.status |= wanted & FAILED;
        for step in [ACKNOWLEDGE, DRIVER, FEATURES_OK, DRIVER_OK] {
            if self.registers.status & step != 0 {
                continue;
            }
            let refused = step == FEATURES_OK && !self.features_are_acceptable();
            if wanted & step == 0 || self.registers.status & FAILED != 0 || refused {
                return;
            }
            self.registers.status |= step;
            if step == DRIVER_OK
                && let Err(error) = self.activate()
            {
                if self.complaints.admit(Instant::now()) {
                    tracing::warn!("the guest cannot start a virtio device: {error}");
                }
                self.line.needs_reset();
            }
        }
    }

    fn features_are_acceptable(&self) -> bool {
        let chosen = self.registers.driver_features;
        chosen & !self.device.features() == 0 && chosen & 1 << VIRTIO_F_VERSION_1 != 0
    }

    fn activate(&mut self) -> Result<(), ActivateError> {
        let mut queues = Vec::new();
        for (index, &max_size) in self.device.queue_sizes().iter().enumerate() {
            let QueueRegisters { size, ready, desc_table, avail_ring, used_ring } =
                self.registers.queues[index];
            let unused = QueueState { max_size, ..QueueState::default() };
            let state = QueueState { size, ready, desc_table, avail_ring, used_ring, ..unused };
            queues.push(ActiveQueue {
                queue: Queue::try_from(state).map_err(|_| ActivateError::BadQueue(index))?,
                kick: self.kicks[index].try_clone().map_err(ActivateError::Worker)?,
            });
        }
        self.device.activate(Activation {
            memory: self.memory.clone(),
            features: self.registers.driver_features,
            queues,
            interrupt: self.line.clone(),
        })
    }
}

fn set_half(whole: &mut u64, half: u32, value: u32) {
    let shift = 32 * half;
    *whole = *whole & !(0xffff_ffff << shift) | u64::from(value) << shift;
}
