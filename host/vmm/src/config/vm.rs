//! The checked configuration of a whole VM, and the rules between its parts.

use rekindle_devices::limiter::Limits;
use rekindle_disk::config::ImageSpec;
use rekindle_format::snapshot::{MAX_DEVICES, MAX_MMIO_DEVICES};
use serde_json::{Value, json};

use super::attestation::AttestationConfig;
use super::boot_source::BootSource;
use super::cpu::{CpuTemplate, StaticTemplate};
use super::device_id::DeviceId;
use super::drive::{Backing, Drive};
use super::machine::{MachineBody, MachineConfig};
use super::network::{Interface, InterfaceBody, MmdsConfig};
use super::patching::{PatchName, PatchingConfig};
use super::pmem::PmemConfig;
use super::small_devices::{BalloonConfig, EntropyConfig, SerialConfig, VsockConfig};
use crate::error::{Context, Error, ensure};

/// Firecracker refuses too many devices only at the start, so this is far more than can run.
const MAX_CONFIGURED_DEVICES: usize = 256;

/// Change a copy, and keep that if [`Config::check`] passes.
#[derive(Clone, Default)]
pub struct Config {
    pub machine: MachineConfig,
    pub cpu: CpuTemplate,
    pub(super) boot_source: Option<BootSource>,
    /// What a snapshot says that its guest was booted from. It is only shown.
    pub(super) former_boot_source: Option<Value>,
    /// In the order of their first appearance, as are the interfaces.
    pub(super) drives: Vec<Drive>,
    pub interfaces: Vec<Interface>,
    pub mmds: Option<MmdsConfig>,
    pub vsock: Option<VsockConfig>,
    pub balloon: Option<BalloonConfig>,
    pub entropy: Option<EntropyConfig>,
    pub pmem: Vec<PmemConfig>,
    /// Whether the virtio devices are on PCI. A flag or a snapshot decides, and no request.
    pub has_pci: bool,
    pub serial: SerialConfig,
    /// A snapshot keeps it with its patches.
    pub patching: Option<PatchingConfig>,
    pub attestation: Option<AttestationConfig>,
}

impl Config {
    /// What must hold between the parts.
    pub fn check(&self) -> Result<(), Error> {
        ensure!(
            self.device_ids().len() <= MAX_CONFIGURED_DEVICES,
            "a microVM has room for at most {MAX_DEVICES} devices"
        );
        if let Some(balloon) = self.balloon {
            let memory = self.machine.memory_mib;
            ensure!(
                balloon.amount_mib <= memory,
                "the balloon's `amount_mib` is over the {memory} MiB of memory"
            );
        }
        self.machine.hotplug.map_or(Ok(()), |hotplug| hotplug.check())
    }

    /// What must hold for the VM to start.
    pub fn check_room(&self) -> Result<(), Error> {
        self.machine.hotplug.map_or(Ok(()), |hotplug| hotplug.check_room())?;
        self.check_room_for(0)
    }

    pub fn check_room_for(&self, more_devices: usize) -> Result<(), Error> {
        let room = if self.has_pci { MAX_DEVICES } else { MAX_MMIO_DEVICES };
        ensure!(
            self.device_ids().len() + more_devices <= room,
            "a microVM has room for {MAX_MMIO_DEVICES} devices, or {MAX_DEVICES} with --enable-pci"
        );
        Ok(())
    }

    pub fn device_ids(&self) -> Vec<DeviceId> {
        let drives = self.drives.iter().map(|it| DeviceId::Drive(it.id.clone()));
        let interfaces =
            self.interfaces.iter().map(|it| DeviceId::Interface(it.body.iface_id.clone()));
        let pmem = self.pmem.iter().map(|it| DeviceId::Pmem(it.id.clone()));
        let single = [
            self.vsock.as_ref().map(|_| DeviceId::Vsock),
            self.balloon.map(|_| DeviceId::Balloon),
            self.entropy.map(|_| DeviceId::Entropy),
            self.machine.hotplug.map(|_| DeviceId::MemoryHotplug),
        ];
        drives.chain(interfaces).chain(pmem).chain(single.into_iter().flatten()).collect()
    }

