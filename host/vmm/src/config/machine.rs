//! `/machine-config`: processors and memory.

use serde::Deserialize;
use serde_json::{Value, json};

use super::OtherFields;
use crate::error::{Error, ensure};

const MAX_VCPUS: u8 = 32;

#[derive(Clone, Copy)]
pub struct MachineConfig {
    pub vcpus: u8,
    pub memory_mib: u32,
}

impl Default for MachineConfig {
    fn default() -> Self {
        Self { vcpus: 1, memory_mib: 128 }
    }
}

impl MachineConfig {
    pub fn to_json(self) -> Value {
        json!({
            "vcpu_count": self.vcpus,
            "mem_size_mib": self.memory_mib,
            "smt": false,
            "track_dirty_pages": false,
            "huge_pages": "None",
        })
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct MachineBody {
    vcpu_count: Option<u8>,
    mem_size_mib: Option<u32>,
    smt: Option<bool>,
    track_dirty_pages: Option<bool>,
    huge_pages: Option<String>,
    cpu_template: Option<String>,
    #[serde(flatten)]
    others: OtherFields,
}

impl MachineBody {
    /// For a body that must be complete.
    pub fn check(self) -> Result<MachineConfig, Error> {
        let config = self.apply_to(MachineConfig::default())?;
        ensure!(self.vcpu_count.is_some(), "missing field `vcpu_count`");
        ensure!(self.mem_size_mib.is_some(), "missing field `mem_size_mib`");
        Ok(config)
    }

    pub fn apply_to(&self, old: MachineConfig) -> Result<MachineConfig, Error> {
        self.others.refuse(&[])?;
        let is_named = |choice: &Option<String>| choice.as_ref().is_some_and(|name| name != "None");
        ensure!(self.smt != Some(true), "`smt` is not supported");
        ensure!(self.track_dirty_pages != Some(true), "`track_dirty_pages` is not supported");
        ensure!(!is_named(&self.huge_pages), "`huge_pages` is not supported");
        ensure!(!is_named(&self.cpu_template), "`cpu_template` is not supported");

        let vcpus = self.vcpu_count.unwrap_or(old.vcpus);
        let memory_mib = self.mem_size_mib.unwrap_or(old.memory_mib);
        ensure!((1..=MAX_VCPUS).contains(&vcpus), "`vcpu_count` must be from 1 to {MAX_VCPUS}");
        ensure!(memory_mib > 0, "`mem_size_mib` must be at least 1");
        Ok(MachineConfig { vcpus, memory_mib })
    }
}
