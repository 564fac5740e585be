//! What users type. The comments on fields are the help text.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};
use rekindle_format::{ChannelName, ImageName, ImageRef, Selector};
use rekindle_proto::{ByteSize, HealMode, Period};

/// A microVM host whose system disks heal themselves.
#[derive(Parser)]
#[command(
    name = "rekindle",
    version,
    after_help = "Exit status: 0 done, 1 failed, 2 wrong usage, 3 `check` found damage, 4 refused on trust."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a signing key
    Keygen(Keygen),
    /// Sign a disk image or a folder, and add it to a repository
    Publish(Publish),
    /// Point a channel to a release, forward or back
    Promote(Promote),
    /// Serve a repository over HTTP or HTTPS
    Serve(Serve),
    /// Boot a microVM from an image, healing its disk as it runs
    Run(Run),
    /// Make the whole disk right, with no VM
    Heal(Heal),
    /// Report damage, and change no disk
    Check(Check),
    /// Serve the disk to QEMU, Firecracker or Cloud Hypervisor over vhost-user
    Blk(Blk),
    /// Write an image's hash tree for veritysetup, or a drive as a raw disk
    Export(Export),
    /// Run the host's service
    Daemon(Daemon),
}

#[derive(Args)]
pub struct Report {
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Keygen {
    /// The secret key; the public one goes to PATH.pub
    pub path: PathBuf,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Signing {
    /// The secret key
    #[arg(long, value_name = "PATH")]
    pub key: PathBuf,
    /// The repository's folder
    #[arg(long, value_name = "DIR")]
    pub repo: PathBuf,
    /// The channel to point
    #[arg(long, default_value_t)]
    pub channel: ChannelName,
}

#[derive(Args)]
pub struct Publish {
    /// A raw disk image, a block device, or a folder that becomes ext4
    pub source: PathBuf,
    /// The image's name
    #[arg(long)]
    pub name: ImageName,
    #[command(flatten)]
    pub signing: Signing,
    /// The release's version [default: the next]
    #[arg(long, value_name = "N")]
    pub version: Option<u64>,
    /// Hosts that use this release refuse versions below N [default: as in the release before]
    #[arg(long, value_name = "N")]
    pub min_version: Option<u64>,
    /// Hosts refuse the release after this long, such as 90d
    #[arg(long, value_name = "PERIOD")]
    pub expires_in: Option<Period>,
    /// Publish the unallocated blocks of an ext4 image as zeros
    #[arg(long)]
    pub zero_free: bool,
    /// The size of the disk that a folder becomes [default: enough, with room to spare]
    #[arg(long)]
    pub size: Option<ByteSize>,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Promote {
    #[arg(value_name = "NAME:VERSION", value_parser = release)]
    pub release: (ImageName, u64),
    #[command(flatten)]
    pub signing: Signing,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Serve {
    /// The repository's folder
    #[arg(long, value_name = "DIR")]
    pub repo: PathBuf,
    /// Such as 127.0.0.1:8080; port 0 takes a free one
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub listen: SocketAddr,
    /// The server's certificate and its chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's secret key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
}

/// Flags take the place of the same settings in the configuration file.
#[derive(Args)]
#[command(next_help_heading = "Host")]
pub struct Host {
    /// A URL or a folder that serves the repository; repeat it for fail-over
    #[arg(long = "origin", value_name = "URL|DIR")]
    pub origins: Vec<String>,
    /// A public key whose releases are accepted; may be repeated
    #[arg(long, value_name = "KEY.pub")]
    pub trust: Vec<PathBuf>,
    /// Certificates to trust for HTTPS origins, beside the system's; may be repeated
    #[arg(long = "ca-cert", value_name = "FILE")]
    pub ca_certs: Vec<PathBuf>,
    /// [default: /var/lib/rekindle for root, ~/.local/state/rekindle for others]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// The host's configuration [default: /etc/rekindle/rekindle.toml, if it exists]
    #[arg(long, value_name = "FILE", env = "REKINDLE_CONFIG")]
    pub config: Option<PathBuf>,
}

#[derive(Args)]
pub struct Image {
    /// NAME, NAME:CHANNEL or NAME:VERSION
    pub image: ImageRef,
    /// The disk file or device, which is overwritten [default: one in the state folder]
    #[arg(long, value_name = "FILE")]
    pub disk: Option<PathBuf>,
    /// How long to wait for an origin that is away [default: 10m for a guest's read, else 30s]
    #[arg(long, value_name = "PERIOD")]
    pub deadline: Option<Period>,
    #[command(flatten)]
    pub host: Host,
}

#[derive(Args)]
#[command(next_help_heading = "Drive")]
pub struct Drive {
    /// Refuse the guest's writes
    #[arg(long, conflicts_with = "size")]
    pub read_only: bool,
    /// Keep the guest's writes in this file [default: they are thrown away]
    #[arg(long, value_name = "FILE")]
    pub overlay: Option<PathBuf>,
    /// Make the drive larger than the image
    #[arg(long)]
    pub size: Option<ByteSize>,
    /// Background healing
    #[arg(long, value_name = "on|off|delayed", default_value = "on")]
    pub heal: HealMode,
    /// How long a delayed healer waits [default: 30s]
    #[arg(long, value_name = "PERIOD")]
    pub heal_delay: Option<Period>,
    /// The most that the healer repairs in a second
    #[arg(long, value_name = "SIZE")]
    pub heal_rate: Option<ByteSize>,
    /// Look over a whole disk again this often
    #[arg(long, value_name = "PERIOD")]
    pub scrub: Option<Period>,
}

#[derive(Args)]
pub struct Run {
    /// An ELF or bzImage kernel
    #[arg(long, value_name = "FILE")]
    pub kernel: PathBuf,
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// The kernel's command line; the root device is added to it
    #[arg(long, value_name = "TEXT", default_value = "console=ttyS0 reboot=k panic=1")]
    pub cmdline: String,
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cpus: u8,
    #[arg(long, value_name = "MIB", default_value_t = 512)]
    pub memory: u32,
    /// Serve the monitor's REST API on this socket
    #[arg(long, value_name = "PATH")]
    pub api_sock: Option<PathBuf>,
    #[command(flatten)]
    pub image: Image,
    #[command(flatten)]
    pub drive: Drive,
}

#[derive(Args)]
pub struct Blk {
    /// Where the front end connects
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    #[command(flatten)]
    pub image: Image,
    #[command(flatten)]
    pub drive: Drive,
}

#[derive(Args)]
pub struct Heal {
    /// The most to repair in a second
    #[arg(long, value_name = "SIZE")]
    pub heal_rate: Option<ByteSize>,
    #[command(flatten)]
    pub report: Report,
    #[command(flatten)]
    pub image: Image,
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub report: Report,
    #[command(flatten)]
    pub image: Image,
}

#[derive(Args)]
#[command(group = ArgGroup::new("output").required(true))]
pub struct Export {
    /// Write a hash file for veritysetup, and print the root hash
    #[arg(long, value_name = "FILE", group = "output")]
    pub verity: Option<PathBuf>,
    /// Write a sparse raw disk
    #[arg(long, value_name = "FILE", group = "output")]
    pub raw: Option<PathBuf>,
    /// Include this overlay's writes in the raw disk, even if its release is below the floor
    #[arg(long, value_name = "FILE", conflicts_with = "verity")]
    pub overlay: Option<PathBuf>,
    #[command(flatten)]
    pub report: Report,
    #[command(flatten)]
    pub image: Image,
}

#[derive(Args)]
pub struct Daemon {
    /// [default: daemon.sock in the state folder]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    #[command(flatten)]
    pub host: Host,
}

fn release(text: &str) -> Result<(ImageName, u64), String> {
    match text.parse().map_err(|why| format!("{why}"))? {
        ImageRef { name, selector: Selector::Version(version) } => Ok((name, version)),
        ImageRef { name, .. } => Err(format!("name a version, such as {name}:3")),
    }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.ok_or_else(|| "write an address and a port, such as 127.0.0.1:8080".to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_arguments_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
