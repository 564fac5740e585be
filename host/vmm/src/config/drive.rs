//! `/drives/{id}`: plain, verified and vhost-user drives. Checking one never waits for the daemon.

use std::path::{Path, PathBuf};

use rekindle_devices::block::Cache;
use rekindle_devices::limiter::Limits;
use rekindle_devices::vhost_user::RemoteBlock;
use rekindle_disk::FileDisk;
use rekindle_disk::config::ImageSpec;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, ensure};

#[derive(Clone)]
pub struct Drive {
    pub id: String,
    pub is_root: bool,
    pub read_only: bool,
    pub cache: Cache,
    pub backing: Backing,
    /// With its defaults filled in.
    pub(crate) body: DriveBody,
}

#[derive(Clone)]
pub enum Backing {
    Plain(PathBuf),
    Verified(Box<ImageSpec>),
    Remote(RemoteBlock),
}

impl Backing {
    fn local(body: &DriveBody, read_only: bool) -> Result<Self, Error> {
        let backing = match (&body.path_on_host, &body.image) {
            (Some(path), None) => {
                descriptor(path)?.map_or(Self::Plain(path.clone()), Self::Verified)
            }
            (None, Some(image)) => Self::Verified(image.clone()),
            _ => {
                return Err(Error::new(
                    "a drive needs exactly one of `path_on_host`, `image` and `socket`",
                ));
            }
        };
        match &backing {
            Self::Plain(path) => drop(open_plain(path, read_only)?),
            Self::Verified(image) => image.validate(read_only).map_err(Error::new)?,
            Self::Remote(_) => {}
        }
        Ok(backing)
    }
}

pub fn open_plain(path: &Path, read_only: bool) -> Result<FileDisk, Error> {
    FileDisk::open(path, read_only).context(format!("cannot open the drive {}", path.display()))
}

/// The name decides, never the contents: a guest writes those.
pub(super) fn is_descriptor(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b".rekindle")
}

/// What a `.rekindle` file says.
pub(super) fn descriptor(path: &Path) -> Result<Option<Box<ImageSpec>>, Error> {
    if !is_descriptor(path) {
        return Ok(None);
    }
    // A FIFO could keep the API waiting.
    ensure!(path.is_file() || !path.exists(), "{} is not a regular file", path.display());
    Ok(Some(ImageSpec::from_descriptor(path).map_err(Error::new)?.into()))
}

/// Either way a drive has a thread of its own, and holds up no other device.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum IoEngine {
    Sync,
    Async,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct DriveBody {
    pub drive_id: String,
    pub is_root_device: bool,
    pub partuuid: Option<String>,
    pub is_read_only: Option<bool>,
    pub cache_type: Option<Cache>,
    pub io_engine: Option<IoEngine>,
    pub path_on_host: Option<PathBuf>,
    pub rate_limiter: Option<Limits>,
    pub socket: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Box<ImageSpec>>,
}

impl DriveBody {
    /// Waits for a vhost-user server. `old` is the drive that this one is to replace.
    pub fn check(mut self, old: Option<&Drive>) -> Result<Drive, Error> {
        let is_uuid = |text: &String| {
            text.len() <= 64 && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        // It goes on the kernel's command line.
        ensure!(
            self.partuuid.as_ref().is_none_or(is_uuid),
            "`partuuid` must be up to 64 letters, digits and hyphens"
        );
        let (read_only, backing) = match &self.socket {
            Some(socket) => {
                let device = self.connect(socket, old)?;
                (device.read_only(), Backing::Remote(device))
            }
            None => {
                self.io_engine.get_or_insert(IoEngine::Sync);
                self.rate_limiter = Limits::merge(None, self.rate_limiter);
                let read_only = *self.is_read_only.get_or_insert(false);
                (read_only, Backing::local(&self, read_only)?)
            }
        };
        let cache = *self.cache_type.get_or_insert(match backing {
            // An overlay keeps only what the guest has flushed, so the guest must be asked to.
            Backing::Verified(_) => Cache::Writeback,
            Backing::Plain(_) | Backing::Remote(_) => Cache::Unsafe,
        });
        let id = self.drive_id.clone();
        let is_root = self.is_root_device;
        Ok(Drive { id, is_root, read_only, cache, backing, body: self })
    }

    fn connect(&self, socket: &Path, old: Option<&Drive>) -> Result<RemoteBlock, Error> {
        for (name, is_given) in [
            ("image", self.image.is_some()),
            ("io_engine", self.io_engine.is_some()),
            ("is_read_only", self.is_read_only.is_some()),
            ("path_on_host", self.path_on_host.is_some()),
            ("rate_limiter", self.rate_limiter.is_some()),
        ] {
            ensure!(!is_given, "a drive with a `socket` cannot have `{name}`");
        }
        match old.filter(|old| old.body.socket == self.socket).map(|old| &old.backing) {
            // A server takes one front end at a time.
            Some(Backing::Remote(device)) if device.is_served_at(socket) => Ok(device.clone()),
            _ => RemoteBlock::connect(socket)
                .context(format!("cannot use the vhost-user socket {}", socket.display())),
        }
    }
}

/// The body of `PATCH /drives/{id}`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DrivePatch {
    pub drive_id: String,
    path_on_host: Option<PathBuf>,
    image: Option<Box<ImageSpec>>,
    pub rate_limiter: Option<Limits>,
}

impl DrivePatch {
    pub(crate) fn names_a_disk(&self) -> bool {
        self.path_on_host.is_some() || self.image.is_some()
    }

    /// `drive`, on the disk that this names.
    pub(crate) fn move_drive(&self, mut drive: Drive) -> Result<Drive, Error> {
        drive.body.path_on_host.clone_from(&self.path_on_host);
        drive.body.image.clone_from(&self.image);
        drive.backing = Backing::local(&drive.body, drive.read_only)?;
        // The guest has agreed to the cache type already.
        let is_kept = matches!(&drive.backing, Backing::Verified(image) if image.overlay.is_some());
        ensure!(
            !is_kept || drive.read_only || drive.cache == Cache::Writeback,
            "an overlay keeps only what the guest flushes, so its drive needs the `cache_type` Writeback"
        );
        Ok(drive)
    }
}
