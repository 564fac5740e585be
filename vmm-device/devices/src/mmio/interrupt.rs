//! The interrupt line of one virtio-mmio device. It takes no lock, since device threads raise it
//! while a vCPU is inside the transport.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use vmm_sys_util::eventfd::EventFd;

use crate::virtio::Interrupt;

pub(super) struct InterruptLine {
    irq: EventFd,
    causes: AtomicU32,
    config_generation: AtomicU32,
    broken: AtomicBool,
    /// Another process signals `irq`, and cannot set a cause.
    bypassed: AtomicBool,
}

impl InterruptLine {
    pub fn new(irq: EventFd) -> Self {
        Self {
            irq,
            causes: 0.into(),
            config_generation: 0.into(),
            broken: false.into(),
            bypassed: false.into(),
        }
    }

    pub fn causes(&self) -> u32 {
        let implied = if self.bypassed.load(SeqCst) { VIRTIO_MMIO_INT_VRING } else { 0 };
        self.causes.load(SeqCst) | implied
    }

    pub fn acknowledge(&self, causes: u32) {
        self.causes.fetch_and(!causes, SeqCst);
    }

    pub fn config_generation(&self) -> u32 {
        self.config_generation.load(SeqCst)
    }

    pub fn is_broken(&self) -> bool {
        self.broken.load(SeqCst)
    }

    pub fn reset(&self) {
        self.causes.store(0, SeqCst);
        self.broken.store(false, SeqCst);
        self.bypassed.store(false, SeqCst);
    }

    /// An interrupt may have been on its way when the causes were saved, so it is raised again.
    pub fn restore(&self, causes: u32, config_generation: u32) {
        self.config_generation.store(config_generation, SeqCst);
        if causes != 0 {
            self.raise(causes);
        }
    }

    fn raise(&self, cause: u32) {
        // The cause comes first: a driver that finds none takes the interrupt for spurious.
        self.causes.fetch_or(cause, SeqCst);
        // It fails only when the counter is full, and then an interrupt is pending.
        let _ = self.irq.write(1);
    }
}

impl Interrupt for InterruptLine {
    fn queue_used(&self, _queue: usize) {
        self.raise(VIRTIO_MMIO_INT_VRING);
    }

    fn config_changed(&self) {
        self.config_generation.fetch_add(1, SeqCst);
        self.raise(VIRTIO_MMIO_INT_CONFIG);
    }

    fn bypass(&self) -> std::io::Result<EventFd> {
        self.bypassed.store(true, SeqCst);
        self.irq.try_clone()
    }

    fn needs_reset(&self) {
        self.broken.store(true, SeqCst);
        self.raise(VIRTIO_MMIO_INT_CONFIG);
    }
}
