//! A transport and its device in a snapshot. Saved state may be a tenant's, so it is put back through
//! the same checks as a driver's writes.

use std::io;

use serde::{Deserialize, Serialize};
use virtio_queue::QueueState;

use super::{DRIVER_OK, FEATURES_OK, Transport};
use crate::virtio::{DeviceState, Interrupt};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransportState {
    device_type: u32,
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: u32,
    queues: Vec<SavedQueue>,
    causes: u32,
    config_generation: u32,
    is_broken: bool,
    device: DeviceState,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedQueue {
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Transport {
    /// For a paused device.
    pub fn save(&self) -> io::Result<TransportState> {
        let registers = &self.registers;
        let queue = |&QueueState { size, ready, desc_table, avail_ring, used_ring, .. }| {
            SavedQueue { size, ready, desc_table, avail_ring, used_ring }
        };
        Ok(TransportState {
            device_type: self.device.device_type(),
            status: registers.status,
            device_features_page: registers.device_features_page,
            driver_features_page: registers.driver_features_page,
            driver_features: registers.driver_features,
            selected_queue: registers.selected_queue,
            queues: registers.queues.iter().map(queue).collect(),
            causes: self.line.causes(),
            config_generation: self.line.config_generation(),
            is_broken: self.line.is_broken(),
            device: self.device.save()?,
        })
    }

    /// For a new transport, whose device is paused. It touches no guest memory.
    pub fn restore(&mut self, saved: TransportState) -> io::Result<()> {
        let registers = &mut self.registers;
        if saved.device_type != self.device.device_type()
            || saved.queues.len() != registers.queues.len()
        {
            return Err(io::Error::other("it was another kind of device"));
        }
        registers.status = saved.status;
        registers.device_features_page = saved.device_features_page;
        registers.driver_features_page = saved.driver_features_page;
        registers.driver_features = saved.driver_features;
        registers.selected_queue = saved.selected_queue;
        for (queue, saved) in registers.queues.iter_mut().zip(saved.queues) {
            let SavedQueue { size, ready, desc_table, avail_ring, used_ring } = saved;
            *queue = QueueState { size, ready, desc_table, avail_ring, used_ring, ..*queue };
        }
        if saved.status & FEATURES_OK != 0 && !self.features_are_acceptable() {
            return Err(io::Error::other("the guest uses features that it now lacks"));
        }
        if saved.is_broken {
            self.line.needs_reset();
        } else if saved.status & DRIVER_OK != 0 {
            self.activate().map_err(io::Error::other)?;
        }
        self.device.restore(saved.device)?;
        self.line.restore(saved.causes, saved.config_generation);
        Ok(())
    }
}
