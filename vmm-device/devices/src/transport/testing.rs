//! A device for the transports' tests.

use std::io;
use std::sync::{Arc, Mutex};

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;

use crate::virtio::{ActivateError, Activation, DeviceState, VirtioDevice};

pub const OFFERED: u64 = 1 << VIRTIO_F_VERSION_1 | 0b101;

/// A device that shows its activation to the test, and checks the transport's side of the trait.
pub struct Probe(pub Arc<Mutex<Option<Activation>>>);

impl VirtioDevice for Probe {
    fn device_type(&self) -> u32 {
        42
    }

    fn features(&self) -> u64 {
        OFFERED
    }

    fn queue_sizes(&self) -> &[u16] {
        &[16, 64]
    }

    fn read_config(&self, offset: u64, data: &mut [u8]) {
        crate::virtio::read_space(b"config", offset, data);
    }

    fn activate(&mut self, activation: Activation) -> Result<(), ActivateError> {
        assert_eq!(activation.features & !OFFERED, 0);
        assert_eq!(activation.queues.len(), 2);
        assert!(self.0.lock().unwrap().replace(activation).is_none(), "activated twice");
        Ok(())
    }

    fn reset(&mut self) {
        *self.0.lock().unwrap() = None;
    }

    fn save(&self) -> io::Result<DeviceState> {
        Ok(DeviceState::default())
    }

    fn restore(&mut self, _: DeviceState) -> io::Result<()> {
        Ok(())
    }
}
