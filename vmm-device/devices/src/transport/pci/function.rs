//! One virtio device as a PCI function: its configuration space, and the registers behind its BAR.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::config_space::{
    COMMON, ConfigSpace, DEVICE, ISR, MSIX_PENDING, MSIX_TABLE, NOTIFY, NOTIFY_STRIDE, PAGE,
    WINDOW_DATA,
};
use super::hypervisor::{Hypervisor, MAX_VECTORS};
use super::msix::{Msix, NO_VECTOR};
use crate::transport::TransportState;
use crate::transport::common::{Common, Register};
use crate::transport::interrupt::Source;
use crate::virtio::{GuestRam, VirtioDevice, read_space};

/// A field of `virtio_pci_common_cfg`.
enum Field {
    Shared(Register),
    Vector(Source),
    QueueCount,
    QueueNotifyOffset,
}

pub struct PciTransport {
    common: Common,
    config: ConfigSpace,
    msix: Msix,
    hypervisor: Box<dyn Hypervisor>,
    /// Where the BAR was when the kicks were connected.
    connected_at: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct PciState {
    #[serde(flatten)]
    common: TransportState,
    #[serde(with = "hex")]
    config_space: Vec<u8>,
    #[serde(with = "hex")]
    msix_table: Vec<u8>,
    vectors: Vec<u16>,
}

impl PciTransport {
    /// The BAR starts at `bar`, and the guest may move it.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        memory: Arc<GuestRam>,
        bar: u32,
        hypervisor: Box<dyn Hypervisor>,
    ) -> io::Result<Self> {
        let vectors = device.queue_sizes().len() + 1;
        if vectors > MAX_VECTORS {
            return Err(io::Error::other("it has too many queues"));
        }
        let config = ConfigSpace::virtio(device.device_type(), vectors, bar);
        let msix = Msix::new(vectors)?;
        let common = Common::new(device, memory, msix.vectors.clone())?;
        Ok(Self { common, config, msix, hypervisor, connected_at: None })
    }

    pub(super) fn bar(&self) -> Option<u64> {
        self.config.bar()
    }

    pub(super) fn read_config(&self, at: usize, data: &mut [u8]) {
        self.config.read(at, data);
        if let Some((offset, len)) = self.config.window().filter(|_| at == WINDOW_DATA)
            && let Some(data) = data.get_mut(..len)
        {
            self.read(offset, data);
        }
    }

    pub(super) fn write_config(&mut self, at: usize, data: &[u8]) {
        self.config.write(at, data);
        if let Some((offset, len)) = self.config.window().filter(|_| at == WINDOW_DATA)
            && let Some(data) = data.get(..len)
        {
            self.write(offset, data);
        }
        self.connect();
    }

    /// `offset` is in the BAR.
    pub(super) fn read(&self, offset: u64, data: &mut [u8]) {
        let within = offset % PAGE;
        match offset - within {
            COMMON => {
                let value = self.field(within, data.len()).map_or(0, |it| self.read_field(it));
                read_space(&value.to_le_bytes(), 0, data);
            }
            ISR if within == 0 => {
                let causes = self.common.line.causes();
                self.common.line.acknowledge(causes);
                read_space(&[causes as u8], 0, data);
            }
            DEVICE => self.common.device.read_config(within, data),
            MSIX_TABLE => read_space(&self.msix.table, within, data),
            MSIX_PENDING => read_space(&self.msix.pending().to_le_bytes(), within, data),
            _ => data.fill(0),
        }
    }

    pub(super) fn write(&mut self, offset: u64, data: &[u8]) {
        let within = offset % PAGE;
        match offset - within {
            // A driver may write an address whole, or in halves.
            COMMON if data.len() == 8 => (offset..)
                .step_by(4)
                .zip(data.chunks(4))
                .for_each(|(at, half)| self.write(at, half)),
            COMMON => {
                let mut value = [0; 4];
                read_space(data, 0, &mut value);
                if let Some(field) = self.field(within, data.len()) {
                    self.write_field(field, u32::from_le_bytes(value));
                }
            }
            DEVICE => self.common.device.write_config(within, data),
            NOTIFY => self.common.kick((within / NOTIFY_STRIDE) as usize),
            MSIX_TABLE => {
                self.msix.write_table(within as usize, data);
                self.connect();
            }
            _ => {}
        }
    }

