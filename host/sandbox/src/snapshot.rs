//! The monitor's configuration for resuming a published snapshot. Its machine is fixed, so the
//! settings only say where its devices lead.

use std::path::Path;

use rekindle_disk::config::ImageSpec;
use rekindle_disk::drive::Release;
use rekindle_disk::protocol::Refusal;
use rekindle_format::snapshot::{Drive, MAX_SIZE, STATE_STREAM, Snapshot};
use rekindle_format::{ImageRef, ReleaseKind, Selector};
use rekindle_vmm::config::{ConfigFile, DriveOverride, LoadBody, NetworkOverride, VsockOverride};
use serde_json::Value;

use crate::config::SandboxConfig;
use crate::devices::OwnDevices;
use crate::monitor::inherited_path;
use crate::program::MAILBOX_DRIVE;

pub struct SavedVm {
    memory: ImageSpec,
    drives: Vec<Drive>,
    interfaces: Vec<String>,
}

impl SavedVm {
    pub fn read(config: &SandboxConfig, daemon: &Path) -> Result<Self, Refusal> {
        refuse_boot_settings(config)?;
        let image = config.image.clone();
        let memory = ImageSpec { overlay: None, ephemeral: false, quota: None, ..image };
        let release = Release::inspect(&memory, ReleaseKind::Snapshot, daemon)?;
        let state = release.read(STATE_STREAM, MAX_SIZE)?;
        let snapshot = Snapshot::<Value>::decode(&state).map_err(Refusal::failed)?;
        let within_limits =
            snapshot.check_limits(&snapshot.machine["config"], release.opened().size);
        within_limits.map_err(Refusal::failed)?;
        Ok(Self { memory, drives: snapshot.drives, interfaces: snapshot.interfaces })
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
        let has_overlay = image.overlay.is_some() || image.quota.is_some();
        let overlay = has_overlay.then(|| overlay_drive(&self.drives, image)).transpose()?;
        let wires = self.interfaces.iter().cloned().zip(wires);
        let wires =
            wires.map(|(iface_id, host_dev_name)| NetworkOverride { iface_id, host_dev_name });
        let mut file = ConfigFile::default();
        file.snapshot = Some(LoadBody {
            image: Some(self.memory.clone().into()),
            resume_vm: true,
            drive_overrides: files.chain(overlay).collect(),
            network_overrides: wires.collect(),
            vsock_override: own.vsock.clone().map(|uds_path| VsockOverride { uds_path }),
            ..LoadBody::default()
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

/// Gives `settings` to the first drive that has an overlay.
fn overlay_drive(drives: &[Drive], settings: &ImageSpec) -> Result<DriveOverride, Refusal> {
    let with_layer = drives.iter().find_map(|drive| {
        drive.release.as_ref().filter(|release| release.layer.is_some()).zip(Some(&drive.id))
    });
    let (release, id) =
        with_layer.ok_or_else(|| Refusal::failed("the snapshot has no drive with an overlay"))?;
    let name =
        ImageRef { name: release.name.clone(), selector: Selector::Version(release.version) };
    let image = ImageSpec { name, disk: None, record_profile: None, ..settings.clone() };
    Ok(DriveOverride { drive_id: id.clone(), path_on_host: None, image: Some(image.into()) })
}
