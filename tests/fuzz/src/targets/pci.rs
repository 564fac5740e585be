//! A guest that does anything to a PCI bus with two devices, and any state of one in a snapshot.
//!
//! Whatever the guest has done, a snapshot of it can be restored, and a device that is unplugged
//! leaves nothing connected.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex};

use rekindle_devices::queue::FEATURES;
use rekindle_devices::transport::pci::{
    BAR_SIZE, Hypervisor, MAX_VECTORS, Message, PciBus, PciTransport,
};
use rekindle_devices::virtio::{ActivateError, Activation, DeviceState, VirtioDevice, read_space};
use serde_json::{Value, json};
use virtio_queue::QueueT;
use vmm_sys_util::eventfd::EventFd;

use crate::input::Input;
use crate::{Parser, driver};

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: accesses, seeds: || vec![start_up()] },
    Parser { run: saved_state, seeds: state_seeds },
];

const NUMBERS: [u8; 2] = [1, 2];
const BARS: u64 = 0xe000_0000;
const QUEUE_SIZES: [u16; 2] = [16, 64];

// The kinds of step. Each has a device's number, a length, an offset and a value.
const WRITE_CONFIG: u8 = 0;
const WRITE: u8 = 1;
const READ_CONFIG: u8 = 2;
const READ: u8 = 3;
const INTERRUPT: u8 = 4;
const SNAPSHOT: u8 = 5;
const WRITE_ANYWHERE: u8 = 6;

#[derive(Default)]
struct Seen {
    activation: Option<Activation>,
    vectors: BTreeSet<usize>,
    kicks: BTreeSet<u64>,
}

/// Stands on both sides of a transport, and checks its promises to each.
#[derive(Clone, Default)]
struct Probe(Arc<Mutex<Seen>>);

impl VirtioDevice for Probe {
    fn device_type(&self) -> u32 {
        1
    }

    fn features(&self) -> u64 {
        FEATURES
    }

    fn queue_sizes(&self) -> &[u16] {
        &QUEUE_SIZES
    }

    fn read_config(&self, offset: u64, data: &mut [u8]) {
        read_space(b"config", offset, data);
    }

    fn activate(&mut self, activation: Activation) -> Result<(), ActivateError> {
        assert_eq!(activation.features & !FEATURES, 0);
        let sizes = Vec::from_iter(activation.queues.iter().map(|active| active.queue.size()));
        assert!(sizes.iter().zip(QUEUE_SIZES).all(|(&it, max)| it.is_power_of_two() && it <= max));
        assert!(self.0.lock().unwrap().activation.replace(activation).is_none());
        Ok(())
    }

    fn reset(&mut self) {
        self.0.lock().unwrap().activation = None;
    }

    fn save(&self) -> io::Result<DeviceState> {
        Ok(DeviceState::default())
    }

    fn restore(&mut self, _: DeviceState) -> io::Result<()> {
        Ok(())
    }
}

impl Hypervisor for Probe {
    fn connect_vector(&self, vector: usize, _: &EventFd, message: Message) -> io::Result<()> {
        if message.data == u32::MAX {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        assert!(vector < MAX_VECTORS && self.0.lock().unwrap().vectors.insert(vector));
        Ok(())
    }

    fn disconnect_vector(&self, vector: usize, _: &EventFd) {
        assert!(self.0.lock().unwrap().vectors.remove(&vector));
    }

    fn connect_kick(&self, address: u64, _: &EventFd) -> io::Result<()> {
        let kicks = &mut self.0.lock().unwrap().kicks;
        assert!(kicks.insert(address) && kicks.len() <= QUEUE_SIZES.len());
        Ok(())
    }

    fn disconnect_kick(&self, address: u64, _: &EventFd) {
        assert!(self.0.lock().unwrap().kicks.remove(&address));
    }
}

impl Probe {
    fn transport(&self, number: u8) -> PciTransport {
        let bar = (BARS + u64::from(number) * BAR_SIZE) as u32;
        PciTransport::new(Box::new(self.clone()), driver::ram(None), bar, Box::new(self.clone()))
            .unwrap()
    }

    fn unplug(&self, transport: PciTransport) {
        transport.unplug();
        let seen = self.0.lock().unwrap();
        assert!(seen.activation.is_none() && seen.vectors.is_empty() && seen.kicks.is_empty());
    }

    fn is_active(&self) -> bool {
        self.0.lock().unwrap().activation.is_some()
    }

