//! `/drives/{id}`: plain and verified drives. Checking one never waits for the daemon.

use std::path::{Path, PathBuf};

use rekindle_devices::block::Cache;
use rekindle_proto::ImageSpec;
use serde::Deserialize;

use super::OtherFields;
use crate::drives::open_plain;
use crate::error::{Error, ensure};

#[derive(Clone)]
pub struct Drive {
    pub id: String,
    pub is_root: bool,
    pub partuuid: Option<String>,
    pub read_only: bool,
    pub cache: Cache,
    pub backing: Backing,
}

#[derive(Clone)]
pub enum Backing {
    Plain(PathBuf),
    Verified(Box<ImageSpec>),
}

impl Backing {
    fn choose(path: Option<PathBuf>, image: Option<Box<ImageSpec>>) -> Result<Self, Error> {
        match (path, image) {
            (Some(path), None) => Ok(descriptor(&path)?.map_or(Self::Plain(path), Self::Verified)),
            (None, Some(image)) => Ok(Self::Verified(image)),
            _ => Err(Error::new("a drive needs exactly one of `path_on_host` and `image`")),
        }
    }
}

/// What a `.rekindle` file says. The name decides, never the contents: a guest writes those.
pub(super) fn descriptor(path: &Path) -> Result<Option<Box<ImageSpec>>, Error> {
    if !path.as_os_str().as_encoded_bytes().ends_with(b".rekindle") {
        return Ok(None);
    }
    // A FIFO could keep the API waiting.
    ensure!(path.is_file() || !path.exists(), "{} is not a regular file", path.display());
    Ok(Some(ImageSpec::from_descriptor(path).map_err(Error::new)?.into()))
}

#[derive(Deserialize)]
enum CacheType {
    Unsafe,
    Writeback,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct DriveBody {
    pub drive_id: String,
    is_root_device: bool,
    partuuid: Option<String>,
    is_read_only: Option<bool>,
    cache_type: Option<CacheType>,
    io_engine: Option<String>,
    path_on_host: Option<PathBuf>,
    image: Option<Box<ImageSpec>>,
    #[serde(flatten)]
    others: OtherFields,
}

impl DriveBody {
    pub fn check(self) -> Result<Drive, Error> {
        self.others.refuse(&["rate_limiter", "socket"])?;
        ensure!(
            is_word(&self.drive_id, '_'),
            "`drive_id` must be 1 to 64 letters, digits and underscores"
        );
        // It goes on the kernel's command line.
        ensure!(
            self.partuuid.as_ref().is_none_or(|uuid| is_word(uuid, '-')),
            "`partuuid` must be 1 to 64 letters, digits and hyphens"
        );
        ensure!(
            self.io_engine.is_none_or(|engine| engine == "Sync"),
            "an `io_engine` other than Sync is not supported"
        );
        let read_only = self.is_read_only.unwrap_or(false);
        let backing = Backing::choose(self.path_on_host, self.image)?;
        match &backing {
            Backing::Plain(path) => drop(open_plain(path, read_only)?),
            Backing::Verified(image) => image.validate(read_only).map_err(Error::new)?,
        }
        let cache = match (self.cache_type, &backing) {
            (Some(CacheType::Unsafe), _) | (None, Backing::Plain(_)) => Cache::Unsafe,
            // An overlay keeps only what the guest has flushed, so the guest must be asked to.
            (Some(CacheType::Writeback), _) | (None, Backing::Verified(_)) => Cache::Writeback,
        };
        let Self { drive_id: id, is_root_device: is_root, partuuid, .. } = self;
        Ok(Drive { id, is_root, partuuid, read_only, cache, backing })
    }
}

fn is_word(text: &str, joiner: char) -> bool {
    (1..=64).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == joiner)
}
