//! `/machine-config`: processors and memory.

use rekindle_format::snapshot::MAX_VCPUS;
use serde::{Deserialize, Deserializer, Serialize};

use super::cpu::StaticTemplate;
use super::memory_hotplug::MemoryHotplugConfig;
use crate::error::{Error, ensure};

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum HugePages {
    #[default]
    None,
    #[serde(rename = "2M")]
    TwoMib,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct MachineConfig {
    #[serde(rename = "vcpu_count")]
    pub vcpus: u8,
    #[serde(rename = "mem_size_mib")]
    pub memory_mib: u32,
    pub smt: bool,
    pub track_dirty_pages: bool,
    pub huge_pages: HugePages,
    #[serde(skip_serializing_if = "StaticTemplate::is_none")]
    pub cpu_template: StaticTemplate,
    /// Our own, so it shows only when it is set.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shuffle_functions: bool,
    /// A vhost-user server has to map the guest's RAM.
    #[serde(skip)]
    pub shares_memory: bool,
    #[serde(skip)]
    pub hotplug: Option<MemoryHotplugConfig>,
}

impl MachineConfig {
    /// With all that could be plugged, which is the size of a snapshot's memory.
    pub fn ram_bytes(&self) -> u64 {
        let pluggable = self.hotplug.map_or(0, |hotplug| hotplug.total_size_mib);
        (u64::from(self.memory_mib) + u64::from(pluggable)) << 20
    }
}

impl Default for MachineConfig {
    fn default() -> Self {
        Self {
            vcpus: 1,
            memory_mib: 128,
            smt: false,
            track_dirty_pages: false,
            huge_pages: HugePages::None,
            cpu_template: StaticTemplate::None,
            shuffle_functions: false,
            shares_memory: false,
            hotplug: None,
        }
    }
}

#[derive(Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct MachineBody {
    pub vcpu_count: Option<u8>,
    #[serde(default, deserialize_with = "saturating")]
    pub mem_size_mib: Option<u32>,
    pub smt: Option<bool>,
    pub track_dirty_pages: Option<bool>,
    pub huge_pages: Option<HugePages>,
    pub shuffle_functions: Option<bool>,
    /// It takes the place of a custom template, even if it is `None`.
    pub cpu_template: Option<StaticTemplate>,
}

/// Firecracker takes any size, and refuses at the start one that the host cannot map.
fn saturating<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    Ok(Option::<u64>::deserialize(from)?.map(|mib| mib.try_into().unwrap_or(u32::MAX)))
}

impl MachineBody {
    /// For a body that must be complete. What it has no field for stays, and so does the template.
    pub fn replace(&self, old: MachineConfig) -> Result<MachineConfig, Error> {
        ensure!(self.vcpu_count.is_some(), "missing field `vcpu_count`");
        ensure!(self.mem_size_mib.is_some(), "missing field `mem_size_mib`");
        self.apply_to(MachineConfig {
            smt: false,
            track_dirty_pages: false,
            huge_pages: HugePages::None,
            shuffle_functions: false,
            ..old
        })
    }

    pub fn apply_to(&self, old: MachineConfig) -> Result<MachineConfig, Error> {
        ensure!(*self != Self::default(), "the request changes nothing");
        let new = MachineConfig {
            vcpus: self.vcpu_count.unwrap_or(old.vcpus),
            memory_mib: self.mem_size_mib.unwrap_or(old.memory_mib),
            smt: self.smt.unwrap_or(old.smt),
            track_dirty_pages: self.track_dirty_pages.unwrap_or(old.track_dirty_pages),
            huge_pages: self.huge_pages.unwrap_or(old.huge_pages),
            cpu_template: self.cpu_template.unwrap_or(old.cpu_template),
            shuffle_functions: self.shuffle_functions.unwrap_or(old.shuffle_functions),
            ..old
        };
        ensure!((1..=MAX_VCPUS).contains(&new.vcpus), "`vcpu_count` must be from 1 to {MAX_VCPUS}");
        ensure!(
            !new.smt || new.vcpus == 1 || new.vcpus.is_multiple_of(2),
            "with `smt`, `vcpu_count` must be 1 or even"
        );
        ensure!(new.memory_mib > 0, "`mem_size_mib` must be at least 1");
        ensure!(
            new.huge_pages == HugePages::None || new.memory_mib.is_multiple_of(2),
            "with `huge_pages`, `mem_size_mib` must be even"
        );
        Ok(new)
    }
}
