//! `--config-file`: the bodies of many requests in one object.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::attestation::AttestationConfig;
use super::boot_source::BootSourceBody;
use super::drive::DriveBody;
use super::hardware::Hardware;
use super::json::{parse, read_file};
use super::machine::MachineBody;
use super::memory_hotplug::MemoryHotplugConfig;
use super::network::{InterfaceBody, MmdsConfig};
use super::patching::PatchingConfig;
use super::pmem::PmemConfig;
use super::small_devices::{BalloonConfig, EntropyConfig, SerialConfig, VsockBody};
use super::snapshot::LoadBody;
use super::vm::Config;
use crate::error::{Context, Error, ensure};
use crate::{log, metrics};

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct ConfigFile {
    #[serde(skip_serializing)]
    pub(crate) logger: Option<log::Settings>,
    #[serde(skip_serializing)]
    pub(crate) metrics: Option<metrics::Settings>,
    /// In place of all but the log, the metrics and the serial port.
    pub snapshot: Option<LoadBody>,
    pub boot_source: Option<BootSourceBody>,
    pub machine_config: Option<MachineBody>,
    /// A template, or the path of one.
    pub cpu_config: Option<Value>,
    pub drives: Option<Vec<DriveBody>>,
    pub network_interfaces: Option<Vec<InterfaceBody>>,
    pub mmds_config: Option<MmdsConfig>,
    pub vsock: Option<VsockBody>,
    pub balloon: Option<BalloonConfig>,
    pub entropy: Option<EntropyConfig>,
    pub serial: Option<SerialConfig>,
    pub patching: Option<PatchingConfig>,
    pub attestation: Option<AttestationConfig>,
    pub pmem: Option<Vec<PmemConfig>>,
    pub memory_hotplug: Option<MemoryHotplugConfig>,
    #[serde(flatten, skip_serializing)]
    others: BTreeMap<String, IgnoredAny>,
}

impl ConfigFile {
    pub fn parse(json: &[u8]) -> Result<Self, Error> {
        let file: Self = parse(json)?;
        ensure!(
            file.boot_source.is_some() || file.snapshot.is_some(),
            "missing field `boot-source`"
        );
        Ok(file)
    }

    /// Opens what it names, except for the log, the metrics and a snapshot.
    pub fn check(self) -> Result<Config, Error> {
        // Firecracker passes over them, so working files may have some.
        for name in self.others.keys() {
            tracing::warn!("the configuration file has an unknown field `{name}`");
        }
        let boot_source = self.boot_source.map(BootSourceBody::check).transpose()?;
        let hardware = Hardware {
            machine_config: self.machine_config,
            drives: self.drives,
            network_interfaces: self.network_interfaces,
            mmds_config: self.mmds_config,
            vsock: self.vsock,
            balloon: self.balloon,
            entropy: self.entropy,
            pmem: self.pmem,
            memory_hotplug: self.memory_hotplug,
        };
        let serial = self.serial.unwrap_or_default();
        let mut config = Config {
            boot_source,
            serial,
            patching: self.patching,
            attestation: self.attestation,
            ..hardware.check()?
        };
        if let Some(template) = self.cpu_config {
            let json = match template {
                Value::String(path) => read_file(Path::new(&path))?,
                inline => inline.to_string().into_bytes(),
            };
            config.set_cpu_template(parse(&json).context("`cpu-config`")?);
        }
        Ok(config)
    }
}
