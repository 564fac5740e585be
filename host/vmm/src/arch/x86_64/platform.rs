//! The PC's devices on I/O ports: the serial port, the keyboard controller, ACPI's sleep register
//! and PCI's configuration space.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use kvm_ioctls::VcpuExit;
use rekindle_devices::counters;
use rekindle_devices::keyboard::Keyboard;
use rekindle_devices::transport::pci::PciBus;
use serde::{Deserialize, Serialize};
use vmm_sys_util::eventfd::EventFd;

use super::layout::{
    KEYBOARD_IRQ, KEYBOARD_PORT, PCI_PORTS, RESET_COMMAND, RESET_PORT, SERIAL_PORTS, SLEEP_PORT,
    SLEEP_TYPE_OFF,
};
use super::pci_ports::PciPorts;
use crate::arch::Stop;
use crate::console::Console;
use crate::error::Error;
use crate::metrics::CounterGroup;
use crate::sync::lock;

const SLEEP_ENABLE: u8 = 1 << 5;
const POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE;

counters!(Exits { exit_io_in, exit_io_out });
counters!(KeyboardCounters { read_count, write_count, reset_count });

pub struct PlatformDevices {
    console: Arc<Console>,
    keyboard: Mutex<Keyboard>,
    keyboard_irq: EventFd,
    pci: Option<PciPorts>,
    exits: Arc<Exits>,
    keyboard_counters: Arc<KeyboardCounters>,
}

#[derive(Serialize, Deserialize)]
pub struct PlatformState {
    keyboard: Keyboard,
    #[serde(default)]
    pci_address: u32,
}

impl PlatformDevices {
    pub fn new(
        console: Arc<Console>,
        pci: Option<Arc<PciBus>>,
        interrupt_line: impl Fn(u32) -> Result<EventFd, Error>,
    ) -> Result<Self, Error> {
        Ok(Self {
            console,
            keyboard: Mutex::default(),
            keyboard_irq: interrupt_line(KEYBOARD_IRQ)?,
            pci: pci.map(PciPorts::new),
            exits: Arc::default(),
            keyboard_counters: Arc::default(),
        })
    }

    /// Gives back an exit that it does not know.
    pub fn handle_exit<'a>(&self, exit: VcpuExit<'a>) -> Result<Option<Stop>, VcpuExit<'a>> {
        match exit {
            VcpuExit::IoIn(port, data) => {
                self.read_port(port, data);
                Ok(None)
            }
            VcpuExit::IoOut(port, data) => Ok(self.write_port(port, data)),
            VcpuExit::Shutdown => Ok(Some(Stop::Fault("a triple fault"))),
            unknown => Err(unknown),
        }
    }

    /// False if the guest has left too many earlier keys unread.
    pub fn press_ctrl_alt_del(&self) -> bool {
        self.with_keyboard(Keyboard::press_ctrl_alt_del)
    }

    pub fn save(&self) -> PlatformState {
        let pci_address = self.pci.as_ref().map_or(0, |pci| pci.address.load(SeqCst));
        PlatformState { keyboard: lock(&self.keyboard).clone(), pci_address }
    }

    pub fn restore(&self, saved: PlatformState) {
        self.pci.iter().for_each(|pci| pci.address.store(saved.pci_address, SeqCst));
        self.with_keyboard(|keyboard| *keyboard = saved.keyboard);
    }

    pub fn metrics(&self) -> Vec<CounterGroup> {
        vec![
            CounterGroup::new("i8042", None, self.keyboard_counters.clone()),
            CounterGroup::new("vcpu", None, self.exits.clone()),
        ]
    }

    fn read_port(&self, port: u16, data: &mut [u8]) {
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
            (_, data) if let Some(pci) = self.pci_at(port) => pci.read(port, data),
            (_, data) => data.fill(0xff),
        }
    }

    fn write_port(&self, port: u16, data: &[u8]) -> Option<Stop> {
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
            _ if let Some(pci) = self.pci_at(port) => pci.write(port, data),
            _ => {}
        }
        None
    }

    fn pci_at(&self, port: u16) -> Option<&PciPorts> {
        self.pci.as_ref().filter(|_| PCI_PORTS.contains(&port))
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
}
