//! What a caller asks of a VM. The settings are those of `rekindle run`, and errors name them by
//! its flags.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use rekindle_disk::config::ImageSpec;
use rekindle_format::ImageRef;
use rekindle_vmm::config::Mac;

use crate::attester::Attestation;
use crate::installation::Installation;
use crate::program::Program;

pub struct SandboxConfig {
    /// The root drive, or a snapshot. A snapshot refuses the settings that only a boot can follow.
    pub image: ImageSpec,
    pub read_only: bool,
    /// By default the release's. For a program, or if the release has none, the installation's.
    pub kernel: Option<PathBuf>,
    /// It takes the place of the guest agent, so no program is run.
    pub initrd: Option<PathBuf>,
    pub cmdline: Option<String>,
    pub cpus: Option<u8>,
    pub memory_mib: Option<u32>,
    /// From `/dev/vdb` on.
    pub drives: Vec<DataDrive>,
    /// From `eth0` on.
    pub taps: Vec<Tap>,
    pub ip: Option<IpConfig>,
    /// The Unix socket that the guest's vsock is joined to.
    pub vsock: Option<PathBuf>,
    /// Turns live patching on, with the patches to apply at boot.
    pub patches: Option<Vec<ImageRef>>,
    /// Loads the kernel's functions in a random order.
    pub shuffle: bool,
    pub attestation: Option<Attestation>,
    pub program: Program,
    /// Where the monitor serves its REST API.
    pub api_socket: Option<PathBuf>,
    pub installation: Installation,
}

impl SandboxConfig {
    /// Runs `name` as its release says, and throws the guest's writes away.
    pub fn new(name: ImageRef) -> Self {
        Self {
            image: ImageSpec { ephemeral: true, ..ImageSpec::new(name) },
            read_only: false,
            kernel: None,
            initrd: None,
            cmdline: None,
            cpus: None,
            memory_mib: None,
            drives: Vec::new(),
            taps: Vec::new(),
            ip: None,
            vsock: None,
            patches: None,
            shuffle: false,
            attestation: None,
            program: Program::default(),
            api_socket: None,
            installation: Installation::find(),
        }
    }
}

pub struct DataDrive {
    /// A file, a device or a `.rekindle` file.
    pub path: PathBuf,
    pub read_only: bool,
}

pub struct Tap {
    pub name: String,
    pub guest_mac: Option<Mac>,
}

/// What the guest's kernel gives `eth0`.
pub struct IpConfig {
    pub address: Ipv4Addr,
    pub netmask: Ipv4Addr,
    pub gateway: Option<Ipv4Addr>,
    pub dns: Option<Ipv4Addr>,
}
