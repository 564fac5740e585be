//! What the VM is to be, from Firecracker's JSON shapes.
//!
//! A `…Body` is what a client sent, and the type without that suffix has been checked. No field is
//! ignored: one that asks for something that the monitor lacks is refused by name. The sandbox
//! library serializes these same bodies, so the two sides cannot drift apart.

mod attestation;
mod boot_source;
mod cpu;
mod device_id;
mod drive;
mod file;
mod hardware;
mod json;
mod machine;
mod memory_hotplug;
mod network;
mod patching;
mod pmem;
mod small_devices;
mod snapshot;
#[cfg(test)]
mod tests;
mod vm;

pub use attestation::{AttestationConfig, OnViolation};
pub use boot_source::{BootFile, BootSource, BootSourceBody};
pub(crate) use cpu::Bitmap;
pub use cpu::{CpuTemplate, StaticTemplate};
pub use device_id::DeviceId;
pub use drive::{Backing, Drive, DriveBody, DrivePatch, open_plain};
pub use file::ConfigFile;
pub use json::{parse, parse_any, read_file};
pub use machine::{HugePages, MachineBody, MachineConfig};
pub use memory_hotplug::MemoryHotplugConfig;
pub use network::{
    Interface, InterfaceBody, InterfacePatch, Mac, MmdsConfig, MmdsVersion, SOCKET_PREFIX,
};
pub use patching::{ApplyBody, PatchName, PatchingConfig, RevertBody};
pub use pmem::{PmemConfig, PmemPatch};
pub use small_devices::{BalloonConfig, EntropyConfig, SerialConfig, VsockBody, VsockConfig};
pub use snapshot::{
    Backend, BackendType, CaptureBody, CapturePurpose, Captured, CreateBody, DriveOverride,
    LoadBody, NetworkOverride, PmemOverride, SnapshotSource, SnapshotType, VsockOverride,
};
pub use vm::Config;
