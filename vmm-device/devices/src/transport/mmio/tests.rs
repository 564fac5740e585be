use std::sync::{Mutex, MutexGuard};

use virtio_queue::QueueT;
use vm_memory::GuestAddress;
use vmm_sys_util::eventfd::EFD_NONBLOCK;

use super::*;
use crate::transport::common::{ACKNOWLEDGE, DRIVER, DRIVER_OK, FEATURES_OK, NEEDS_RESET};
use crate::transport::testing::{OFFERED, Probe};
use crate::virtio::{Activation, ActiveQueue, Interrupt};

const NEGOTIATED: u32 = ACKNOWLEDGE | DRIVER | FEATURES_OK;

struct Driver {
    transport: MmioTransport,
    irq: EventFd,
    activation: Arc<Mutex<Option<Activation>>>,
}

impl Driver {
    fn new() -> Self {
        let activation = Arc::default();
        let memory = Arc::new(GuestRam::from_ranges(&[(GuestAddress(0), 4096)]).unwrap());
        let irq = EventFd::new(EFD_NONBLOCK).unwrap();
        let device = Box::new(Probe(Arc::clone(&activation)));
        let transport = MmioTransport::new(device, memory, irq.try_clone().unwrap()).unwrap();
        Self { transport, irq, activation }
    }

    fn get(&self, register: u32) -> u32 {
        let mut word = [0xaa; 4];
        self.transport.read(register.into(), &mut word);
        u32::from_le_bytes(word)
    }

    fn set(&mut self, register: u32, value: u32) {
        self.transport.write(register.into(), &value.to_le_bytes());
    }

    fn negotiate(&mut self, features: u64) {
        self.set(VIRTIO_MMIO_STATUS, ACKNOWLEDGE);
        self.set(VIRTIO_MMIO_STATUS, ACKNOWLEDGE | DRIVER);
        for page in 0..2 {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, page);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES, (features >> (32 * page)) as u32);
        }
        self.set(VIRTIO_MMIO_STATUS, NEGOTIATED);
    }

    fn go(&mut self) {
        self.set(VIRTIO_MMIO_STATUS, NEGOTIATED | DRIVER_OK);
    }

    fn active(&self) -> MutexGuard<'_, Option<Activation>> {
        self.activation.lock().unwrap()
    }

    fn interrupt(&self) -> Arc<dyn Interrupt> {
        self.active().as_ref().unwrap().interrupt.clone()
    }
}

#[test]
fn a_driver_finds_the_device() {
    let mut driver = Driver::new();
    assert_eq!([0, 4, 8].map(|register| driver.get(register)), [0x7472_6976, 2, 42]);
    for (selector, features, queue_size) in [(0, 0b101, 16), (1, 1, 64), (2, 0, 0), (!0, 0, 0)] {
        driver.set(VIRTIO_MMIO_DEVICE_FEATURES_SEL, selector);
        driver.set(VIRTIO_MMIO_QUEUE_SEL, selector);
        assert_eq!(driver.get(VIRTIO_MMIO_DEVICE_FEATURES), features);
        assert_eq!(driver.get(VIRTIO_MMIO_QUEUE_NUM_MAX), queue_size);
    }
    assert_eq!(&driver.get(VIRTIO_MMIO_CONFIG + 4).to_le_bytes(), b"ig\0\0");
}