    fn field(&self, offset: u64, len: usize) -> Option<Field> {
        let half = (offset / 4 % 2) as u32;
        Some(Field::Shared(match (offset, len) {
            (0x00, 4) => Register::DeviceFeaturesSelect,
            (0x04, 4) => Register::DeviceFeatures,
            (0x08, 4) => Register::DriverFeaturesSelect,
            (0x0c, 4) => Register::DriverFeatures,
            (0x10, 2) => return Some(Field::Vector(Source::Config)),
            (0x12, 2) => return Some(Field::QueueCount),
            (0x14, 1) => Register::Status,
            (0x15, 1) => Register::ConfigGeneration,
            (0x16, 2) => Register::QueueSelect,
            (0x18, 2) => Register::QueueSize,
            (0x1a, 2) => {
                let queue = self.common.read(Register::QueueSelect);
                return Some(Field::Vector(Source::Queue(queue as usize)));
            }
            (0x1c, 2) => Register::QueueReady,
            (0x1e, 2) => return Some(Field::QueueNotifyOffset),
            (0x20 | 0x24, 4) => Register::QueueDescriptors(half),
            (0x28 | 0x2c, 4) => Register::QueueAvailable(half),
            (0x30 | 0x34, 4) => Register::QueueUsed(half),
            _ => return None,
        }))
    }

    fn read_field(&self, field: Field) -> u32 {
        match field {
            Field::Shared(register) => self.common.read(register),
            Field::Vector(source) => self.msix.vectors.get(source).into(),
            Field::QueueCount => self.common.kicks.len() as u32,
            Field::QueueNotifyOffset => self.common.read(Register::QueueSelect),
        }
    }

    fn write_field(&mut self, field: Field, value: u32) {
        let vectors = &self.msix.vectors;
        match field {
            Field::Shared(Register::Status) if value == 0 => {
                self.common.write(Register::Status, 0);
                vectors.sources().for_each(|source| vectors.choose(source, NO_VECTOR));
            }
            Field::Shared(register) => self.common.write(register, value),
            Field::Vector(source) => vectors.choose(source, value as u16),
            Field::QueueCount | Field::QueueNotifyOffset => {}
        }
    }

    fn connect(&mut self) {
        self.msix.connect(self.config.sends_messages(), &*self.hypervisor);
        self.move_kicks(self.config.bar());
    }

    fn move_kicks(&mut self, bar: Option<u64>) {
        let old = std::mem::replace(&mut self.connected_at, bar);
        for (queue, kick) in (0..).zip(&self.common.kicks).filter(|_| old != bar) {
            let offset = NOTIFY + queue * NOTIFY_STRIDE;
            old.inspect(|old| self.hypervisor.disconnect_kick(old + offset, kick));
            // If it fails, the guest's writes come to `write`.
            bar.inspect(|bar| _ = self.hypervisor.connect_kick(bar + offset, kick));
        }
    }

    /// Stops the device, whatever its driver is doing.
    pub fn unplug(mut self) {
        self.common.write(Register::Status, 0);
        self.msix.connect(false, &*self.hypervisor);
        self.move_kicks(None);
    }

    /// For a paused device.
    pub fn save(&self) -> io::Result<PciState> {
        let vectors = &self.msix.vectors;
        Ok(PciState {
            common: self.common.save()?,
            config_space: self.config.bytes.to_vec(),
            msix_table: self.msix.table.clone(),
            vectors: vectors.sources().map(|source| vectors.get(source)).collect(),
        })
    }

    /// For a new transport, whose device is paused. It touches no guest memory.
    pub fn restore(&mut self, saved: PciState) -> io::Result<()> {
        self.config.write(0, &saved.config_space);
        self.msix.write_table(0, &saved.msix_table);
        let vectors = &self.msix.vectors;
        vectors.sources().zip(saved.vectors).for_each(|(source, it)| vectors.choose(source, it));
        self.connect();
        self.common.restore(saved.common)
    }
}
