//! Routes a vCPU's memory accesses to devices. Where there is none, reads give ones and writes are
//! lost. Each device has its own lock, so one that is busy holds up no other.

use std::sync::{Arc, Mutex};

use rekindle_devices::counters;
use rekindle_devices::transport::TransportState;
use rekindle_devices::transport::mmio::MmioTransport;
use rekindle_devices::virtio::VirtioDevice;
use serde::{Deserialize, Serialize};

use super::boot_timer::BootTimer;
use super::pci::{PciDevices, SavedPciDevice};
use crate::arch::{PlatformDevices, PlatformState, layout};
use crate::attestation::Attestation;
use crate::config::DeviceId;
use crate::console::{Console, UartState};
use crate::error::{Context, Error, ensure};
use crate::guest_link::GuestLink;
use crate::sync::lock;

counters!(Exits { exit_mmio_read, exit_mmio_write, failures });

pub struct Bus {
    pub console: Arc<Console>,
    pub platform: PlatformDevices,
    pub boot_timer: Option<BootTimer>,
    pub link: Arc<GuestLink>,
    pub tpm: Option<Arc<Attestation>>,
    /// In the order of [`layout::virtio_slots`].
    pub virtio: Vec<Mutex<Option<MmioTransport>>>,
    /// With it, there is no virtio-mmio device.
    pub pci: Option<PciDevices>,
    pub exits: Arc<Exits>,
}

#[derive(Serialize, Deserialize)]
pub struct BusState {
    uart: UartState,
    #[serde(flatten)]
    platform: PlatformState,
    virtio: Vec<TransportState>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pci: Option<Vec<SavedPciDevice>>,
}

impl Bus {
    pub fn read(&self, address: u64, data: &mut [u8]) {
        self.exits.exit_mmio_read.add(1);
        data.fill(0xff);
        match self.tpm_at(address) {
            Some((tpm, offset)) => tpm.read(offset, data),
            None if let Some(pci) = &self.pci => pci.bus.read(address, data),
            None => self.with_virtio(address, |transport, offset| transport.read(offset, data)),
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        self.exits.exit_mmio_write.add(1);
        match &self.boot_timer {
            Some(timer) if address == layout::BOOT_TIMER => timer.write(data),
            _ if address == layout::DOORBELL => self.link.ring(data),
            _ if let Some((tpm, offset)) = self.tpm_at(address) => tpm.write(offset, data),
            _ if let Some(pci) = &self.pci => pci.bus.write(address, data),
            _ => self.with_virtio(address, |transport, offset| transport.write(offset, data)),
        }
    }

    /// The devices are paused.
    pub fn save(&self) -> Result<BusState, Error> {
        let virtio =
            self.virtio.iter().filter_map(|slot| lock(slot).as_ref().map(MmioTransport::save));
        let virtio = virtio.collect::<Result<_, _>>().context("cannot save a device")?;
        let pci = self.pci.as_ref().map(PciDevices::save).transpose()?;
        Ok(BusState { uart: self.console.save(), platform: self.platform.save(), virtio, pci })
    }

    pub fn restore(
        &self,
        saved: BusState,
        for_pci: Vec<(DeviceId, Box<dyn VirtioDevice>)>,
    ) -> Result<(), Error> {
        ensure!(saved.virtio.len() == self.virtio.len(), "it has a wrong number of devices");
        self.console.restore(saved.uart)?;
        self.platform.restore(saved.platform);
        for (index, (slot, state)) in self.virtio.iter().zip(saved.virtio).enumerate() {
            let restored = lock(slot).as_mut().map_or(Ok(()), |transport| transport.restore(state));
            restored.context(format!("cannot restore its virtio device {index}"))?;
        }
        self.pci.as_ref().zip(saved.pci).map_or(Ok(()), |(pci, saved)| pci.restore(for_pci, saved))
    }

    /// Drops the virtio devices, even while vCPUs run.
    pub fn unplug_all(&self) {
        self.pci.iter().for_each(PciDevices::drop_all);
        for slot in &self.virtio {
            lock(slot).take();
        }
    }

    fn tpm_at(&self, address: u64) -> Option<(&Attestation, u64)> {
        let tpm = self.tpm.as_deref().filter(|_| layout::TPM.contains(&address))?;
        Some((tpm, address - layout::TPM.start))
    }

    fn with_virtio(&self, address: u64, access: impl FnOnce(&mut MmioTransport, u64)) {
        if let Some((index, offset)) = layout::find_virtio_slot(address)
            && let Some(slot) = self.virtio.get(index)
            && let Some(transport) = lock(slot).as_mut()
        {
            access(transport, offset);
        }
    }
}
