//! The commands, and the flags that several share. Comments on fields are the help text.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use rekindle_disk::config::{ByteSize, HealMode, Period};
use rekindle_format::ImageRef;

use crate::commands::{
    attest, disk, doctor, floors, host, patch, publisher, repository, run, services, stage,
};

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
    Keygen(publisher::Keygen),
    /// Sign a disk, a folder, a container image, a snapshot or a patch, and add it to a repository
    Publish(publisher::Publish),
    /// Point a channel to a release, forward or back
    Promote(publisher::Promote),
    /// Add a second signature to a release and its channels
    Sign(publisher::Sign),
    /// Show a repository's images, releases and channels
    List(repository::Selection),
    /// Copy images from another repository
    Mirror(repository::Mirror),
    /// Keep a release from being pruned
    Pin(repository::Pin),
    /// Let a pinned release be pruned again
    Unpin(repository::Pin),
    /// Remove the releases and packs that nothing needs
    Prune(repository::Prune),
    /// Serve a repository over HTTP or HTTPS
    Serve(services::Serve),
    /// Boot a microVM from an image, or resume a snapshot, healing as it runs
    Run(Box<run::Run>),
    /// Make the whole disk right, with no VM
    Heal(disk::Heal),
    /// Report damage, and change no disk
    Check(disk::Check),
    /// Serve the disk to QEMU, Firecracker or Cloud Hypervisor over vhost-user
    Blk(services::Blk),
    /// Write an image's hash tree for veritysetup, or a drive as a raw disk
    Export(disk::Export),
    /// Run the host's service
    Daemon(services::Daemon),
    /// Show the host's images, drives, cache and origins
    Status(host::Status),
    /// Fetch a release in the background, for the next boot
    #[command(visible_alias = "warm")]
    Stage(stage::Stage),
    /// Build live patches; list, apply and revert them in a running VM
    Patch(patch::Patch),
    /// Check from afar that a VM conforms to a policy
    Attest(attest::Attest),
    /// Sign a permit for attested VMs to run more files
    Allow(attest::Allow),
    /// Serve one monitor's TPM, and enforce a policy on its VM
    Attester(attest::Attester),
    /// Print the lines by which a policy names this host
    Identity(attest::Identity),
    /// Have the daemon read its keys, deny-lists and origins again
    Reload(host::Status),
    /// Show the version floors; set up or recover a TPM; reset a floor
    Floors(floors::Floors),
    /// Delete an image from this host
    Remove(host::Remove),
    /// Make a socket of the daemon's that serves only the named images
    Grant(host::Grant),
    /// Name what this machine lacks
    Doctor(doctor::Doctor),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Report {
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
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
    /// The trust domain, as the configuration names it
    #[arg(long, value_name = "NAME")]
    pub domain: Option<String>,
    /// The file or device that holds the image [default: one in the state folder]
    #[arg(long, value_name = "FILE")]
    pub disk: Option<PathBuf>,
    /// Write over a disk or an export's file even if it holds something else
    #[arg(long)]
    pub overwrite: bool,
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
    /// The most space that the overlay may take
    #[arg(long, value_name = "SIZE")]
    pub quota: Option<ByteSize>,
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

#[cfg(test)]
mod tests {
    #[test]
    fn the_arguments_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
