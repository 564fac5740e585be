//! A snapshot's state file: what every reader needs to know of it, around what only the monitor does.
//!
//! It is three lines: the magic and the version, JSON, and the digest of those two.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Digest, FormatError, ImageName};

/// The streams of a published snapshot.
pub const MEMORY_STREAM: &str = "memory";
pub const STATE_STREAM: &str = "state";
/// With a drive's ID after it: a checkpoint's stream that is that drive, whole.
pub const DRIVE_STREAM_PREFIX: &str = "drive-";

pub const MAGIC: &str = "rekindle-snapshot ";
pub const VERSION: u32 = 1;
pub const MAX_SIZE: u64 = 16 << 20;

/// Of a published snapshot, whose machine a tenant has chosen.
pub const MAX_MEMORY: u64 = 256 << 30;
/// Of any VM.
pub const MAX_VCPUS: u8 = 32;
pub const MAX_DEVICES: usize = 31;
/// Of a VM without PCI.
pub const MAX_MMIO_DEVICES: usize = 19;

const WHAT: &str = "snapshot";
/// Firecracker's files have one of these near their start, for x86-64 or for Arm.
const FIRECRACKER_MAGICS: [u64; 2] = [0x0710_1984_8664_0000, 0x0710_1984_aaaa_0000];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot<M = Value> {
    pub memory_size: u64,
    /// Its memory file holds only what had changed, until it is merged into the one before.
    pub is_diff: bool,
    /// In the guest's order, as are the interfaces' IDs.
    pub drives: Vec<Drive>,
    pub interfaces: Vec<String>,
    pub machine: M,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drive {
    pub id: String,
    /// `None` for a plain drive.
    pub release: Option<DriveRelease>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriveRelease {
    pub name: ImageName,
    pub version: u64,
    pub root_hash: Digest,
    /// Names the frozen overlay, if the drive has one.
    pub layer: Option<Digest>,
}

impl Drive {
    /// The frozen overlay's file, beside the state file. The ID is one that `decode` has let pass.
    pub fn layer_path(&self, state: &Path) -> PathBuf {
        state.with_added_extension(format!("{}.overlay", self.id))
    }

    pub fn layer_stream(&self) -> String {
        format!("overlay-{}", self.id)
    }

    pub fn whole_stream(&self) -> String {
        format!("{DRIVE_STREAM_PREFIX}{}", self.id)
    }

    /// Whether `id` can be part of a file's name.
    pub fn is_usable_id(id: &str) -> bool {
        !id.is_empty() && !id.contains(['/', '\0'])
    }
}

pub fn is_firecrackers(bytes: &[u8]) -> bool {
    let mut words = bytes.windows(8).take(16);
    words.any(|word| FIRECRACKER_MAGICS.iter().any(|magic| word == magic.to_le_bytes()))
}

impl<M> Snapshot<M> {
    /// Holds a snapshot that is published, or is to be, to the limits. `config` is the machine's, in
    /// the form of `GET /vm/config`, and `memory_size` is that of the memory that comes with it.
    pub fn check_limits(&self, config: &Value, memory_size: u64) -> Result<(), String> {
        let machine = &config["machine-config"];
        let pluggable = config["memory-hotplug"]["total_size_mib"].as_u64().unwrap_or(0);
        let bytes = |mib: u64| mib.saturating_add(pluggable).saturating_mul(1 << 20);
        let configured = machine["mem_size_mib"].as_u64().map(bytes);
        let memory = memory_size.max(self.memory_size).max(configured.unwrap_or(0));
        let count = |list: &str| config[list].as_array().map_or(0, Vec::len);
        let single = ["vsock", "balloon", "entropy", "memory-hotplug"]
            .iter()
            .filter(|it| !config[**it].is_null());
        let devices = self.drives.len().max(count("drives"))
            + self.interfaces.len().max(count("network-interfaces"))
            + count("pmem")
            + single.count();
        for (what, asked, limit) in [
            ("MiB of memory", memory.div_ceil(1 << 20), MAX_MEMORY >> 20),
            ("vCPUs", machine["vcpu_count"].as_u64().unwrap_or(0), MAX_VCPUS.into()),
            ("devices", devices as u64, MAX_DEVICES as u64),
        ] {
            if asked > limit {
                return Err(format!(
                    "it has {asked} {what}, and the limit for a published snapshot is {limit}; \
                     take one of a smaller VM"
                ));
            }
        }
        let stated = [Some(self.memory_size), configured];
        match stated.into_iter().flatten().find(|it| *it != memory_size) {
            Some(needed) => Err(format!(
                "its memory has {memory_size} bytes, and its state needs {needed}; \
                 publish the two files of one snapshot"
            )),
            None => Ok(()),
        }
    }
}

impl<M: Serialize> Snapshot<M> {
    pub fn encode(&self) -> Result<Vec<u8>, FormatError> {
        let json = serde_json::to_string(self).map_err(|why| FormatError::malformed(WHAT, why))?;
        let covered = format!("{MAGIC}{VERSION}\n{json}\n");
        Ok(format!("{covered}{}\n", Digest::of(covered.as_bytes())).into_bytes())
    }
}

impl<M: DeserializeOwned> Snapshot<M> {
    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let malformed = |why: &str| FormatError::malformed(WHAT, why);
        let Some(rest) = bytes.strip_prefix(MAGIC.as_bytes()) else {
            return Err(malformed(match is_firecrackers(bytes) {
                true => "it is one of Firecracker's, which Rekindle cannot load; take it anew",
                false => "it is not a state file of Rekindle's",
            }));
        };
        let mut lines = rest.split(|&byte| byte == b'\n');
        let version = lines.next().and_then(|line| str::from_utf8(line).ok()?.parse::<u32>().ok());
        if let Some(version) = version.filter(|&version| version != VERSION) {
            let feature = format!("format version {version}");
            return Err(FormatError::Unsupported { what: WHAT, feature });
        }
        let (covered, last_line) = bytes.split_at(bytes.len().saturating_sub(65));
        if last_line != format!("{}\n", Digest::of(covered)).as_bytes() || version.is_none() {
            return Err(malformed("its checksum is wrong, so it has been cut or changed"));
        }
        let snapshot: Self = serde_json::from_slice(lines.next().unwrap_or_default())
            .map_err(|why| FormatError::malformed(WHAT, why))?;
        match snapshot.drives.iter().all(|drive| Drive::is_usable_id(&drive.id)) {
            true => Ok(snapshot),
            false => Err(malformed("a drive's ID is empty or has a slash")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(id: &str) -> Snapshot {
        let drives = vec![Drive { id: id.into(), release: None }];
        Snapshot { memory_size: 1, is_diff: false, drives, interfaces: vec![], machine: 7.into() }
    }

    fn decode(bytes: &[u8]) -> Result<Snapshot, String> {
        Snapshot::decode(bytes).map_err(|why| why.to_string())
    }

    #[test]
    fn every_cut_and_every_changed_byte_is_refused() {
        let bytes = sample("a").encode().unwrap();
        assert_eq!(decode(&bytes), Ok(sample("a")));
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(decode(&changed).is_err() && decode(&bytes[..at]).is_err(), "byte {at}");
        }
    }

    #[test]
    fn each_size_passes_at_its_limit_and_not_above() {
        let check = |mib: u64, vcpus: u64, drives: usize| {
            let config = serde_json::json!({
                "machine-config": { "mem_size_mib": mib, "vcpu_count": vcpus },
                "drives": vec![0; drives],
                "vsock": {},
            });
            Snapshot { memory_size: MAX_MEMORY, ..sample("a") }.check_limits(&config, MAX_MEMORY)
        };
        assert_eq!(check(262_144, 32, 30), Ok(()));
        for (refusal, words) in [
            (check(262_145, 32, 18), "262145 MiB of memory"),
            (check(u64::MAX, 32, 18), "MiB of memory"),
            (check(262_144, 33, 18), "33 vCPUs"),
            (check(262_144, 32, 31), "32 devices"),
            (check(1, 32, 18), "its state needs 1048576"),
        ] {
            assert!(refusal.unwrap_err().contains(words), "{words}");
        }
    }

    #[test]
    fn other_files_are_named() {
        let firecrackers = [&[0, 0, 0, 0x64, 0x86, 0x84, 0x19, 0x10, 0x07][..], &[1; 99]].concat();
        assert!(decode(&firecrackers).unwrap_err().contains("Firecracker's"));
        assert!(decode(b"rekindle-snapshot 2\n").unwrap_err().contains("newer Rekindle"));
        assert!(decode(&sample("../a").encode().unwrap()).unwrap_err().contains("slash"));
    }
}
