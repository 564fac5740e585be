//! The part of a configuration file that a snapshot keeps: the machine and its devices.

use serde::Deserialize;

use super::drive::DriveBody;
use super::machine::MachineBody;
use super::memory_hotplug::MemoryHotplugConfig;
use super::network::{InterfaceBody, MmdsConfig};
use super::pmem::PmemConfig;
use super::small_devices::{BalloonConfig, EntropyConfig, VsockBody};
use super::vm::Config;
use crate::error::{Error, ensure};

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Hardware {
    pub machine_config: Option<MachineBody>,
    pub drives: Option<Vec<DriveBody>>,
    pub network_interfaces: Option<Vec<InterfaceBody>>,
    pub mmds_config: Option<MmdsConfig>,
    pub vsock: Option<VsockBody>,
    pub balloon: Option<BalloonConfig>,
    pub entropy: Option<EntropyConfig>,
    pub pmem: Option<Vec<PmemConfig>>,
    pub memory_hotplug: Option<MemoryHotplugConfig>,
}

impl Hardware {
    pub fn check(self) -> Result<Config, Error> {
        let mut config =
            Config { balloon: self.balloon, entropy: self.entropy, ..Config::default() };
        self.machine_config.map_or(Ok(()), |body| config.set_machine(&body))?;
        for body in self.drives.unwrap_or_default() {
            let id = &body.drive_id;
            ensure!(config.drive(id).is_err(), "two drives have the ID {id}");
            config.set_drive(body.check(None)?)?;
            config.check()?;
        }
        for body in self.network_interfaces.unwrap_or_default() {
            config.set_interface(body)?;
            config.check()?;
        }
        for pmem in self.pmem.unwrap_or_default() {
            config.set_pmem(pmem)?;
            config.check()?;
        }
        config.machine.hotplug = self.memory_hotplug;
        self.mmds_config.map_or(Ok(()), |mmds| config.set_mmds(mmds))?;
        config.vsock = self.vsock.map(|body| body.check(None)).transpose()?;
        config.check().map(|()| config)
    }
}
