//! A TPM's command-response buffer, as in the TCG's PC Client profile, with locality 0 alone.
//!
//! A command is carried out within the write that starts it, so the device is never seen busy.

pub const SIZE: u64 = 0x1000;
/// Where the registers begin that ACPI points to.
pub const CONTROL_AREA: u64 = 0x40;

const LOCALITY_STATE: usize = 0x00;
const LOCALITY_CONTROL: usize = 0x08;
const LOCALITY_STATUS: usize = 0x0c;
const INTERFACE: usize = 0x30;
const REQUEST: usize = 0x40;
const STATUS: usize = 0x44;
const START: usize = 0x4c;
const COMMAND_SIZE: usize = 0x58;
const COMMAND_ADDRESS: usize = 0x5c;
const RESPONSE_SIZE: usize = 0x64;
const RESPONSE_ADDRESS: usize = 0x68;
const BUFFER: usize = 0x80;

const VALID: u32 = 1 << 7;
const ASSIGNED: u32 = 1 << 1;
const IDLE: u32 = 1 << 1;
/// This kind of interface, version 1, with accesses of any size; selected and locked.
const BUFFER_INTERFACE: u32 = 0x11 | 3 << 11 | 1 << 14 | 1 << 17 | 1 << 19;

pub struct Crb {
    page: Box<[u8; SIZE as usize]>,
}

impl Crb {
    /// `address` is below 4 GiB.
    pub fn new(address: u32) -> Self {
        let mut device = Self { page: Box::new([0; SIZE as usize]) };
        let buffer = address + BUFFER as u32;
        let size = SIZE as u32 - BUFFER as u32;
        for (register, value) in [
            (LOCALITY_STATE, VALID),
            (INTERFACE, BUFFER_INTERFACE),
            (STATUS, IDLE),
            (COMMAND_SIZE, size),
            (COMMAND_ADDRESS, buffer),
            (RESPONSE_SIZE, size),
            (RESPONSE_ADDRESS, buffer),
        ] {
            device.set(register, value);
        }
        device
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        let held = self.page.get(offset as usize..).unwrap_or_default();
        data.iter_mut().zip(held).for_each(|(byte, held)| *byte = *held);
    }

    /// `execute` gets a command, as far as it fits the buffer, and returns the response.
    pub fn write(&mut self, offset: u64, data: &[u8], execute: impl FnOnce(&[u8]) -> Vec<u8>) {
        match (offset as usize, data.first().map_or(0, |bits| bits & 3)) {
            (at @ BUFFER.., _) => self.put(at, data),
            (LOCALITY_CONTROL, bits @ (1 | 2)) => {
                let is_granted = bits == 1;
                self.set(LOCALITY_STATE, VALID | if is_granted { ASSIGNED } else { 0 });
                self.set(LOCALITY_STATUS, is_granted.into());
            }
            (REQUEST, bits @ (1 | 2)) => self.set(STATUS, if bits == 1 { 0 } else { IDLE }),
            (START, 1) => {
                let buffer = &self.page[BUFFER..];
                let size = u32::from_be_bytes([buffer[2], buffer[3], buffer[4], buffer[5]]);
                let response = execute(&buffer[..buffer.len().min(size as usize)]);
                self.put(BUFFER, &response);
            }
            _ => {}
        }
    }

    fn set(&mut self, register: usize, value: u32) {
        self.put(register, &value.to_le_bytes());
    }

    fn put(&mut self, at: usize, data: &[u8]) {
        let place = self.page.get_mut(at..).unwrap_or_default();
        place.iter_mut().zip(data).for_each(|(held, byte)| *held = *byte);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_access_moves_the_buffer_or_reaches_past_it() {
        let mut device = Crb::new(0xfed4_0000);
        let mut rng = fastrand::Rng::with_seed(1);
        let places = device.page[COMMAND_SIZE..BUFFER].to_vec();
        let mut commands = 0;
        for _ in 0..100_000 {
            let offset = [rng.u64(..0x90), SIZE - rng.u64(1..9)][rng.usize(..2)];
            let mut data = Vec::from_iter((0..rng.usize(..9)).map(|_| rng.u8(..)));
            device.write(offset, &data, |command| {
                assert!(command.len() <= SIZE as usize - BUFFER);
                commands += 1;
                vec![0xff; 5000]
            });
            device.read(offset, &mut data);
        }
        assert!(commands > 0 && device.page[COMMAND_SIZE..BUFFER] == places);
    }
}
