//! The flags of `run`, and the sandbox that they describe. Comments on fields are the help text.

use std::io::{self, IsTerminal};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use clap::Args;
use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageRef;
use rekindle_sandbox::{
    self as sandbox, DataDrive, IpConfig, IpNet, Listing, Mac, Name, Network, OnViolation,
    PortMapping, SandboxConfig, Tap, Terminal, Volume, parse_network,
};

use crate::args::{Drive, Image, Recording};
use crate::attach::ProcessFlags;
use crate::commands::attest::AttesterArgs;
use crate::error::Error;

#[derive(Args)]
pub struct Run {
    /// Leave the VM running in the background, and print its name
    #[arg(long, short)]
    pub detach: bool,
    /// For ps, logs, exec, cp and stop [default: a random one]
    #[arg(long, value_name = "VM")]
    name: Option<Name>,
    /// Forget a detached VM, and its logs, as soon as it ends
    #[arg(long)]
    rm: bool,
    /// Show the monitor's whole log while a program runs, and not only its warnings
    #[arg(long)]
    verbose: bool,
    /// An ELF or bzImage kernel [default: the release's; for a program, or if it has none, the host's]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// [default: for a program, the guest agent; with the release's kernel, its own]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["env", "user", "workdir"])]
    initrd: Option<PathBuf>,
    /// The kernel's command line; the root device is added to it [default: the release's, or a serial console]
    #[arg(long, value_name = "TEXT")]
    cmdline: Option<String>,
    /// [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u8>,
    /// [default: 512]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// Serve the monitor's REST API on this socket
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    #[command(flatten)]
    pub image: Image,
    #[command(flatten)]
    drive: Drive,
    #[command(flatten)]
    recording: Recording,
    #[command(flatten)]
    sharing: Sharing,
    #[command(flatten)]
    devices: Devices,
    #[command(flatten)]
    hardening: Hardening,
    #[command(flatten)]
    attestation: Attestation,
    #[command(flatten)]
    pub program: Program,
}

#[derive(Args)]
#[command(next_help_heading = "Network and volumes")]
struct Sharing {
    /// Lead a port of the host to the guest; on loopback, unless ADDRESS is given; may be repeated
    #[arg(
        long = "publish",
        short,
        value_name = "[ADDRESS:]HOST:GUEST[/udp]",
        conflicts_with = "taps"
    )]
    ports: Vec<PortMapping>,
    /// Let the guest reach public addresses, but not this host or a private network
    #[arg(long, conflicts_with = "taps")]
    net: bool,
    /// Let it reach this address or network as well; may be repeated
    #[arg(long, value_name = "ADDRESS[/BITS]", requires = "net", value_parser = parse_network)]
    net_allow: Vec<IpNet>,
    /// Mount a host's folder or file, such as ./site, or a named volume; may be repeated
    #[arg(long = "volume", short, value_name = "SOURCE:PATH[:ro]", conflicts_with = "initrd")]
    volumes: Vec<Volume>,
}

#[derive(Args)]
#[command(next_help_heading = "Devices")]
struct Devices {
    /// A further drive, from /dev/vdb on: a file, a device or a .rekindle file; may be repeated
    #[arg(long = "drive", value_name = "PATH[,ro]")]
    drives: Vec<String>,
    /// A tap of the host, as a network interface, from eth0 on; may be repeated
    #[arg(long = "tap", value_name = "NAME[,mac=ADDRESS]")]
    taps: Vec<String>,
    /// Join the guest's vsock, as CID 3, to this Unix socket
    #[arg(long, value_name = "PATH")]
    vsock: Option<String>,
    /// Have the guest's kernel give eth0 this address
    #[arg(long, value_name = "ADDRESS/BITS", requires = "taps", value_parser = network)]
    ip: Option<(Ipv4Addr, Ipv4Addr)>,
    /// The guest's default route
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    gateway: Option<Ipv4Addr>,
    /// The guest's name server
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    dns: Option<Ipv4Addr>,
}

/// An address, and the mask of its network.
fn network(text: &str) -> Result<(Ipv4Addr, Ipv4Addr), &'static str> {
    let parse = || {
        let (address, bits) = text.split_once('/')?;
        let bits = bits.parse().ok().filter(|bits: &u32| (1..=32).contains(bits))?;
        Some((address.parse().ok()?, (u32::MAX << (32 - bits)).into()))
    };
    parse().ok_or("write it like 172.16.0.2/24")
}

