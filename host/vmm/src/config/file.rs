//! `--config-file`: the bodies of many requests in one object.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::*;
use crate::error::Context;
use crate::{log, metrics};

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ConfigFile {
    pub(crate) logger: Option<log::Settings>,
    pub(crate) metrics: Option<metrics::Settings>,
    /// In place of all but the log, the metrics and the serial port.
    pub(crate) snapshot: Option<LoadBody>,
    boot_source: Option<BootSourceBody>,
    machine_config: Option<MachineBody>,
    /// A template, or the path of one.
    cpu_config: Option<Value>,
    drives: Option<Vec<DriveBody>>,
    network_interfaces: Option<Vec<InterfaceBody>>,
    mmds_config: Option<MmdsConfig>,
    vsock: Option<VsockBody>,
    balloon: Option<BalloonConfig>,
    entropy: Option<EntropyConfig>,
    serial: Option<SerialConfig>,
    patching: Option<PatchingConfig>,
    attestation: Option<AttestationConfig>,
    pmem: Option<Vec<IgnoredAny>>,
    memory_hotplug: Option<IgnoredAny>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// The part of it that a snapshot keeps.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Hardware {
    machine_config: Option<MachineBody>,
    pub drives: Option<Vec<DriveBody>>,
    pub network_interfaces: Option<Vec<InterfaceBody>>,
    mmds_config: Option<MmdsConfig>,
    pub vsock: Option<VsockBody>,
    balloon: Option<BalloonConfig>,
    entropy: Option<EntropyConfig>,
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
        ensure!(self.pmem.is_none_or(|devices| devices.is_empty()), "`pmem` is not supported");
        ensure!(self.memory_hotplug.is_none(), "`memory-hotplug` is not supported");
        // Firecracker passes over them, so working files may have some.
        for name in self.others.keys() {
            tracing::warn!("the configuration file has an unknown field `{name}`");
        }
        let boot_source = self.boot_source.map(BootSourceBody::check).transpose()?;
        let Self {
            machine_config,
            drives,
            network_interfaces,
            mmds_config,
            vsock,
            balloon,
            entropy,
            ..
        } = self;
        let hardware = Hardware {
            machine_config,
            drives,
            network_interfaces,
            mmds_config,
            vsock,
            balloon,
            entropy,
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
            config.cpu = parse(&json).context("`cpu-config`")?;
        }
        Ok(config)
    }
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
        self.mmds_config.map_or(Ok(()), |mmds| config.set_mmds(mmds))?;
        config.vsock = self.vsock.map(|body| body.check(None)).transpose()?;
        config.check().map(|()| config)
    }
}
