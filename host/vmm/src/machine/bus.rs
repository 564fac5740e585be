//! Routes a vCPU's accesses to devices. Where there is none, reads give ones and writes are lost,
//! as on a PC. Each device has its own lock, so one that is busy holds up no other.

use std::sync::{Arc, Mutex};

use rekindle_devices::counters;
use rekindle_devices::keyboard::Keyboard;
use rekindle_devices::mmio::{Transport, TransportState};
use serde::{Deserialize, Serialize};
use vmm_sys_util::eventfd::EventFd;

use super::console::{Console, UartState};
use super::{BootTimer, Stop};
use crate::attestation::Attestation;
use crate::error::{Context, Error, ensure};
use crate::guest_link::GuestLink;
use crate::layout::{
    self, BOOT_TIMER, KEYBOARD_PORT, RESET_COMMAND, RESET_PORT, SERIAL_PORTS, SLEEP_PORT,
    SLEEP_TYPE_OFF,
};
use crate::threads::lock;

const SLEEP_ENABLE: u8 = 1 << 5;
const POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE;

counters!(Exits { exit_io_in, exit_io_out, exit_mmio_read, exit_mmio_write, failures });
counters!(KeyboardCounters { read_count, write_count, reset_count });

pub struct Bus {
    pub console: Arc<Console>,
    keyboard: Mutex<Keyboard>,
    keyboard_irq: EventFd,
    boot_timer: Option<BootTimer>,
    pub link: Arc<GuestLink>,
    pub tpm: Option<Arc<Attestation>>,
    /// In the order of [`layout::virtio_slots`].
    virtio: Vec<Mutex<Option<Transport>>>,
    pub exits: Arc<Exits>,
    pub keyboard_counters: Arc<KeyboardCounters>,
}

#[derive(Serialize, Deserialize)]
pub struct BusState {
    uart: UartState,
    keyboard: Keyboard,
    virtio: Vec<TransportState>,
}

impl Bus {
    pub fn new(
        console: Console,
        keyboard_irq: EventFd,
        boot_timer: Option<BootTimer>,
        link: Arc<GuestLink>,
        tpm: Option<Arc<Attestation>>,
        virtio: Vec<Transport>,
    ) -> Self {
        let virtio = virtio.into_iter().map(Some).map(Mutex::new).collect();
        let (keyboard, exits, keyboard_counters) = Default::default();
        Self {
            console: console.into(),
            keyboard,
            keyboard_irq,
            boot_timer,
            link,
            tpm,
            virtio,
            exits,
            keyboard_counters,
        }
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        self.exits.exit_io_in.add(1);
        match (port, data) {
            (_, [byte]) if SERIAL_PORTS.contains(&port) => {
                *byte = self.console.read((port - SERIAL_PORTS.start) as u8);
            }
            (KEYBOARD_PORT, [byte]) => {
                self.keyboard_counters.read_count.add(1);
                *byte = self.with_keyboard(Keyboard::read_data);
            }
            (RESET_PORT, [byte]) => *byte = lock(&self.keyboard).status(),
            // The machine has not just woken.
            (SLEEP_PORT, data) => data.fill(0),
            (_, data) => data.fill(0xff),
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) -> Option<Stop> {
        self.exits.exit_io_out.add(1);
        match (port, data) {
            (RESET_PORT, [RESET_COMMAND]) => {
                self.keyboard_counters.reset_count.add(1);
                return Some(Stop::Reboot);
            }
            (RESET_PORT | KEYBOARD_PORT, &[byte]) => {
                self.keyboard_counters.write_count.add(1);
                let write =
                    if port == RESET_PORT { Keyboard::write_command } else { Keyboard::write_data };
                self.with_keyboard(|keyboard| write(keyboard, byte));
            }
            (SLEEP_PORT, [POWER_OFF]) => return Some(Stop::PowerOff),
            (_, &[byte]) if SERIAL_PORTS.contains(&port) => {
                self.console.write((port - SERIAL_PORTS.start) as u8, byte);
            }
            _ => {}
        }
        None
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        self.exits.exit_mmio_read.add(1);
        data.fill(0xff);
        match self.tpm_at(address) {
            Some((tpm, offset)) => tpm.read(offset, data),
            None => self.with_virtio(address, |transport, offset| transport.read(offset, data)),
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        self.exits.exit_mmio_write.add(1);
        match &self.boot_timer {
            Some(timer) if address == BOOT_TIMER => timer.write(data),
            _ if address == layout::DOORBELL => self.link.ring(data),
            _ if let Some((tpm, offset)) = self.tpm_at(address) => tpm.write(offset, data),
            _ => self.with_virtio(address, |transport, offset| transport.write(offset, data)),
        }
    }

    /// False if the guest has left too many earlier keys unread.
    pub fn press_ctrl_alt_del(&self) -> bool {
        self.with_keyboard(Keyboard::press_ctrl_alt_del)
    }

    /// The devices are paused.
    pub fn save(&self) -> Result<BusState, Error> {
        let virtio = self.virtio.iter().filter_map(|slot| lock(slot).as_ref().map(Transport::save));
        let virtio = virtio.collect::<Result<_, _>>().context("cannot save a device")?;
        Ok(BusState { uart: self.console.save(), keyboard: lock(&self.keyboard).clone(), virtio })
    }

    pub fn restore(&self, saved: BusState) -> Result<(), Error> {
        ensure!(saved.virtio.len() == self.virtio.len(), "it has a wrong number of devices");
        self.console.restore(saved.uart)?;
        self.with_keyboard(|keyboard| *keyboard = saved.keyboard);
        for (index, (slot, state)) in self.virtio.iter().zip(saved.virtio).enumerate() {
            let restored = lock(slot).as_mut().map_or(Ok(()), |transport| transport.restore(state));
            restored.context(format!("cannot restore its virtio device {index}"))?;
        }
        Ok(())
    }

    /// Drops the virtio devices, even while vCPUs run.
    pub fn unplug_all(&self) {
        for slot in &self.virtio {
            lock(slot).take();
        }
    }

    fn tpm_at(&self, address: u64) -> Option<(&Attestation, u64)> {
        let tpm = self.tpm.as_deref().filter(|_| layout::TPM.contains(&address))?;
        Some((tpm, address - layout::TPM.start))
    }

    fn with_keyboard<T>(&self, access: impl FnOnce(&mut Keyboard) -> T) -> T {
        let mut keyboard = lock(&self.keyboard);
        let result = access(&mut keyboard);
        if keyboard.wants_interrupt() {
            // It fails only when the counter is full, and then an interrupt is pending.
            let _ = self.keyboard_irq.write(1);
        }
        result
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