    pub fn remove(&mut self, device: &DeviceId) -> Result<(), Error> {
        ensure!(self.device_ids().contains(device), "there is no {device}");
        ensure!(
            self.root_id().as_ref() != Some(device),
            "{device} is the root device, so it stays"
        );
        match device {
            DeviceId::Drive(id) => self.drives.retain(|it| it.id != *id),
            DeviceId::Pmem(id) => self.pmem.retain(|it| it.id != *id),
            DeviceId::Interface(id) => {
                self.interfaces.retain(|it| it.body.iface_id != *id);
                self.mmds.iter_mut().for_each(|mmds| mmds.network_interfaces.retain(|it| it != id));
                self.mmds.take_if(|mmds| mmds.network_interfaces.is_empty());
            }
            _ => return Err(Error::new(format!("the {device} cannot be removed"))),
        }
        Ok(())
    }

    /// Whether nothing is set that a snapshot would bring.
    pub fn is_blank(&self) -> bool {
        let has_guest =
            self.boot_source.is_some() || self.patching.is_some() || self.attestation.is_some();
        self.device_ids().is_empty() && !has_guest && self.machine == MachineConfig::default()
    }

    pub fn needs_daemon_or_attester(&self) -> bool {
        self.drives.iter().any(|drive| matches!(drive.backing, Backing::Verified(_)))
            || self.boot_source.as_ref().is_some_and(|source| source.image.is_some())
            || self.patching.is_some()
            || self.attestation.is_some()
    }

    /// The body of `GET /vm/config`.
    pub fn to_json(&self) -> Value {
        let no_source = json!({ "kernel_image_path": "", "initrd_path": null, "boot_args": null });
        let no_source = self.former_boot_source.clone().unwrap_or(no_source);
        let vsock = |it: &VsockConfig| json!({ "guest_cid": it.cid, "uds_path": it.socket.path() });
        let entropy =
            |it: EntropyConfig| json!({ "rate_limiter": Limits::merge(None, it.rate_limiter) });
        json!({
            "balloon": self.balloon,
            "boot-source": self.boot_source.as_ref().map_or(no_source, |source| json!(source.body)),
            "cpu-config": null,
            "drives": Vec::from_iter(self.drives().map(|drive| &drive.body)),
            "entropy": self.entropy.map(entropy),
            "logger": null,
            "machine-config": self.machine,
            "memory-hotplug": self.machine.hotplug,
            "metrics": null,
            "mmds-config": self.mmds,
            "network-interfaces": Vec::from_iter(self.interfaces.iter().map(|it| &it.body)),
            "pmem": self.pmem,
            "vsock": self.vsock.as_ref().map(vsock),
        })
    }

    pub fn set_machine(&mut self, body: &MachineBody) -> Result<(), Error> {
        self.machine = body.replace(self.machine)?;
        self.patch_machine(body)
    }

    pub fn patch_machine(&mut self, body: &MachineBody) -> Result<(), Error> {
        self.machine = body.apply_to(self.machine)?;
        if body.cpu_template.is_some() {
            self.cpu = CpuTemplate::default();
        }
        Ok(())
    }

    pub fn set_cpu_template(&mut self, template: CpuTemplate) {
        self.cpu = template;
        self.machine.cpu_template = StaticTemplate::None;
    }

    pub fn boot_source(&self) -> Result<&BootSource, Error> {
        self.boot_source.as_ref().context("no kernel: PUT /boot-source first")
    }

    pub fn set_boot_source(&mut self, source: BootSource) {
        self.boot_source = Some(source);
    }

    pub fn drive(&self, id: &str) -> Result<&Drive, Error> {
        let found = self.drives.iter().find(|drive| drive.id == id);
        found.context(format_args!("there is no drive {id}"))
    }

    /// In the guest's order: the root device is `/dev/vda`.
    pub fn drives(&self) -> impl Iterator<Item = &Drive> {
        self.root().into_iter().chain(self.drives.iter().filter(|drive| !drive.is_root))
    }

