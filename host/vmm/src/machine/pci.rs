//! The virtio devices on the PCI bus: which has which place, and their wiring to KVM.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use kvm_bindings::{
    KVM_IRQ_ROUTING_MSI, KvmIrqRouting, kvm_irq_routing_entry, kvm_irq_routing_msi,
};
use kvm_ioctls::{IoEventAddress, NoDatamatch};
use rekindle_devices::transport::pci::{
    BAR_SIZE, DEVICE_NUMBERS, Hypervisor, MAX_VECTORS, Message, PciBus, PciState, PciTransport,
};
use rekindle_devices::virtio::VirtioDevice;
use serde::{Deserialize, Serialize};
use vmm_sys_util::eventfd::EventFd;

use super::vm::Vm;
use crate::arch::{self, layout};
use crate::config::DeviceId;
use crate::error::{Context, Error, ensure};
use crate::sync::lock;

/// By interrupt number. KVM takes only its whole table at once.
type Routes = Arc<Mutex<BTreeMap<u32, Message>>>;

pub struct PciDevices {
    pub bus: Arc<PciBus>,
    vm: Arc<Vm>,
    routes: Routes,
    numbers: Mutex<BTreeMap<DeviceId, u8>>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedPciDevice {
    id: DeviceId,
    number: u8,
    state: PciState,
}

impl PciDevices {
    pub fn new(vm: Arc<Vm>) -> Self {
        Self { bus: Arc::default(), vm, routes: Arc::default(), numbers: Mutex::default() }
    }

    /// At the first free place. A running guest finds it when it scans the bus.
    pub fn plug(&self, id: DeviceId, device: Box<dyn VirtioDevice>) -> Result<(), Error> {
        let free = DEVICE_NUMBERS.into_iter().find(|&number| self.is_free(number));
        self.plug_at(free.context("the PCI bus is full")?, id, device, None)
    }

    fn is_free(&self, number: u8) -> bool {
        self.bus.with(number, |place| place.is_none()) == Some(true)
    }

    fn plug_at(
        &self,
        number: u8,
        id: DeviceId,
        device: Box<dyn VirtioDevice>,
        saved: Option<PciState>,
    ) -> Result<(), Error> {
        let first_irq = layout::FIRST_MESSAGE_IRQ + u32::from(number) * MAX_VECTORS as u32;
        let wiring =
            Box::new(Wiring { vm: self.vm.clone(), routes: self.routes.clone(), first_irq });
        let bar = layout::PCI_MEMORY.start + u64::from(number) * BAR_SIZE;
        let mut transport = PciTransport::new(device, self.vm.memory.clone(), bar as u32, wiring)
            .context(format_args!("cannot connect {id}"))?;
        if let Some(saved) = saved {
            transport.restore(saved).context(format_args!("cannot restore its {id}"))?;
        }
        self.bus.with(number, |place| *place = Some(transport));
        lock(&self.numbers).insert(id, number);
        Ok(())
    }

    /// Whether or not the guest has let go of it.
    pub fn unplug(&self, id: &DeviceId) {
        let number = lock(&self.numbers).remove(id);
        if let Some(device) = number.and_then(|number| self.bus.with(number, Option::take)?) {
            device.unplug();
        }
    }

    /// For the end of the process, so KVM is not told.
    pub fn drop_all(&self) {
        DEVICE_NUMBERS.for_each(|number| drop(self.bus.with(number, Option::take)));
    }

    /// The devices are paused.
    pub fn save(&self) -> Result<Vec<SavedPciDevice>, Error> {
        let numbers = lock(&self.numbers).clone();
        let saved = numbers.into_iter().filter_map(|(id, number)| {
            let state = self.bus.with(number, |place| place.as_ref().map(PciTransport::save))??;
            let state = state.context(format_args!("cannot save {id}"));
            Some(state.map(|state| SavedPciDevice { id, number, state }))
        });
        saved.collect()
    }

    pub fn restore(
        &self,
        devices: Vec<(DeviceId, Box<dyn VirtioDevice>)>,
        saved: Vec<SavedPciDevice>,
    ) -> Result<(), Error> {
        let mut devices = BTreeMap::from_iter(devices);
        ensure!(devices.len() == saved.len(), "it has a wrong number of devices");
        for SavedPciDevice { id, number, state } in saved {
            let device = devices.remove(&id).filter(|_| self.is_free(number));
            let device = device.context(format_args!("its {id} has no place on the PCI bus"))?;
            self.plug_at(number, id, device, Some(state))?;
        }
        Ok(())
    }
}

/// Of one device.
struct Wiring {
    vm: Arc<Vm>,
    routes: Routes,
    first_irq: u32,
}

impl Hypervisor for Wiring {
    fn connect_vector(&self, vector: usize, line: &EventFd, message: Message) -> io::Result<()> {
        let irq = self.first_irq + vector as u32;
        let mut routes = lock(&self.routes);
        // A guest masks and unmasks a vector more often than it changes it.
        if routes.get(&irq) != Some(&message) {
            let mut new = routes.clone();
            new.insert(irq, message);
            let entries = Vec::from_iter(arch::line_routes().chain(new.iter().map(message_route)));
            let table = KvmIrqRouting::from_entries(&entries).map_err(io::Error::other)?;
            self.vm.fd.set_gsi_routing(&table)?;
            *routes = new;
        }
        Ok(self.vm.fd.register_irqfd(line, irq)?)
    }

    fn disconnect_vector(&self, vector: usize, line: &EventFd) {
        // It fails only for a descriptor that is no eventfd.
        let _ = self.vm.fd.unregister_irqfd(line, self.first_irq + vector as u32);
    }

    fn connect_kick(&self, address: u64, kick: &EventFd) -> io::Result<()> {
        Ok(self.vm.fd.register_ioevent(kick, &IoEventAddress::Mmio(address), NoDatamatch)?)
    }

    fn disconnect_kick(&self, address: u64, kick: &EventFd) {
        // It fails if connecting did.
        let _ = self.vm.fd.unregister_ioevent(kick, &IoEventAddress::Mmio(address), NoDatamatch);
    }
}

fn message_route((&gsi, &Message { address, data }): (&u32, &Message)) -> kvm_irq_routing_entry {
    let mut entry = kvm_irq_routing_entry { gsi, type_: KVM_IRQ_ROUTING_MSI, ..Default::default() };
    let address_hi = (address >> 32) as u32;
    entry.u.msi =
        kvm_irq_routing_msi { address_lo: address as u32, address_hi, data, ..Default::default() };
    entry
}
