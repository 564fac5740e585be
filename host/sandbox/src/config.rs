//! What a caller asks of a VM. The settings are those of `rekindle run`, and errors name them by
//! its flags.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use rekindle_agent::protocol::{ProcessSpec, Terminal};
use rekindle_disk::config::{ImageSpec, default_state_dir};
use rekindle_disk::protocol::Refusal;
use rekindle_format::{ImageRef, Process};
use rekindle_vmm::config::Mac;

use crate::attester::Attestation;
use crate::fork::Fork;
use crate::installation::Installation;
use crate::net::Network;
use crate::program::Program;
use crate::volumes::Volume;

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
    /// In place of taps.
    pub network: Network,
    pub volumes: Vec<Volume>,
    /// Where named volumes are kept.
    pub volume_dir: PathBuf,
    /// The Unix socket that the guest's vsock is joined to.
    pub vsock: Option<PathBuf>,
    /// Turns live patching on, with the patches to apply at boot.
    pub patches: Option<Vec<ImageRef>>,
    /// Loads the kernel's functions in a random order.
    pub shuffle: bool,
    pub attestation: Option<Attestation>,
    pub program: Program,
    /// That of a guest that runs a program.
    pub hostname: String,
    /// Fails a program whose kernel has no vsock. Otherwise its output then goes to the console.
    pub needs_agent: bool,
    /// Has the monitor log more than warnings while a program runs.
    pub verbose: bool,
    /// A private folder for the VM's sockets. By default, a temporary one.
    pub socket_dir: Option<PathBuf>,
    /// Where the monitor serves its REST API.
    pub api_socket: Option<PathBuf>,
    pub installation: Installation,
    /// The VM is this copy of another, and `image` only says where its drive comes from.
    pub fork: Option<Arc<Fork>>,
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
            network: Network::default(),
            volumes: Vec::new(),
            volume_dir: default_state_dir().join("volumes"),
            vsock: None,
            patches: None,
            shuffle: false,
            attestation: None,
            program: Program::default(),
            hostname: "localhost".into(),
            needs_agent: false,
            verbose: false,
            socket_dir: None,
            api_socket: None,
            installation: Installation::find(),
            fork: None,
        }
    }

    /// Its parent's, but that its writes are thrown away, and the host chooses its ports.
    pub(crate) fn of_fork(fork: Fork) -> Self {
        let parent = &fork.parent;
        let image = ImageSpec {
            overlay: None,
            ephemeral: !parent.read_only,
            size: None,
            disk: None,
            record_profile: None,
            ..parent.image.clone()
        };
        let mut network = parent.network.clone();
        network.ports.iter_mut().for_each(|port| port.host.set_port(0));
        let drive = |path: &PathBuf| DataDrive { path: path.clone(), read_only: true };
        Self {
            read_only: parent.read_only,
            drives: parent.drives.iter().map(drive).collect(),
            network,
            needs_agent: true,
            image: image.clone(),
            fork: Some(fork.into()),
            ..Self::new(image.name)
        }
    }

    /// Whether a policy allows `exec` and `cp`, if there is one.
    fn policy_allows_exec(&self) -> Option<bool> {
        Some(self.attestation.as_ref()?.attester.policy.as_ref()?.allows_exec())
    }

    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let why = if self.network.is_wanted() && !self.taps.is_empty() {
            "--net and --publish do not go with --tap"
        } else if !self.network.is_open && !self.network.allowed.is_empty() {
            "--net-allow needs --net"
        } else if self.initrd.is_some() && !self.volumes.is_empty() {
            "volumes need the guest agent, which --initrd replaces"
        } else if self.vsock.is_some() && self.policy_allows_exec() == Some(true) {
            "--vsock does not go with a policy that allows exec, since all its users could run programs"
        } else {
            return Ok(());
        };
        Err(Refusal::failed(why))
    }

    /// `None` if neither the release nor the caller names a program, so that the image's init runs.
    pub(crate) fn main_program(
        &self,
        image: Option<Process>,
    ) -> Result<Option<ProcessSpec>, Refusal> {
        let is_named = image.is_some() || self.program.is_named() || !self.volumes.is_empty();
        let runs = is_named && self.initrd.is_none();
        runs.then(|| self.program.spec(image.unwrap_or_default())).transpose()
    }

    pub(crate) fn needs_channel(&self) -> bool {
        let has_pseudo_terminal = matches!(self.program.terminal, Some(Terminal::Pseudo(_)));
        self.needs_agent || self.program.has_input || has_pseudo_terminal
    }

    /// Why the VM will take no checkpoint and no fork.
    pub(crate) fn copy_obstacle(&self) -> Option<Refusal> {
        let is_outside = |drive: &DataDrive| {
            !drive.read_only || drive.path.extension().is_some_and(|it| it == "rekindle")
        };
        let why = if self.attestation.is_some() {
            return Some(Refusal::trust(
                "it is attested, and a copy would hold its TPM's secrets; it takes no checkpoint and no fork",
            ));
        } else if !self.volumes.is_empty() {
            "it has volumes, which are no part of a checkpoint or a fork, so a copy would find them \
             changed or gone; keep that data on its root drive"
        } else if self.drives.iter().any(is_outside) {
            "it has a --drive that is writable or verified, which is no part of a checkpoint or a \
             fork; keep that data on its root drive"
        } else {
            return None;
        };
        Some(Refusal::failed(why))
    }

    pub(crate) fn fork_obstacle(&self) -> Option<String> {
        (!self.taps.is_empty() || self.vsock.is_some()).then(|| {
            "copies cannot share its --tap or --vsock; use --net and -p, or resume a checkpoint \
             with one for each"
                .to_owned()
        })
    }

    /// Why the VM will take no `exec` and no `cp`.
    pub(crate) fn barrier(&self, runs_program: bool) -> Option<Refusal> {
        match self.policy_allows_exec() {
            Some(false) => Some(Refusal::trust(
                "its policy does not allow exec and cp; that takes `exec = true` under [run]",
            )),
            None if !runs_program => Some(Refusal::failed(
                "it runs its image's own init, so it has no agent; start it with a command after --",
            )),
            _ => None,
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
