//! `/snapshot/create`, `/snapshot/load` and `/rekindle/capture`, and the configuration that a snapshot is loaded into.
//!
//! A published snapshot is a tenant's input, so nothing that it says of the host counts: no path, tap,
//! socket, origin or trust domain. Those come from the request.

use std::path::PathBuf;

use rekindle_disk::config::ImageSpec;
use rekindle_format::snapshot::{self, DriveRelease};
use rekindle_format::{Ancestor, Digest, ImageRef, Selector};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::drive::{Backing, DriveBody, descriptor};
use super::hardware::Hardware;
use super::pmem::PmemConfig;
use super::vm::Config;
use crate::error::{Context, Error, ensure};

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
pub enum SnapshotType {
    #[default]
    Full,
    Diff,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateBody {
    #[serde(default)]
    pub snapshot_type: SnapshotType,
    pub snapshot_path: PathBuf,
    pub mem_file_path: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CapturePurpose {
    Checkpoint,
    Fork,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CaptureBody {
    /// Gets the files, which are made in its folder.
    pub socket: PathBuf,
    pub purpose: CapturePurpose,
    /// An earlier checkpoint's capture, or the root hash of the memory that the VM was loaded from.
    pub since: Option<Digest>,
    /// Leaves the VM paused until the connection to `socket` is closed.
    #[serde(default)]
    pub hold: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Captured {
    pub id: Digest,
    /// If not, it holds only what has changed `since`.
    pub is_full: bool,
    pub pause_us: u64,
    /// Those of the drive's release.
    pub ancestors: Vec<Ancestor>,
}

impl Config {
    pub fn ensure_savable(&self) -> Result<(), Error> {
        ensure!(self.attestation.is_none(), "a microVM with a TPM has no snapshots");
        match self.drives().find(|drive| drive.body.socket.is_some()) {
            Some(drive) => Err(Error::new(format!(
                "a vhost-user drive, such as {}, has no snapshots",
                drive.id
            ))),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum BackendType {
    File,
    Uffd,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Backend {
    pub backend_type: BackendType,
    pub backend_path: PathBuf,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkOverride {
    pub iface_id: String,
    pub host_dev_name: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct VsockOverride {
    pub uds_path: PathBuf,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct DriveOverride {
    pub drive_id: String,
    pub path_on_host: Option<PathBuf>,
    pub image: Option<Box<ImageSpec>>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PmemOverride {
    pub id: String,
    pub path_on_host: PathBuf,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoadBody {
    pub snapshot_path: Option<PathBuf>,
    pub mem_file_path: Option<PathBuf>,
    pub mem_backend: Option<Backend>,
    pub image: Option<Box<ImageSpec>>,
    pub enable_diff_snapshots: bool,
    pub track_dirty_pages: bool,
    pub resume_vm: bool,
    pub clock_realtime: bool,
    /// The same, if the snapshot allows it.
    pub clock_realtime_if_possible: bool,
    pub network_overrides: Vec<NetworkOverride>,
    pub vsock_override: Option<VsockOverride>,
    pub drive_overrides: Vec<DriveOverride>,
    pub pmem_overrides: Vec<PmemOverride>,
}

pub enum SnapshotSource {
    Files { state: PathBuf, memory: Backend },
    Published(Box<ImageSpec>),
}

impl LoadBody {
    pub fn source(&self) -> Result<SnapshotSource, Error> {
        let file = |backend_path| Backend { backend_type: BackendType::File, backend_path };
        let memory = self.mem_backend.clone().xor(self.mem_file_path.clone().map(file));
        let names_memory = self.mem_backend.is_some() || self.mem_file_path.is_some();
        let image = match (&self.snapshot_path, &self.image) {
            (None, Some(image)) if !names_memory => image.clone(),
            // A client that can only send paths has to name some memory too, which is not used.
            (Some(state), None) => match descriptor(state)? {
                Some(image) => image,
                None => {
                    let why = "give exactly one of `mem_backend` and `mem_file_path`";
                    let memory = memory.context(why)?;
                    return Ok(SnapshotSource::Files { state: state.clone(), memory });
                }
            },
            _ => return Err(Error::new("give either `snapshot_path` and its memory, or `image`")),
        };
        image.validate(true).map_err(Error::new)?;
        ensure!(
            image.overlay.is_none(),
            "a snapshot's memory has no overlay; see `drive_overrides`"
        );
        Ok(SnapshotSource::Published(image))
    }

    /// Opens the taps and the socket. `published` has the settings for a published snapshot's drives.
    pub fn configure(
        &self,
        saved: Value,
        drives: &[snapshot::Drive],
        published: Option<&ImageSpec>,
    ) -> Result<Config, Error> {
        let former_boot_source = saved.get("boot-source").cloned();
        let mut hardware: Hardware = serde_json::from_value(saved).context("its configuration")?;
        self.move_drives(hardware.drives.get_or_insert_default(), drives, published)?;
        self.move_pmem(hardware.pmem.get_or_insert_default(), published.is_some())?;
        let interfaces = hardware.network_interfaces.get_or_insert_default();
        for NetworkOverride { iface_id, .. } in &self.network_overrides {
            let exists = interfaces.iter().any(|it| it.iface_id == *iface_id);
            ensure!(exists, "it has no network interface {iface_id}");
        }
        for interface in interfaces {
            let id = &interface.iface_id;
            match self.network_overrides.iter().rfind(|it| it.iface_id == *id) {
                Some(new) => interface.host_dev_name.clone_from(&new.host_dev_name),
                None => ensure!(
                    published.is_none(),
                    "its interface {id} needs a tap; see `network_overrides`"
                ),
            }
        }
        match (&mut hardware.vsock, &self.vsock_override) {
            (Some(vsock), Some(new)) => vsock.uds_path.clone_from(&new.uds_path),
            (Some(_), None) => {
                ensure!(published.is_none(), "its vsock needs a socket; see `vsock_override`")
            }
            (None, Some(_)) => return Err(Error::new("it has no vsock")),
            (None, None) => {}
        }
        let mut config = Config { former_boot_source, ..hardware.check()? };
        config.machine.track_dirty_pages = self.track_dirty_pages || self.enable_diff_snapshots;
        for saved in drives {
            let is_verified = matches!(config.drive(&saved.id)?.backing, Backing::Verified(_));
            let kind = if saved.release.is_some() { "verified" } else { "plain" };
            ensure!(
                is_verified == saved.release.is_some(),
                "its drive {} must be a {kind} one",
                saved.id
            );
        }
        Ok(config)
    }

    fn move_pmem(&self, devices: &mut [PmemConfig], is_published: bool) -> Result<(), Error> {
        for PmemOverride { id, .. } in &self.pmem_overrides {
            ensure!(devices.iter().any(|pmem| pmem.id == *id), "it has no pmem {id}");
        }
        for PmemConfig { id, path_on_host, .. } in devices {
            match self.pmem_overrides.iter().rfind(|it| it.id == *id) {
                Some(new) => path_on_host.clone_from(&new.path_on_host),
                None => ensure!(!is_published, "its pmem {id} needs a file; see `pmem_overrides`"),
            }
        }
        Ok(())
    }

    fn move_drives(
        &self,
        bodies: &mut [DriveBody],
        saved: &[snapshot::Drive],
        published: Option<&ImageSpec>,
    ) -> Result<(), Error> {
        let agrees =
            bodies.iter().map(|body| &body.drive_id).eq(saved.iter().map(|drive| &drive.id));
        ensure!(
            agrees && bodies.iter().all(|body| body.socket.is_none()),
            "its list of drives is damaged"
        );
        for DriveOverride { drive_id, .. } in &self.drive_overrides {
            ensure!(saved.iter().any(|drive| drive.id == *drive_id), "it has no drive {drive_id}");
        }
        for (body, snapshot::Drive { id, release }) in bodies.iter_mut().zip(saved) {
            let new = self.drive_overrides.iter().rfind(|it| it.drive_id == *id);
            (body.path_on_host, body.image) = match (new, published, release) {
                (Some(new), ..) => (new.path_on_host.clone(), new.image.clone()),
                (None, None, _) => {
                    // That leave was for the file that was there at the first start.
                    body.image.iter_mut().for_each(|image| image.overwrite = false);
                    continue;
                }
                (None, Some(settings), Some(DriveRelease { name, version, .. })) => {
                    let name =
                        ImageRef { name: name.clone(), selector: Selector::Version(*version) };
                    let ephemeral = body.is_read_only != Some(true);
                    let image = ImageSpec {
                        name,
                        ephemeral,
                        disk: None,
                        record_profile: None,
                        ..settings.clone()
                    };
                    (None, Some(image.into()))
                }
                (None, Some(_), None) => {
                    return Err(Error::new(format!(
                        "its plain drive {id} needs a file; see `drive_overrides`"
                    )));
                }
            };
        }
        Ok(())
    }
}
