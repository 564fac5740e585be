//! Bus 0: a host bridge, and 31 places for devices. Each has its own lock, so one that is busy holds
//! up no other.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::config_space::{BAR_SIZE, ConfigSpace};
use super::function::PciTransport;
use crate::lock;

pub const DEVICE_NUMBERS: Range<u8> = 1..32;

#[derive(Default)]
struct Place {
    /// Where the device's BAR ends, or zero if it has none enabled.
    bar_end: AtomicU64,
    device: Mutex<Option<PciTransport>>,
}

#[derive(Default)]
pub struct PciBus([Place; DEVICE_NUMBERS.end as usize]);

impl PciBus {
    /// Visits the place with this number, if there is one, and may fill or empty it.
    pub fn with<T>(
        &self,
        number: u8,
        visit: impl FnOnce(&mut Option<PciTransport>) -> T,
    ) -> Option<T> {
        let place = self.0.get(usize::from(number)).filter(|_| DEVICE_NUMBERS.contains(&number))?;
        let mut device = lock(&place.device);
        let result = visit(&mut device);
        let bar = device.as_ref().and_then(PciTransport::bar);
        place.bar_end.store(bar.map_or(0, |start| start + BAR_SIZE), SeqCst);
        Some(result)
    }

    /// Of function 0 of a device. An empty place reads as ones.
    pub fn read_config(&self, number: u8, at: usize, data: &mut [u8]) {
        data.fill(0xff);
        match number {
            0 => ConfigSpace::host_bridge().read(at, data),
            _ => self.with_device(number, |device| device.read_config(at, data)),
        }
    }

    pub fn write_config(&self, number: u8, at: usize, data: &[u8]) {
        self.with_device(number, |device| device.write_config(at, data));
    }

    /// Leaves `data` as it is, if no BAR has `address`.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        self.with_bar(address, |device, offset| device.read(offset, data));
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        self.with_bar(address, |device, offset| device.write(offset, data));
    }

    fn with_device(&self, number: u8, access: impl FnOnce(&mut PciTransport)) {
        self.with(number, |device| device.as_mut().map(access));
    }

    fn with_bar(&self, address: u64, access: impl FnOnce(&mut PciTransport, u64)) {
        let end = (address | (BAR_SIZE - 1)).checked_add(1);
        if let Some(number) = self.0.iter().position(|it| Some(it.bar_end.load(SeqCst)) == end) {
            self.with_device(number as u8, |device| access(device, address % BAR_SIZE));
        }
    }
}
