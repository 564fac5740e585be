//! The monitor's configuration for resuming a published snapshot, or a fork. Its machine is fixed, so the
//! settings only say where its devices lead.

use std::fs::File;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use rekindle_disk::config::ImageSpec;
use rekindle_disk::drive::Release;
use rekindle_disk::protocol::Refusal;
use rekindle_format::snapshot::{Drive, Snapshot};
use rekindle_format::{ImageRef, ReleaseKind, Selector};
use rekindle_vmm::config::{
    Backend, BackendType, ConfigFile, DriveOverride, LoadBody, NetworkOverride, SOCKET_PREFIX,
    VsockOverride,
};
use serde_json::Value;

use crate::config::SandboxConfig;
use crate::devices::OwnDevices;
use crate::folder::Folder;
use crate::fork::{Fork, PAGES_SOCKET};
use crate::monitor::inherited_path;
use crate::program::MAILBOX_DRIVE;

/// In a fork's folder of sockets.
const STATE_LINK: &str = "state";

enum Source {
    Published {
        memory: Box<ImageSpec>,
        /// Its next checkpoint can then build on it.
        is_checkpoint: bool,
    },
    Fork(Arc<Fork>),
}

pub struct SavedVm {
    source: Source,
    drives: Vec<Drive>,
    interfaces: Vec<String>,
    /// Its one interface led to a keeper, and not to a tap.
    pub had_user_network: bool,
}

impl SavedVm {
    pub fn read(config: &SandboxConfig, daemon: &Path) -> Result<Self, Refusal> {
        if let Some(fork) = &config.fork {
            return Ok(Self::new(Source::Fork(fork.clone()), fork.files.read_state()?));
        }
        refuse_boot_settings(config)?;
        let image = config.image.clone();
        let memory = ImageSpec { overlay: None, ephemeral: false, quota: None, ..image };
        let release = Release::inspect(&memory, ReleaseKind::Snapshot, daemon)?;
        let snapshot = release.state::<Value>()?;
        let within_limits =
            snapshot.check_limits(&snapshot.machine["config"], release.opened().size);
        within_limits.map_err(Refusal::failed)?;
        let is_checkpoint = !release.opened().disks.is_empty();
        Ok(Self::new(Source::Published { memory: memory.into(), is_checkpoint }, snapshot))
    }

    fn new(source: Source, Snapshot { drives, interfaces, machine, .. }: Snapshot) -> Self {
        let wire = machine["config"]["network-interfaces"][0]["host_dev_name"].as_str();
        let had_user_network = wire.is_some_and(|name| name.starts_with(SOCKET_PREFIX));
        Self { source, drives, interfaces, had_user_network }
    }

    /// What the monitor must inherit.
    pub fn files(&self) -> Vec<Arc<File>> {
        let Source::Fork(fork) = &self.source else { return Vec::new() };
        vec![fork.files.state.clone(), fork.files.memory.clone(), fork.files.drive.clone()]
    }

    fn load_body(&self, sockets: &Folder) -> io::Result<LoadBody> {
        Ok(match &self.source {
            Source::Published { memory, is_checkpoint } => LoadBody {
                image: Some(memory.clone()),
                track_dirty_pages: *is_checkpoint,
                ..LoadBody::default()
            },
            Source::Fork(fork) => {
                // The monitor looks for a drive's layer beside the state.
                let state = sockets.path(STATE_LINK);
                symlink(inherited_path(&fork.files.state), &state)?;
                for drive in self.drives.iter().filter(|drive| drive.release.is_some()) {
                    symlink(inherited_path(&fork.files.drive), drive.layer_path(&state))?;
                }
                let (backend_type, backend_path) = match fork.is_rehearsal {
                    true => (BackendType::Uffd, sockets.path(PAGES_SOCKET)),
                    false => (BackendType::File, inherited_path(&fork.files.memory)),
                };
                LoadBody {
                    snapshot_path: Some(state),
                    mem_backend: Some(Backend { backend_type, backend_path }),
                    ..LoadBody::default()
                }
            }
        })
    }

    pub fn runs_program(&self) -> bool {
        self.drives.iter().any(|drive| drive.id == MAILBOX_DRIVE)
    }

