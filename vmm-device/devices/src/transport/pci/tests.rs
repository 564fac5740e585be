use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use virtio_queue::QueueT;
use vm_memory::GuestAddress;
use vmm_sys_util::eventfd::EventFd;

use super::config_space::{ISR, MSIX_PENDING, MSIX_TABLE, NOTIFY, WINDOW_DATA};
use super::*;
use crate::transport::testing::{OFFERED, Probe};
use crate::virtio::{Activation, GuestRam};

const BAR: u64 = 0xc100_0000;
const STATUS: u64 = 0x14;

/// What is connected. It checks that nothing is connected twice, or disconnected in vain.
#[derive(Default)]
struct Wiring {
    vectors: BTreeMap<usize, (Message, EventFd)>,
    kicks: Vec<u64>,
}

impl Hypervisor for Arc<Mutex<Wiring>> {
    fn connect_vector(&self, vector: usize, line: &EventFd, message: Message) -> io::Result<()> {
        assert!(
            self.lock().unwrap().vectors.insert(vector, (message, line.try_clone()?)).is_none()
        );
        Ok(())
    }

    fn disconnect_vector(&self, vector: usize, _: &EventFd) {
        self.lock().unwrap().vectors.remove(&vector).unwrap();
    }

    fn connect_kick(&self, address: u64, _: &EventFd) -> io::Result<()> {
        self.lock().unwrap().kicks.push(address);
        Ok(())
    }

    fn disconnect_kick(&self, address: u64, _: &EventFd) {
        assert_eq!(self.lock().unwrap().kicks.extract_if(.., |it| *it == address).count(), 1);
    }
}

#[derive(Default)]
struct Driver {
    bus: PciBus,
    wiring: Arc<Mutex<Wiring>>,
    activation: Arc<Mutex<Option<Activation>>>,
}

impl Driver {
    fn new() -> Self {
        let driver = Self::default();
        let memory = Arc::new(GuestRam::from_ranges(&[(GuestAddress(0), 4096)]).unwrap());
        let device = Box::new(Probe(driver.activation.clone()));
        let transport =
            PciTransport::new(device, memory, BAR as u32, Box::new(driver.wiring.clone()));
        driver.bus.with(1, |place| *place = Some(transport.unwrap()));
        driver
    }

    /// With queue 1 on vector 2, which is still masked.
    fn started() -> Self {
        let driver = Self::new();
        driver.set_config(4, 6);
        driver.set_config(0x40, 1 << 31);
        for (offset, len, value) in [
            (MSIX_TABLE + 32, 8, 0xfee0_0000),
            (MSIX_TABLE + 40, 4, 0x31),
            (STATUS, 1, 3),
            (0x08, 4, 1),
            (0x0c, 4, OFFERED >> 32),
            (STATUS, 1, 11),
            (0x16, 2, 1),
            (0x18, 2, 8),
            (0x1a, 2, 2),
            (0x20, 8, 0x1_0000_0100),
            (0x1c, 2, 1),
            (STATUS, 1, 15),
        ] {
            driver.set(offset, len, value);
        }
        driver
    }

    fn config(&self, at: usize) -> u32 {
        let mut word = [0; 4];
        self.bus.read_config(1, at, &mut word);
        u32::from_le_bytes(word)
    }

    fn set_config(&self, at: usize, value: u32) {
        self.bus.write_config(1, at, &value.to_le_bytes());
    }

    fn get(&self, offset: u64, len: usize) -> u64 {
        let mut word = [0; 8];
        self.bus.read(BAR + offset, &mut word[..len]);
        u64::from_le_bytes(word)
    }

    fn set(&self, offset: u64, len: usize, value: u64) {
        self.bus.write(BAR + offset, &value.to_le_bytes()[..len]);
    }

    fn active<T>(&self, visit: impl FnOnce(&Activation) -> T) -> Option<T> {
        self.activation.lock().unwrap().as_ref().map(visit)
    }
}