    /// Adds `drive`, or replaces the one with its ID.
    pub fn set_drive(&mut self, drive: Drive) -> Result<(), Error> {
        if drive.is_root {
            self.ensure_no_root_but(&DeviceId::Drive(drive.id.clone()))?;
        }
        match self.drives.iter_mut().find(|old| old.id == drive.id) {
            Some(old) => *old = drive,
            None => self.drives.push(drive),
        }
        self.machine.shares_memory = self.drives.iter().any(|drive| drive.body.socket.is_some());
        Ok(())
    }

    /// Adds a pmem device, or replaces the one with its ID.
    pub fn set_pmem(&mut self, pmem: PmemConfig) -> Result<(), Error> {
        let pmem = pmem.check()?;
        if pmem.root_device {
            self.ensure_no_root_but(&DeviceId::Pmem(pmem.id.clone()))?;
        }
        match self.pmem.iter_mut().find(|old| old.id == pmem.id) {
            Some(old) => *old = pmem,
            None => self.pmem.push(pmem),
        }
        Ok(())
    }

    fn root_id(&self) -> Option<DeviceId> {
        let pmem = self.pmem.iter().find(|pmem| pmem.root_device);
        let pmem = pmem.map(|pmem| DeviceId::Pmem(pmem.id.clone()));
        self.root().map(|drive| DeviceId::Drive(drive.id.clone())).or(pmem)
    }

    fn ensure_no_root_but(&self, device: &DeviceId) -> Result<(), Error> {
        match self.root_id().filter(|root| root != device) {
            Some(root) => Err(Error::new(format!("{root} is the root device already"))),
            None => Ok(()),
        }
    }

    /// Adds an interface, or replaces the one with its ID.
    pub fn set_interface(&mut self, body: InterfaceBody) -> Result<(), Error> {
        for Interface { body: other, .. } in &self.interfaces {
            let clashes = body.guest_mac.is_some() && other.guest_mac == body.guest_mac;
            let id = &other.iface_id;
            ensure!(
                !clashes || *id == body.iface_id,
                "the interface {id} has that `guest_mac` already"
            );
        }
        match self.interfaces.iter_mut().find(|old| old.body.iface_id == body.iface_id) {
            Some(old) => *old = body.check(Some(old))?,
            None => self.interfaces.push(body.check(None)?),
        }
        Ok(())
    }

    pub fn set_mmds(&mut self, mmds: MmdsConfig) -> Result<(), Error> {
        for id in &mmds.network_interfaces {
            let exists = self.interfaces.iter().any(|it| it.body.iface_id == *id);
            ensure!(exists, "there is no network interface {id}");
        }
        self.mmds = Some(mmds.check()?);
        Ok(())
    }

    /// What the kernel's command line must say of the root device. `signed` is where the drive's
    /// release says that the root file system is.
    pub fn root_arguments(&self, signed: Option<&str>) -> Vec<String> {
        let arguments =
            |device, read_only| vec![device, if read_only { "ro" } else { "rw" }.to_owned()];
        if let Some(index) = self.pmem.iter().position(|pmem| pmem.root_device) {
            return arguments(format!("root=/dev/pmem{index}"), self.pmem[index].read_only);
        }
        let Some(root) = self.root() else { return Vec::new() };
        // Some clients send an empty one for none.
        let device = match root.body.partuuid.as_ref().filter(|uuid| !uuid.is_empty()) {
            Some(uuid) => format!("root=PARTUUID={uuid}"),
            None => format!("root={}", signed.unwrap_or("/dev/vda")),
        };
        arguments(device, root.read_only)
    }

    /// What `patch` leaves out is as for the VM's first verified drive.
    pub fn patch_spec(&self, patch: &PatchName) -> ImageSpec {
        patch.spec(self.drives().find_map(|drive| match &drive.backing {
            Backing::Verified(spec) => Some(&**spec),
            _ => None,
        }))
    }

    pub fn root(&self) -> Option<&Drive> {
        self.drives.iter().find(|drive| drive.is_root)
    }
}
