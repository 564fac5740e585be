//! The interrupt causes of one virtio device. It takes no lock, since device threads raise them
//! while a vCPU is inside the transport.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use vmm_sys_util::eventfd::EventFd;

use crate::virtio::Interrupt;

#[derive(Clone, Copy)]
pub(super) enum Source {
    Config,
    Queue(usize),
}

/// How a transport's interrupts get to the guest.
pub(super) trait Delivery: Send + Sync {
    /// What to signal, unless the driver wants no interrupt from this source.
    fn line(&self, source: Source) -> Option<&EventFd>;
}

pub(super) struct InterruptLine {
    delivery: Arc<dyn Delivery>,
    causes: AtomicU32,
    config_generation: AtomicU32,
    broken: AtomicBool,
    /// Another process signals the line, and cannot set a cause.
    bypassed: AtomicBool,
}

impl InterruptLine {
    pub fn new(delivery: Arc<dyn Delivery>) -> Self {
        Self {
            delivery,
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
    pub fn restore(&self, causes: u32, config_generation: u32, queues: usize) {
        self.config_generation.store(config_generation, SeqCst);
        if causes & VIRTIO_MMIO_INT_CONFIG != 0 {
            self.raise(Source::Config);
        }
        if causes & VIRTIO_MMIO_INT_VRING != 0 {
            (0..queues).for_each(|queue| self.queue_used(queue));
        }
    }

    fn raise(&self, source: Source) {
        // PCI has the same two bits.
        let cause = match source {
            Source::Config => VIRTIO_MMIO_INT_CONFIG,
            Source::Queue(_) => VIRTIO_MMIO_INT_VRING,
        };
        // The cause comes first: a driver that finds none takes the interrupt for spurious.
        self.causes.fetch_or(cause, SeqCst);
        // It fails only when the counter is full, and then an interrupt is pending.
        self.delivery.line(source).inspect(|line| _ = line.write(1));
    }
}

impl Interrupt for InterruptLine {
    fn queue_used(&self, queue: usize) {
        self.raise(Source::Queue(queue));
    }

    fn config_changed(&self) {
        self.config_generation.fetch_add(1, SeqCst);
        self.raise(Source::Config);
    }

    fn bypass(&self) -> io::Result<EventFd> {
        self.bypassed.store(true, SeqCst);
        let line = self.delivery.line(Source::Queue(0));
        line.ok_or(io::ErrorKind::NotConnected)?.try_clone()
    }

    fn needs_reset(&self) {
        self.broken.store(true, SeqCst);
        self.raise(Source::Config);
    }
}
