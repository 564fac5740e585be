//! A transport and its device in a snapshot. Saved state may be a tenant's, so it is put back through
//! the same checks as a driver's writes.

use std::io;

use serde::{Deserialize, Serialize};

use super::common::{Common, DRIVER_OK, FEATURES_OK, Registers};
use crate::virtio::{DeviceState, Interrupt};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransportState {
    device_type: u32,
    #[serde(flatten)]
    registers: Registers,
    causes: u32,
    config_generation: u32,
    is_broken: bool,
    device: DeviceState,
}

impl Common {
    /// For a paused device.
    pub fn save(&self) -> io::Result<TransportState> {
        Ok(TransportState {
            device_type: self.device.device_type(),
            registers: self.registers.clone(),
            causes: self.line.causes(),
            config_generation: self.line.config_generation(),
            is_broken: self.line.is_broken(),
            device: self.device.save()?,
        })
    }

    /// For a new transport, whose device is paused. It touches no guest memory.
    pub fn restore(&mut self, saved: TransportState) -> io::Result<()> {
        if saved.device_type != self.device.device_type()
            || saved.registers.queues.len() != self.registers.queues.len()
        {
            return Err(io::Error::other("it was another kind of device"));
        }
        self.registers = saved.registers;
        if self.registers.status & FEATURES_OK != 0 && !self.features_are_acceptable() {
            return Err(io::Error::other("the guest uses features that it now lacks"));
        }
        if saved.is_broken {
            self.line.needs_reset();
        } else if self.registers.status & DRIVER_OK != 0 {
            self.activate().map_err(io::Error::other)?;
        }
        self.device.restore(saved.device)?;
        self.line.restore(saved.causes, saved.config_generation, self.kicks.len());
        Ok(())
    }
}