#[test]
fn the_device_gets_what_the_driver_set_up() {
    let mut driver = Driver::new();
    driver.negotiate(OFFERED - 1);
    driver.set(VIRTIO_MMIO_DRIVER_FEATURES, !0);
    for (register, value) in [
        (VIRTIO_MMIO_QUEUE_SEL, 1),
        (VIRTIO_MMIO_QUEUE_NUM, 8),
        (VIRTIO_MMIO_QUEUE_DESC_LOW, 0x100),
        (VIRTIO_MMIO_QUEUE_DESC_HIGH, 1),
        (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, 2),
        (VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0x200),
        (VIRTIO_MMIO_QUEUE_USED_LOW, 0x300),
        (VIRTIO_MMIO_QUEUE_USED_HIGH, 3),
        (VIRTIO_MMIO_QUEUE_READY, 1),
    ] {
        driver.set(register, value);
    }
    driver.go();
    driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 1);
    driver.set(VIRTIO_MMIO_QUEUE_READY, 0);
    assert_eq!(driver.get(VIRTIO_MMIO_QUEUE_READY), 1, "an active queue cannot change");

    let Activation { features, queues, .. } = driver.active().take().unwrap();
    assert_eq!(features, OFFERED - 1);
    assert!(!queues[0].queue.ready() && queues[0].kick.read().is_err());
    let ActiveQueue { queue, kick } = &queues[1];
    assert_eq!((queue.ready(), queue.size(), kick.read().unwrap()), (true, 8, 1));
    let addresses = [queue.desc_table(), queue.avail_ring(), queue.used_ring()];
    assert_eq!(addresses, [0x1_0000_0100, 0x2_0000_0200, 0x3_0000_0300]);
}

#[test]
fn features_that_are_not_offered_or_are_legacy_are_refused() {
    for features in [OFFERED | 2, OFFERED | 1 << 40, 0b101] {
        let mut driver = Driver::new();
        driver.negotiate(features);
        driver.go();
        assert_eq!(driver.get(VIRTIO_MMIO_STATUS), ACKNOWLEDGE | DRIVER);
        assert!(driver.active().is_none());
    }
}

#[test]
fn a_bad_queue_asks_for_a_reset_which_mends_it() {
    let size = VIRTIO_MMIO_QUEUE_NUM;
    for (register, value) in
        [(size, 0), (size, 3), (size, 32), (size, 0x1_0008), (VIRTIO_MMIO_QUEUE_DESC_LOW, 1)]
    {
        let mut driver = Driver::new();
        driver.negotiate(OFFERED);
        driver.set(register, value);
        driver.go();
        assert_ne!(driver.get(VIRTIO_MMIO_STATUS) & NEEDS_RESET, 0);
        assert!(driver.active().is_none());

        driver.set(VIRTIO_MMIO_STATUS, 0);
        assert_eq!(driver.get(VIRTIO_MMIO_STATUS), 0);
        assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 0);
        driver.negotiate(OFFERED);
        driver.go();
        assert!(driver.active().is_some());
    }
}

#[test]
fn each_cause_of_an_interrupt_stays_until_it_is_acknowledged() {
    let mut driver = Driver::new();
    driver.negotiate(OFFERED);
    driver.go();
    driver.interrupt().queue_used(0);
    driver.interrupt().config_changed();
    assert_eq!(driver.irq.read().unwrap(), 2);
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG_GENERATION), 1);
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 0b11);
    driver.set(VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_CONFIG);
}

#[test]
fn random_accesses_keep_the_device_active_exactly_when_the_status_says_so() {
    let mut activations = 0;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut driver = Driver::new();
        for _ in 0..500 {
            let value = [random.u64(..), random.u64(..20)][random.usize(..2)].to_le_bytes();
            let offset = [random.u64(..0x48) * 4, random.u64(..)][random.usize(..8) / 7];
            let len = [4, random.usize(..=8)][random.usize(..2)];
            match random.u8(..20) {
                0 => driver.negotiate(OFFERED),
                1..4 => driver.set(VIRTIO_MMIO_STATUS, random.u32(..16)),
                4..8 => driver.transport.read(offset, &mut [0; 8][..len]),
                _ => driver.transport.write(offset, &value[..len]),
            }
            let running = driver.get(VIRTIO_MMIO_STATUS) & (DRIVER_OK | NEEDS_RESET) == DRIVER_OK;
            assert_eq!(driver.active().is_some(), running, "seed {seed}");
            activations += u32::from(running);
        }
    }
    assert!(activations > 1000, "the accesses seldom reached an active device");
}
