//! `/drives/{id}`: plain and verified drives. Checking one never waits for the daemon.

use std::path::PathBuf;

use rekindle_devices::block::Cache;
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
        let backing = Backing::Plain(self.path_on_host.ok_or(Error::new("x"))?);
        match &backing {
            Backing::Plain(path) => drop(open_plain(path, read_only)?),
        }
        let cache = match (self.cache_type, &backing) {
            (Some(CacheType::Unsafe), _) | (None, Backing::Plain(_)) => Cache::Unsafe,
            (Some(CacheType::Writeback), _) => Cache::Writeback,
        };
        let Self { drive_id: id, is_root_device: is_root, partuuid, .. } = self;
        Ok(Drive { id, is_root, partuuid, read_only, cache, backing })
    }
}

fn is_word(text: &str, joiner: char) -> bool {
    (1..=64).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == joiner)
}