#[test]
fn a_queue_reaches_the_device_and_then_cannot_change() {
    let driver = Driver::started();
    driver.set(0x18, 2, 4);
    driver.set(NOTIFY + 4, 2, 1);
    assert_eq!([driver.get(0x12, 2), driver.get(0x18, 2), driver.get(0x24, 4)], [2, 8, 1]);
    let queue =
        driver.active(|it| (it.queues[1].queue.desc_table(), it.queues[1].kick.read().ok()));
    assert_eq!(queue, Some((0x1_0000_0100, Some(1))));
    driver.set(STATUS, 1, 0);
    driver.set(0x16, 2, 1);
    assert_eq!((driver.active(|_| ()), driver.get(0x1a, 2)), (None, 0xffff));
}

#[test]
fn a_masked_vector_is_pending_until_it_is_unmasked() {
    let driver = Driver::started();
    driver.active(|it| it.interrupt.queue_used(1));
    assert!(driver.wiring.lock().unwrap().vectors.is_empty());
    assert_eq!([(); 2].map(|()| driver.get(MSIX_PENDING, 8)), [0b100; 2]);
    assert_eq!([(); 2].map(|()| driver.get(ISR, 1)), [1, 0]);
    driver.set(MSIX_TABLE + 44, 4, 0);
    let wiring = driver.wiring.lock().unwrap();
    let (message, line) = &wiring.vectors[&2];
    assert_eq!((*message, line.read().unwrap()), (Message { address: 0xfee0_0000, data: 0x31 }, 1));
}

#[test]
fn the_bar_can_be_sized_moved_and_reached_through_the_window() {
    let driver = Driver::started();
    assert_eq!(driver.config(0), 0x106a_1af4);
    driver.set_config(0x10, !0);
    assert_eq!(driver.config(0x10), !(BAR_SIZE as u32 - 1));
    driver.set_config(0x10, (BAR + BAR_SIZE) as u32);
    assert_eq!([driver.get(STATUS, 1), driver.get(BAR_SIZE + STATUS, 1)], [0, 15]);
    assert_eq!(driver.wiring.lock().unwrap().kicks, [0, 4].map(|it| BAR + BAR_SIZE + NOTIFY + it));
    driver.set_config(WINDOW_DATA - 8, STATUS as u32);
    driver.set_config(WINDOW_DATA - 4, 1);
    assert_eq!(driver.config(WINDOW_DATA), 15);
}

#[test]
fn a_restored_device_raises_what_may_have_been_lost() {
    let old = Driver::started();
    old.set(MSIX_TABLE + 44, 4, 0);
    old.active(|it| it.interrupt.queue_used(1));
    let saved = old.bus.with(1, |it| serde_json::json!(it.as_ref().unwrap().save().unwrap()));
    let new = Driver::new();
    let saved = serde_json::from_value(saved.unwrap()).unwrap();
    new.bus.with(1, |it| it.as_mut().unwrap().restore(saved).unwrap());
    assert_eq!((new.get(STATUS, 1), new.active(|it| it.queues[1].queue.size())), (15, Some(8)));
    assert!(new.wiring.lock().unwrap().vectors[&2].1.read().is_ok());
}

#[test]
fn after_any_accesses_an_unplugged_device_leaves_nothing_connected() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let driver = Driver::started();
        for _ in 0..300 {
            let value = [random.u64(..), random.u64(..20)][random.usize(..2)];
            let offset = random.u64(..8) * 0x1000 + random.u64(..0x40);
            let len = random.usize(..=8);
            match random.u8(..12) {
                0 => driver.set_config(random.usize(..300), value as u32),
                1 => _ = driver.config(random.usize(..300)),
                2 => driver.bus.write(random.u64(..) | u64::MAX << random.u32(..64), &[0]),
                3..6 => _ = driver.get(offset, len),
                _ => driver.set(offset, len, value),
            }
        }
        driver.bus.with(1, |place| place.take().unwrap().unplug());
        let wiring = driver.wiring.lock().unwrap();
        assert!(wiring.vectors.is_empty() && wiring.kicks.is_empty(), "seed {seed}");
        assert_eq!((driver.active(|_| ()), driver.config(0)), (None, !0), "seed {seed}");
    }
}
