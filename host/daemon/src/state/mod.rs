//! The state folder; `docs/format.md` lists its files.

pub(crate) mod cache;
mod domain;
pub(crate) mod images;
pub(crate) mod journal;
pub(crate) mod kept_overlays;
pub(crate) mod known_disks;
pub(crate) mod loans;
pub(crate) mod locks;
mod path;

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_disk::config::text_file;
use rekindle_disk::protocol::{CacheStatus, Refusal};
use rekindle_disk::space::{Cache, Quota};
use rekindle_format::Digest;
use rekindle_trust::{Anchor, Domain, Floors, FloorsError, open_tpm};
use rustix::fs::OFlags;

use self::cache::{Spools, StateStore};
pub(crate) use self::domain::{DomainState, content_id, content_of};
use self::kept_overlays::Sweeper;
pub(crate) use self::path::StatePath;
use crate::{Config, TpmConfig};

const MARKER: &str = "rekindle-state 1\n";

pub(crate) struct State {
    root: StatePath,
    pub(crate) floors: Floors,
    pub(crate) cache: Arc<Cache>,
    pub(crate) spools: Arc<Spools>,
    pub(crate) sweeper: Arc<Sweeper>,
}

impl State {
    pub(crate) fn open(config: &Config) -> Result<Self, Refusal> {
        let path = &config.state_dir();
        let refuse =
            |why: String| Refusal::failed(format!("cannot use the state folder {path:?}: {why}"));
        let root =
            StatePath::root(std::path::absolute(path).map_err(|why| refuse(why.to_string()))?);
        let sweeper = Sweeper::new(root.clone());
        let keep_free = config.keep_free.map(|it| it.0);
        let store = StateStore { root: root.clone(), keep_free, sweeper: sweeper.clone() };
        let cache = Arc::new(Cache::new(Box::new(store), config.cache_limit.map(|it| it.0)));
        let spools = Arc::new(Spools { root: root.clone(), cache: cache.clone() });
        let anchor = config.tpm.as_ref().map(open_anchor).transpose()?;
        let floors = Floors::new(&root.path, &root.join("domains").path, anchor);
        let found = String::from_utf8(root.join("format").read().unwrap_or_default());
        let found = found.unwrap_or_default();
        let version = found.strip_prefix("rekindle-state ").map(|rest| rest.trim().parse::<u32>());
        if let Some(Ok(version @ 2..)) = version {
            return Err(refuse(format!(
                "it has format version {version}, and needs a newer Rekindle"
            )));
        }
        let state = Self { root, floors, cache, spools, sweeper };
        match state.prepare() {
            Err(error) if !is_out_of_room(&error) => return Err(refuse(error.kind().to_string())),
            Err(error) => tracing::warn!("nothing can be stored in {path:?}: {}", error.kind()),
            Ok(()) => {}
        }
        Ok(state)
    }

    /// False if they cannot be written. A folder that there was no room for is made first.
    pub(crate) fn confirm_floors(&self) -> Result<bool, FloorsError> {
        if !self.root.join("format").path.exists() {
            let _ = self.prepare();
        }
        self.floors.confirm()
    }

    pub(crate) fn grant(&self, socket: &Path) -> StatePath {
        self.root.join(format!("grants/{:.32}", Digest::of(socket.as_os_str().as_encoded_bytes())))
    }

    pub(crate) fn grants(&self) -> Vec<StatePath> {
        self.root.join("grants").children()
    }

    pub(crate) fn domain(&self, domain: &Domain) -> DomainState {
        // Once `domains` exists, missing floors count as lost. So it must not be made before them.
        let domains = self.root.join("domains");
        let may_write = domains.path.exists() || self.confirm_floors() == Ok(true);
        DomainState(domains.join(domain.name()).writable_if(may_write))
    }

    /// All that have files here, whether or not they are still configured.
    pub(crate) fn domains(&self) -> Vec<DomainState> {
        DomainState::all(&self.root)
    }

    /// A nameless file, for a throw-away overlay.
    pub(crate) fn scratch_file(&self) -> Result<File, Refusal> {
        tempfile::tempfile_in(&self.root.path).map_err(Refusal::failed)
    }

    /// Returns the bytes that this freed. A client gets no more than writing to `overlay` would take.
    pub(crate) fn make_room_for(&self, overlay: File, bytes: u64) -> u64 {
        let is_writable =
            rustix::fs::fcntl_getfl(&overlay).is_ok_and(|it| it.contains(OFlags::RDWR));
        match overlay.metadata() {
            Ok(found) if found.is_file() && is_writable && self.shares_volume(&overlay) => {
                self.cache.make_room_beside(bytes.min(Quota::most_room(found.blocks() * 512)))
            }
            _ => 0,
        }
    }

    /// Whether `file` takes its space from the same file system.
    pub(crate) fn shares_volume(&self, file: &File) -> bool {
        let volume = |file: &File| {
            Some((file.metadata().ok()?.dev(), rustix::fs::fstatvfs(file).ok()?.f_fsid))
        };
        let own = File::open(&self.root.path).ok().as_ref().and_then(volume);
        // A stacked file system gives files and folders different devices.
        own.zip(volume(file))
            .is_some_and(|(own, other)| own.0 == other.0 || own.1 != 0 && own.1 == other.1)
    }

    pub(crate) fn cache_status(&self) -> CacheStatus {
        let usage = self.cache.usage();
        CacheStatus {
            used_bytes: usage.used,
            limit_bytes: Some(self.cache.limit(usage)),
            room_bytes: usage.room,
            evicted_bytes: self.cache.evicted_bytes(),
        }
    }

    fn prepare(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.root.path)?;
        self.root.join("format").replace(MARKER.as_bytes())
    }
}

/// A full or read-only file system, on which a host serves verified bytes anyway.
pub(crate) fn is_out_of_room(error: &io::Error) -> bool {
    use ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem)
}

fn open_anchor(config: &TpmConfig) -> Result<Box<dyn Anchor>, Refusal> {
    let read = |path: &PathBuf| match text_file::read(path) {
        Ok(text) if !text.trim().is_empty() => Ok(text.trim().to_owned()),
        outcome => {
            let why = outcome.err().unwrap_or("it is empty".to_owned());
            Err(Refusal::failed(format!("cannot use the TPM's secret {path:?}: {why}")))
        }
    };
    let secret = config.secret_file.as_ref().map(read).transpose()?;
    open_tpm(&config.device, config.index, secret).map_err(Refusal::failed)
}

pub(crate) fn floors_refusal(error: FloorsError) -> Refusal {
    if error.is_about_trust() { Refusal::trust(error) } else { Refusal::failed(error) }
}
