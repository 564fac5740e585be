//! Routes a vCPU's accesses to devices. Where there is none, reads give ones and writes are lost,
//! as on a PC. Each device has its own lock, so one that is busy holds up no other.

use std::sync::{Arc, Mutex};

use rekindle_devices::mmio::Transport;

use super::Stop;
use super::console::Console;
use crate::layout::{self, RESET_COMMAND, RESET_PORT, SERIAL_PORTS, SLEEP_PORT, SLEEP_TYPE_OFF};
use crate::threads::lock;

const SLEEP_ENABLE: u8 = 1 << 5;
const POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE;

pub struct Bus {
    console: Arc<Console>,
    /// In the order of [`layout::virtio_slots`].
    virtio: Vec<Mutex<Option<Transport>>>,
}

impl Bus {
    pub fn new(console: Arc<Console>, virtio: Vec<Transport>) -> Self {
        Self { console, virtio: virtio.into_iter().map(Some).map(Mutex::new).collect() }
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match (port, data) {
            (_, [byte]) if SERIAL_PORTS.contains(&port) => {
                *byte = self.console.read((port - SERIAL_PORTS.start) as u8);
            }
            // The keyboard controller is ready for a command, and the machine has not just woken.
            (RESET_PORT | SLEEP_PORT, data) => data.fill(0),
            (_, data) => data.fill(0xff),
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) -> Option<Stop> {
        match (port, data) {
            (RESET_PORT, [RESET_COMMAND]) => return Some(Stop::Reboot),
            (SLEEP_PORT, [POWER_OFF]) => return Some(Stop::PowerOff),
            (_, &[byte]) if SERIAL_PORTS.contains(&port) => {
                self.console.write((port - SERIAL_PORTS.start) as u8, byte);
            }
            _ => {}
        }
        None
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        self.with_virtio(address, |transport, offset| transport.read(offset, data));
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        self.with_virtio(address, |transport, offset| transport.write(offset, data));
    }

    /// Drops the virtio devices, even while vCPUs run.
    pub fn unplug_all(&self) {
        for slot in &self.virtio {
            lock(slot).take();
        }
    }

    fn with_virtio(&self, address: u64, access: impl FnOnce(&mut Transport, u64)) {
        if let Some((index, offset)) = layout::find_virtio_slot(address)
            && let Some(slot) = self.virtio.get(index)
            && let Some(transport) = lock(slot).as_mut()
        {
            access(transport, offset);
        }
    }
}