#[derive(Args)]
#[command(next_help_heading = "Hardening")]
struct Hardening {
    /// Let the guest be patched while it runs; see `rekindle patch`
    #[arg(long)]
    patching: bool,
    /// A live patch for the guest to get at boot, which turns patching on; may be repeated
    #[arg(long = "patch", value_name = "NAME")]
    patches: Vec<ImageRef>,
    /// Load the kernel's functions in a random order
    #[arg(long)]
    shuffle: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Attestation")]
struct Attestation {
    /// Give the guest a TPM, and measure its boot; --policy does so too
    #[arg(long)]
    tpm: bool,
    /// What becomes of a VM that does not conform [default: report]
    #[arg(long, value_name = "ACTION", value_parser = ["report", "pause", "stop"], requires = "policy")]
    on_violation: Option<String>,
    #[command(flatten)]
    attester: AttesterArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Program")]
pub struct Program {
    /// Run this in place of a container image's entrypoint and command
    #[arg(long, value_name = "PROGRAM", conflicts_with = "initrd")]
    entrypoint: Option<String>,
    #[command(flatten)]
    pub process: ProcessFlags,
    /// Replace a container image's command; with any other image, run this in place of its init
    #[arg(trailing_var_arg = true, value_name = "ARGS", conflicts_with = "initrd")]
    arguments: Vec<String>,
}

impl Run {
    pub fn listing(&self) -> Listing {
        Listing { name: self.name.clone(), outlasts: self.detach && !self.rm }
    }

    pub fn config(&self) -> Result<SandboxConfig, Error> {
        let Devices { drives, taps, vsock, ip, gateway, dns } = &self.devices;
        let Hardening { patching, patches, shuffle } = &self.hardening;
        let Sharing { ports, net, net_allow, volumes } = &self.sharing;
        let Program { entrypoint, process, arguments } = &self.program;
        let is_on_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        let uses_console = is_on_terminal && !process.interactive && !self.detach;
        Ok(SandboxConfig {
            image: self.image.drive_spec(&self.drive, &self.recording)?,
            read_only: self.drive.read_only,
            kernel: self.kernel.clone(),
            initrd: self.initrd.clone(),
            cmdline: self.cmdline.clone(),
            cpus: self.cpus,
            memory_mib: self.memory,
            drives: drives.iter().map(|text| data_drive(text)).collect(),
            taps: taps.iter().map(|text| tap(text)).collect::<Result<_, _>>()?,
            ip: ip.map(|(address, netmask)| IpConfig {
                address,
                netmask,
                gateway: *gateway,
                dns: *dns,
            }),
            network: Network { ports: ports.clone(), is_open: *net, allowed: net_allow.clone() },
            volumes: volumes.clone(),
            vsock: vsock.as_ref().map(PathBuf::from),
            patches: (*patching || !patches.is_empty()).then(|| patches.clone()),
            shuffle: *shuffle,
            attestation: self.attestation.config()?,
            program: sandbox::Program {
                entrypoint: entrypoint.clone(),
                arguments: arguments.clone(),
                env: process.env.clone(),
                user: process.user.clone(),
                working_dir: process.workdir.clone(),
                terminal: process.terminal().or(uses_console.then_some(Terminal::Console)),
                has_input: process.interactive,
            },
            api_socket: self.api_sock.clone(),
            needs_agent: self.detach,
            verbose: self.verbose,
            ..SandboxConfig::new(self.image.image.clone())
        })
    }
}

impl Attestation {
    fn config(&self) -> Result<Option<sandbox::Attestation>, Refusal> {
        if !self.tpm && self.attester.policy.is_none() {
            return Ok(None);
        }
        let on_violation = match self.on_violation.as_deref() {
            Some("pause") => OnViolation::Pause,
            Some("stop") => OnViolation::Stop,
            _ => OnViolation::Report,
        };
        Ok(Some(sandbox::Attestation { attester: self.attester.settings()?, on_violation }))
    }
}

fn data_drive(text: &str) -> DataDrive {
    let read_only = text.strip_suffix(",ro");
    DataDrive { path: read_only.unwrap_or(text).into(), read_only: read_only.is_some() }
}

fn tap(text: &str) -> Result<Tap, Refusal> {
    let Some((name, mac)) = text.split_once(",mac=") else {
        return Ok(Tap { name: text.to_owned(), guest_mac: None });
    };
    let mac = Mac::try_from(mac.to_owned());
    let mac = mac.map_err(|why| Refusal::failed(format!("--tap {text}: {why}")))?;
    Ok(Tap { name: name.to_owned(), guest_mac: Some(mac) })
}
