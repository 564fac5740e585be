//! What the transports share: the registers through which a driver sets a device up.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use rekindle_disk::Throttle;
use serde::{Deserialize, Serialize};
pub(super) use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_ACKNOWLEDGE as ACKNOWLEDGE, VIRTIO_CONFIG_S_DRIVER as DRIVER,
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
    VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET,
};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_FAILED as FAILED, VIRTIO_F_VERSION_1};
use virtio_queue::{Queue, QueueState};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::interrupt::{Delivery, InterruptLine};
use crate::virtio::{ActivateError, Activation, ActiveQueue, GuestRam, Interrupt, VirtioDevice};

/// An address has two, for its halves 0 and 1.
#[derive(Clone, Copy)]
pub(super) enum Register {
    DeviceFeaturesSelect,
    DeviceFeatures,
    DriverFeaturesSelect,
    DriverFeatures,
    Status,
    ConfigGeneration,
    QueueSelect,
    QueueMaxSize,
    QueueSize,
    QueueReady,
    QueueDescriptors(u32),
    QueueAvailable(u32),
    QueueUsed(u32),
}

/// All that the driver has written since the last reset.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Registers {
    pub status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: u32,
    pub queues: Vec<QueueRegisters>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct QueueRegisters {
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

pub(super) struct Common {
    pub device: Box<dyn VirtioDevice>,
    memory: Arc<GuestRam>,
    pub registers: Registers,
    pub kicks: Vec<EventFd>,
    pub line: Arc<InterruptLine>,
    complaints: Throttle,
}

impl Common {
    pub fn new(
        device: Box<dyn VirtioDevice>,
        memory: Arc<GuestRam>,
        delivery: Arc<dyn Delivery>,
    ) -> io::Result<Self> {
        let kicks = device.queue_sizes().iter().map(|_| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC));
        Ok(Self {
            kicks: kicks.collect::<io::Result<_>>()?,
            registers: Registers::new(&*device),
            line: Arc::new(InterruptLine::new(delivery)),
            complaints: Throttle::default(),
            device,
            memory,
        })
    }

    pub fn kick(&self, queue: usize) {
        // It fails only when the counter is full, and then the queue is signalled.
        self.kicks.get(queue).inspect(|kick| _ = kick.write(1));
    }

    pub fn read(&self, register: Register) -> u32 {
        let registers = &self.registers;
        let selected = registers.selected_queue as usize;
        let queue = registers.queues.get(selected).copied().unwrap_or_default();
        match register {
            Register::DeviceFeaturesSelect => registers.device_features_page,
            Register::DeviceFeatures => {
                half(self.device.features(), registers.device_features_page)
            }
            Register::DriverFeaturesSelect => registers.driver_features_page,
            Register::DriverFeatures => {
                half(registers.driver_features, registers.driver_features_page)
            }
            Register::Status if self.line.is_broken() => registers.status | NEEDS_RESET,
            Register::Status => registers.status,
            Register::ConfigGeneration => self.line.config_generation(),
            Register::QueueSelect => registers.selected_queue,
            Register::QueueMaxSize => {
                self.device.queue_sizes().get(selected).map_or(0, |&max| max.into())
            }
            Register::QueueSize => queue.size.into(),
            Register::QueueReady => queue.ready.into(),
            Register::QueueDescriptors(which) => half(queue.desc_table, which),
            Register::QueueAvailable(which) => half(queue.avail_ring, which),
            Register::QueueUsed(which) => half(queue.used_ring, which),
        }
    }

    pub fn write(&mut self, register: Register, value: u32) {
        let registers = &mut self.registers;
        match register {
            Register::DeviceFeaturesSelect => registers.device_features_page = value,
            Register::DriverFeaturesSelect => registers.driver_features_page = value,
            Register::DriverFeatures if registers.status == ACKNOWLEDGE | DRIVER => {
                if let page @ 0..2 = registers.driver_features_page {
                    set_half(&mut registers.driver_features, page, value);
                }
            }
            Register::QueueSelect => registers.selected_queue = value,
            Register::Status => self.set_status(value),
            _ => self.write_queue_register(register, value),
        }
    }

    fn write_queue_register(&mut self, register: Register, value: u32) {
        let Registers { status, selected_queue, queues, .. } = &mut self.registers;
        let Some(queue) = queues.get_mut(*selected_queue as usize) else { return };
        if *status != ACKNOWLEDGE | DRIVER | FEATURES_OK {
            return;
        }
        match register {
            // Zero is no size either, so the activation refuses it.
            Register::QueueSize => queue.size = value.try_into().unwrap_or(0),
            Register::QueueReady => queue.ready = value == 1,
            Register::QueueDescriptors(which) => set_half(&mut queue.desc_table, which, value),
            Register::QueueAvailable(which) => set_half(&mut queue.avail_ring, which, value),
            Register::QueueUsed(which) => set_half(&mut queue.used_ring, which, value),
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

    pub fn features_are_acceptable(&self) -> bool {
        let chosen = self.registers.driver_features;
        chosen & !self.device.features() == 0 && chosen & 1 << VIRTIO_F_VERSION_1 != 0
    }

    pub fn activate(&mut self) -> Result<(), ActivateError> {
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

fn half(whole: u64, which: u32) -> u32 {
    if which < 2 { (whole >> (32 * which)) as u32 } else { 0 }
}

fn set_half(whole: &mut u64, half: u32, value: u32) {
    let shift = 32 * half;
    *whole = *whole & !(0xffff_ffff << shift) | u64::from(value) << shift;
}
