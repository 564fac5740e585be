//! The commands. Comments on them are the help text.

pub mod attest;
pub mod disk;
pub mod doctor;
pub mod floors;
pub mod host;
pub mod inspect;
pub mod patch;
pub mod permits;
pub mod publisher;
pub mod repository;
pub mod run;
pub mod services;
pub mod stage;
pub mod vms;

use clap::{Parser, Subcommand};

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
    /// Sign a disk, a folder, a container image, an overlay, a snapshot or a patch, and add it to a repository
    Publish(publisher::Publish),
    /// Point a channel to a release, forward or back
    Promote(publisher::Promote),
    /// Add a second signature to a release and its channels
    Sign(publisher::Sign),
    /// Show a repository's images, releases and channels
    List(repository::Selection),
    /// Show a release: its labels, its base, its size and what it shares
    Inspect(inspect::Inspect),
    /// Copy images from another repository
    Mirror(repository::Mirror),
    /// Keep a release from being pruned
    Pin(repository::Pin),
    /// Let a pinned release be pruned again
    Unpin(repository::Pin),
    /// Delete an image, a channel or a version from a repository
    Delete(repository::Delete),
    /// Remove the releases and packs that nothing needs
    Prune(repository::Prune),
    /// Serve a repository over HTTP or HTTPS
    Serve(services::Serve),
    /// Boot a microVM from an image, or resume a snapshot or a checkpoint, healing as it runs
    Run(Box<run::Run>),
    /// List the VMs
    Ps(vms::listing::Ps),
    /// Show a VM's output
    Logs(vms::Logs),
    /// Run a further command in a VM
    Exec(vms::exec::Exec),
    /// Copy files into a VM or out of it
    Cp(vms::copy::Cp),
    /// Stop VMs gracefully
    Stop(vms::Stop),
    /// Publish a running VM, with its memory and its disk, as a release that `run` resumes
    Checkpoint(vms::checkpoint::Checkpoint),
    /// Start running copies of a VM
    Fork(vms::checkpoint::Fork),
    /// Serve run, ps, logs, exec, cp, stop, checkpoint and fork over REST
    Api(vms::api::Api),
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
    Allow(permits::Allow),
    /// List the permits of an attested VM, and revoke them
    Permits(permits::Permits),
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
    Doctor(host::Status),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_arguments_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