    pub fn config_file(
        &self,
        config: &SandboxConfig,
        own: &OwnDevices,
    ) -> Result<ConfigFile, Refusal> {
        let is_callers = |drive: &&Drive| drive.release.is_none() && drive.id != MAILBOX_DRIVE;
        let plain = Vec::from_iter(self.drives.iter().filter(is_callers));
        let wires =
            Vec::from_iter(config.taps.iter().map(|tap| tap.name.clone()).chain(own.wire()));
        expect_count("--drive", plain.len(), config.drives.len())?;
        if own.network.is_some() && self.interfaces.is_empty() {
            return Err(Refusal::failed("its VM had no network, so it takes neither -p nor --net"));
        }
        expect_count("--tap", self.interfaces.len(), wires.len())?;
        let files =
            plain.iter().zip(&config.drives).map(|(saved, it)| (&*saved.id, it.path.clone()));
        let mailbox = own.mailbox.map(|mailbox| (MAILBOX_DRIVE, inherited_path(&mailbox.file)));
        let files = files.chain(mailbox).map(|(id, path)| DriveOverride {
            drive_id: id.to_owned(),
            path_on_host: Some(path),
            image: None,
        });
        let image = &config.image;
        let has_overlay = image.overlay.is_some() || image.quota.is_some() || config.fork.is_some();
        let overlay = has_overlay.then(|| overlay_drive(&self.drives, image)).transpose()?;
        let wires = self.interfaces.iter().cloned().zip(wires);
        let wires =
            wires.map(|(iface_id, host_dev_name)| NetworkOverride { iface_id, host_dev_name });
        let mut file = ConfigFile::default();
        file.snapshot = Some(LoadBody {
            // An agent sets the wall clock alone, which spares the guest a leap of its timers.
            clock_realtime_if_possible: !self.runs_program(),
            resume_vm: true,
            drive_overrides: files.chain(overlay).collect(),
            network_overrides: wires.collect(),
            vsock_override: own.vsock.clone().map(|uds_path| VsockOverride { uds_path }),
            ..self.load_body(own.sockets).map_err(Refusal::failed)?
        });
        Ok(file)
    }
}

fn refuse_boot_settings(config: &SandboxConfig) -> Result<(), Refusal> {
    let for_boot = [
        ("--kernel", config.kernel.is_some()),
        ("--initrd", config.initrd.is_some()),
        ("--cmdline", config.cmdline.is_some()),
        ("--cpus", config.cpus.is_some()),
        ("--memory", config.memory_mib.is_some()),
        ("--ip", config.ip.is_some()),
        ("--read-only", config.read_only),
        ("--size", config.image.size.is_some()),
        ("--patching, --patch and --shuffle", config.patches.is_some() || config.shuffle),
        ("--tpm and --policy", config.attestation.is_some()),
        ("--volume", !config.volumes.is_empty()),
        ("a program", config.program.is_named()),
    ];
    for_boot.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(flag, _)| {
        Err(Refusal::failed(format!("it is a snapshot, which goes on as it was; leave out {flag}")))
    })
}

fn expect_count(flag: &str, needed: usize, given: usize) -> Result<(), Refusal> {
    let why = || Refusal::failed(format!("the snapshot needs {flag} {needed} times, not {given}"));
    (needed == given).then_some(()).ok_or_else(why)
}

/// Gives `settings` to the first drive that has an overlay, or else to the first verified one.
fn overlay_drive(drives: &[Drive], settings: &ImageSpec) -> Result<DriveOverride, Refusal> {
    let verified = drives.iter().filter_map(|drive| drive.release.as_ref().zip(Some(&drive.id)));
    let first = verified.min_by_key(|(release, _)| release.layer.is_none());
    let (release, id) =
        first.ok_or_else(|| Refusal::failed("the snapshot has no verified drive"))?;
    let name =
        ImageRef { name: release.name.clone(), selector: Selector::Version(release.version) };
    let image = ImageSpec { name, disk: None, record_profile: None, ..settings.clone() };
    Ok(DriveOverride { drive_id: id.clone(), path_on_host: None, image: Some(image.into()) })
}
