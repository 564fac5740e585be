//! A PC's way to PCI configuration space: one port selects a register, and four more are its bytes.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rekindle_devices::transport::pci::PciBus;

use super::layout::PCI_PORTS;

const ADDRESS_PORT: u16 = PCI_PORTS.start;
const DATA_PORT: u16 = ADDRESS_PORT + 4;
const ENABLED: u32 = 1 << 31;
const DEVICE_BITS: u32 = 0x1f << 11;

pub struct PciPorts {
    bus: Arc<PciBus>,
    pub address: AtomicU32,
}

impl PciPorts {
    pub fn new(bus: Arc<PciBus>) -> Self {
        Self { bus, address: 0.into() }
    }

    pub fn read(&self, port: u16, data: &mut [u8]) {
        match self.target(port) {
            Some((device, at)) => self.bus.read_config(device, at, data),
            None if port == ADDRESS_PORT && data.len() == 4 => {
                data.copy_from_slice(&self.address.load(SeqCst).to_le_bytes());
            }
            None => data.fill(0xff),
        }
    }

    pub fn write(&self, port: u16, data: &[u8]) {
        if let Some((device, at)) = self.target(port) {
            self.bus.write_config(device, at, data);
        } else if let (ADDRESS_PORT, Ok(address)) = (port, data.try_into()) {
            self.address.store(u32::from_le_bytes(address), SeqCst);
        }
    }

    /// The device and the offset that a data port stands for. There is only bus 0 and function 0.
    fn target(&self, port: u16) -> Option<(u8, usize)> {
        let byte = port.checked_sub(DATA_PORT)?;
        let address = self.address.load(SeqCst);
        let device = ((address & DEVICE_BITS) >> 11) as u8;
        let at = (address & 0xfc) as usize + usize::from(byte);
        (address & !(DEVICE_BITS | 0xff) == ENABLED).then_some((device, at))
    }
}
