//! Adds a device to a running VM's PCI bus, or takes one away. A refusal changes nothing.

use super::{Running, Step};
use crate::config::{Backing, Config, DeviceId, DriveBody, InterfaceBody, PmemConfig};
use crate::devices::{DeviceHandles, Devices, open_disk};
use crate::error::{Context, Error, ensure};

impl Running {
    pub fn plug_drive(&mut self, body: DriveBody) -> Result<Step, Error> {
        let id = DeviceId::Drive(body.drive_id.clone());
        self.ensure_pluggable(&id, body.is_root_device)?;
        ensure!(
            body.socket.is_none() || self.machine.shares_memory(),
            "a vhost-user drive can be added only to a microVM that was started with one"
        );
        let daemon_socket = self.daemon_socket.clone();
        Ok(Step::Blocking(Box::new(move || {
            let drive = body.check(None)?;
            let is_local = !matches!(drive.backing, Backing::Remote(_));
            let disk = is_local.then(|| open_disk(&drive, &daemon_socket)).transpose()?;
            Ok(Box::new(move |main| {
                let running = main.running()?;
                // Another request may have taken its ID or its place meanwhile.
                running.ensure_pluggable(&id, false)?;
                running.plug(&id, |config, devices, opened| {
                    devices.add_drive(&drive, |_| disk.context("it has no disk"), opened)?;
                    config.set_drive(drive)
                })
            }))
        })))
    }

    pub fn plug_interface(&mut self, body: InterfaceBody) -> Result<Step, Error> {
        let id = DeviceId::Interface(body.iface_id.clone());
        self.ensure_pluggable(&id, false)?;
        self.plug(&id, |config, devices, opened| {
            config.set_interface(body)?;
            let added = config.interfaces.last().context("it was not added")?;
            devices.add_interface(added, None, opened)
        })
    }

    pub fn plug_pmem(&mut self, pmem: PmemConfig) -> Result<Step, Error> {
        let id = DeviceId::Pmem(pmem.id.clone());
        self.ensure_pluggable(&id, pmem.root_device)?;
        let space = self.machine.vm.clone();
        self.plug(&id, |config, devices, opened| {
            config.set_pmem(pmem.clone())?;
            devices.add_pmem(&pmem, opened)?;
            devices.map_pmem(&pmem.id, space)
        })
    }

    pub fn unplug(&mut self, id: &DeviceId) -> Result<Step, Error> {
        let pci = self.machine.pci()?;
        self.monitor.reconfigure(|config| config.remove(id))?;
        pci.unplug(id);
        self.devices.remove(id);
        let metrics = &self.monitor.metrics;
        match id {
            DeviceId::Drive(id) => {
                self.monitor.state().drives.remove(id);
                metrics.remove_group("block", id);
                metrics.remove_group("vhost_user_block", id);
            }
            DeviceId::Interface(id) => metrics.remove_group("net", id),
            DeviceId::Pmem(id) => metrics.remove_group("pmem", id),
            _ => {}
        }
        Ok(Step::Done(None))
    }

    fn ensure_pluggable(&self, id: &DeviceId, is_root: bool) -> Result<(), Error> {
        self.machine.pci()?;
        let config = self.monitor.config();
        ensure!(!config.device_ids().contains(id), "there is a {id} already");
        ensure!(!is_root, "a root device cannot be added once the microVM runs");
        config.check_room_for(1)
    }

    fn plug(
        &mut self,
        id: &DeviceId,
        add: impl FnOnce(&mut Config, &mut Devices, &mut DeviceHandles) -> Result<(), Error>,
    ) -> Result<Step, Error> {
        let pci = self.machine.pci()?;
        let mut opened = DeviceHandles::default();
        let added = self.monitor.reconfigure(|config| {
            add(config, &mut self.devices, &mut opened)?;
            opened.virtio.drain(..).try_for_each(|(id, device)| pci.plug(id, device))
        });
        added.inspect_err(|_| self.devices.remove(id))?;
        self.monitor.state().drives.extend(opened.verified);
        self.monitor.metrics.add_groups(opened.metrics);
        Ok(Step::Done(None))
    }
}