    /// Replaces `old` by its snapshot.
    fn reload(&self, old: PciTransport) -> PciTransport {
        // A restore raises an interrupt once more.
        let state = |transport: &PciTransport| {
            let mut state = json!(transport.save().unwrap());
            state["causes"] = json!(0);
            (state, self.is_active())
        };
        let before = state(&old);
        let saved = old.save().unwrap();
        self.unplug(old);
        let mut new = self.transport(0);
        new.restore(saved).unwrap();
        assert_eq!(state(&new), before);
        new
    }
}

/// Returns the first device's last state, and whether a driver had started it.
fn play(data: &[u8]) -> (Value, bool) {
    let bus = PciBus::default();
    let probes = NUMBERS.map(|number| {
        let probe = Probe::default();
        bus.with(number, |place| *place = Some(probe.transport(number)));
        (number, probe)
    });
    let mut input = Input(data);
    while !input.0.is_empty() {
        let [kind, number, len] = input.array();
        let offset = input.u16();
        let mut value = input.array::<8>();
        let anywhere = u64::from_le_bytes(value);
        let value = &mut value[..usize::from(len % 9)];
        let address = BARS + u64::from(number) * BAR_SIZE + u64::from(offset);
        let probe = probes.iter().find(|it| it.0 == number).map(|it| &it.1);
        match (kind, probe) {
            (WRITE_CONFIG, _) => bus.write_config(number, offset.into(), value),
            (WRITE, _) => bus.write(address, value),
            (READ_CONFIG, _) => bus.read_config(number, offset.into(), value),
            (READ, _) => bus.read(address, value),
            (INTERRUPT, Some(probe)) => {
                if let Some(Activation { interrupt, .. }) = &probe.0.lock().unwrap().activation {
                    interrupt.queue_used(offset.into());
                    interrupt.config_changed();
                }
            }
            (SNAPSHOT, Some(probe)) => {
                bus.with(number, |place| *place = place.take().map(|old| probe.reload(old)));
            }
            (WRITE_ANYWHERE, _) => bus.write(anywhere, value),
            _ => {}
        }
    }
    let [first, _] = probes.map(|(number, probe)| {
        let transport = probe.reload(bus.with(number, Option::take).flatten().unwrap());
        let last = (json!(transport.save().unwrap()), probe.is_active());
        probe.unplug(transport);
        last
    });
    first
}

fn accesses(data: &[u8]) -> bool {
    play(data).1
}

/// Enables the BAR and MSI-X, starts the first device with one queue, and interrupts on it.
fn start_up() -> Vec<u8> {
    let steps: [(u8, u8, u16, u64); _] = [
        (WRITE_CONFIG, 2, 0x04, 6),
        (WRITE_CONFIG, 4, 0x40, 1 << 31),
        (WRITE, 8, 0x4010, 0xfee0_0000),
        (WRITE, 8, 0x4018, 0x31),
        (WRITE, 1, 0x14, 3),
        (WRITE, 4, 0x08, 1),
        (WRITE, 4, 0x0c, FEATURES >> 32),
        (WRITE, 1, 0x14, 11),
        (WRITE, 2, 0x18, 8),
        (WRITE, 2, 0x1a, 1),
        (WRITE, 8, 0x20, 0x1000),
        (WRITE, 2, 0x1c, 1),
        (WRITE, 1, 0x14, 15),
        (INTERRUPT, 0, 0, 0),
        (SNAPSHOT, 0, 0, 0),
        (WRITE, 2, 0x3000, 0),
        (READ, 8, 0x5000, 0),
        // The status, through the window in the configuration space.
        (WRITE_CONFIG, 8, 0xc0, 1 << 32 | 0x14),
        (READ_CONFIG, 4, 0xc8, 0),
    ];
    let step = |(kind, len, offset, value): (u8, u8, u16, u64)| {
        [&[kind, NUMBERS[0], len][..], &offset.to_le_bytes(), &value.to_le_bytes()].concat()
    };
    steps.map(step).concat()
}

fn saved_state(data: &[u8]) -> bool {
    let Ok(saved) = serde_json::from_slice(data) else { return false };
    let probe = Probe::default();
    let mut transport = probe.transport(0);
    let is_accepted = transport.restore(saved).is_ok();
    if is_accepted {
        transport = probe.reload(transport);
    }
    probe.unplug(transport);
    is_accepted
}

fn state_seeds() -> Vec<Vec<u8>> {
    [Vec::new(), start_up()].map(|steps| play(&steps).0.to_string().into_bytes()).into()
}
