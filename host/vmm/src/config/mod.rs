//! What the VM is to be, from Firecracker's JSON shapes.
//!
//! A `…Body` is what a client sent, and the type without that suffix has been checked. No field is
//! ignored: one that asks for something that the monitor lacks is refused by name.

mod boot_source;
mod drive;
mod json;
mod machine;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;

pub use boot_source::{BootFile, BootSource, BootSourceBody};
pub use drive::{Backing, Drive, DriveBody};
pub use json::{OtherFields, parse};
pub use machine::{MachineBody, MachineConfig};

use crate::error::{Context, Error, ensure};
use crate::layout::MAX_VIRTIO_DEVICES;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Default)]
pub struct Config {
    pub machine: MachineConfig,
    boot_source: Option<BootSource>,
    /// In the order of their first appearance.
    drives: Vec<Drive>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct FileBody {
    boot_source: BootSourceBody,
    machine_config: Option<MachineBody>,
    drives: Option<Vec<DriveBody>>,
    #[serde(flatten)]
    others: OtherFields,
}

impl Config {
    /// `path` may be a pipe.
    pub fn from_file(path: &Path) -> Result<Self, Error> {
        let mut json = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut json))
            .context(format!("cannot read {}", path.display()))?;
        ensure!(json.len() as u64 <= MAX_FILE_BYTES, "{} is over 1 MiB", path.display());
        Self::from_json(&json).context(path.display())
    }

    pub fn from_json(json: &[u8]) -> Result<Self, Error> {
        let body: FileBody = parse(json)?;
        body.others.refuse(&[
            "balloon",
            "cpu-config",
            "entropy",
            "logger",
            "memory-hotplug",
            "metrics",
            "mmds-config",
            "network-interfaces",
            "pmem",
            "vsock",
        ])?;
        let mut config = Self::default();
        if let Some(machine) = body.machine_config {
            config.machine = machine.check()?;
        }
        config.set_boot_source(body.boot_source.check()?);
        for drive in body.drives.unwrap_or_default() {
            let drive = drive.check()?;
            ensure!(config.drive(&drive.id).is_none(), "two drives have the ID {}", drive.id);
            config.set_drive(drive)?;
        }
        Ok(config)
    }

    pub fn boot_source(&self) -> Result<&BootSource, Error> {
        self.boot_source.as_ref().ok_or_else(|| Error::new("no kernel: PUT /boot-source first"))
    }

    pub fn set_boot_source(&mut self, source: BootSource) {
        self.boot_source = Some(source);
    }

    pub fn drive(&self, id: &str) -> Option<&Drive> {
        self.drives.iter().find(|drive| drive.id == id)
    }

    /// In the guest's order: the root device is `/dev/vda`.
    pub fn drives(&self) -> impl Iterator<Item = &Drive> {
        self.root().into_iter().chain(self.drives.iter().filter(|drive| !drive.is_root))
    }

    /// Adds `drive`, or replaces the one with its ID.
    pub fn set_drive(&mut self, drive: Drive) -> Result<(), Error> {
        if let Some(root) = self.root() {
            ensure!(
                !drive.is_root || root.id == drive.id,
                "{} is the root device already",
                root.id
            );
        }
        if let Some(old) = self.drives.iter_mut().find(|old| old.id == drive.id) {
            *old = drive;
        } else {
            ensure!(
                self.drives.len() < MAX_VIRTIO_DEVICES,
                "a microVM has room for {MAX_VIRTIO_DEVICES} drives"
            );
            self.drives.push(drive);
        }
        Ok(())
    }

    /// What the kernel's command line must say of the root device. `signed` is where the drive's
    /// release says that the root file system is.
    pub fn root_arguments(&self, signed: Option<&str>) -> Vec<String> {
        let Some(root) = self.root() else { return Vec::new() };
        let device = match &root.partuuid {
            Some(uuid) => format!("root=PARTUUID={uuid}"),
            None => format!("root={}", signed.unwrap_or("/dev/vda")),
        };
        vec![device, if root.read_only { "ro" } else { "rw" }.to_owned()]
    }

    fn root(&self) -> Option<&Drive> {
        self.drives.iter().find(|drive| drive.is_root)
    }
}
