//! The layout of the state folder; `docs/format.md` lists its files.

use std::collections::BTreeSet;
use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rekindle_disk::protocol::{CacheStatus, Refusal};
use rekindle_disk::space::{Cache, Quota};
use rekindle_format::{ChannelName, Digest, ImageName, Manifest, Signed, Stream, layout};
use rekindle_trust::{Domain, Floors, FloorsError, lock_within};
use rustix::fs::OFlags;

use crate::cache::{Spools, StateStore};
use crate::kept_overlays::Sweeper;
use crate::state_path::StatePath;
use crate::{Config, floors};

const MARKER: &str = "rekindle-state 1\n";
const LOCK_ATTEMPTS: usize = 100;
const LOCK_RETRY: Duration = Duration::from_millis(10);
/// A holder of a domain's lock that takes longer has been stopped.
const DOMAIN_LOCK_WAIT: Duration = Duration::from_secs(1);
const DISK_RECORD_FILES: [&str; 5] = ["cache", "progress", "trimmed", "healed", "path"];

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
        let anchor = config.tpm.as_ref().map(floors::anchor).transpose()?;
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

    /// Whether `file` takes its space from the same file system.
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

/// Names the content of a stream, whichever releases carry it.
pub(crate) fn content_id(stream: &Stream) -> Digest {
    Digest::of_parts(&[&stream.root_hash.0, &stream.size.to_le_bytes()])
}

/// One trust domain's part of the state folder.
#[derive(Clone)]
pub(crate) struct DomainState(StatePath);

impl DomainState {
    pub(crate) fn all(root: &StatePath) -> Vec<Self> {
        root.join("domains").children().into_iter().map(Self).collect()
    }

    pub(crate) fn name(&self) -> &str {
        self.0.name().unwrap_or_default()
    }

    /// Keeps other threads and processes out while it is held, unless one of them has been stopped.
    pub(crate) fn lock(&self) -> Option<File> {
        File::open(&self.0.path).ok().filter(|folder| lock_within(folder, DOMAIN_LOCK_WAIT))
    }

    /// A copy of the repository's file at `path`.
    pub(crate) fn signed(&self, path: &str) -> StatePath {
        self.0.join("images").join(path)
    }

    /// The folder of each image's name.
    pub(crate) fn names(&self) -> Vec<StatePath> {
        self.0.join("images").children()
    }

    /// The stored releases whose manifest is intact, whoever signed it.
    pub(crate) fn releases(&self) -> Vec<(StatePath, Manifest)> {
        let files = self.names().into_iter().flat_map(|name| name.join("releases").children());
        let read = |file: StatePath| {
            let (manifest, _) =
                Signed::<Manifest>::parse(&file.read()?).ok()?.verify(|_| true).ok()?;
            Some((file, manifest))
        };
        files.filter_map(read).collect()
    }

    pub(crate) fn versions(&self, name: &ImageName) -> BTreeSet<u64> {
        self.signed(&layout::releases(name)).parse_children()
    }

    pub(crate) fn channels(&self, name: &ImageName) -> BTreeSet<ChannelName> {
        self.signed(&layout::channels(name)).parse_children()
    }

    /// Those that a channel was last looked up at, in place of the domain's own.
    pub(crate) fn noted_origins(&self, name: &ImageName, channel: &ChannelName) -> Vec<String> {
        let noted = self.origins(name, channel).read();
        noted.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    /// Failing to only means that the next daemon asks the domain's own.
    pub(crate) fn note_origins(&self, name: &ImageName, channel: &ChannelName, origins: &[String]) {
        match serde_json::to_vec(origins) {
            Ok(bytes) if !origins.is_empty() => drop(self.origins(name, channel).replace(&bytes)),
            _ => self.origins(name, channel).remove(),
        }
    }

    fn origins(&self, name: &ImageName, channel: &ChannelName) -> StatePath {
        self.signed(&format!("{name}/origins/{channel}"))
    }

    pub(crate) fn disk(&self, content: Digest) -> StatePath {
        self.0.join(format!("disks/{content}.img"))
    }

    pub(crate) fn tree(&self, content: Digest) -> StatePath {
        self.0.join(format!("trees/{content}.tree"))
    }

    pub(crate) fn index(&self, stream: &Stream) -> StatePath {
        let digest = stream.index.map_or(stream.root_hash, |index| index.sha256);
        self.0.join(format!("trees/{}.{digest:.16}.index", content_id(stream)))
    }

    /// Each release that carries the content may have its own.
    pub(crate) fn indexes(&self, content: Digest) -> Vec<StatePath> {
        let content = content.to_string();
        let is_index = |name: &str| name.starts_with(&content) && name.ends_with(".index");
        self.0.join("trees").children_where(is_index)
    }

    /// The unpacked kernel and initrd.
    pub(crate) fn boot_files(&self, content: Digest) -> StatePath {
        self.0.join(format!("trees/{content}.boot"))
    }

    pub(crate) fn used(&self, content: Digest) -> StatePath {
        self.0.join(format!("trees/{content}.used"))
    }

    /// All that have any file.
    pub(crate) fn content_ids(&self) -> BTreeSet<Digest> {
        let files =
            ["disks", "trees"].into_iter().flat_map(|folder| self.0.join(folder).children());
        files.filter_map(|file| file.path.file_prefix()?.to_str()?.parse().ok()).collect()
    }

    /// The tree, read-only. While it or a copy of its descriptor is open, the content is in use.
    pub(crate) fn use_content(&self, content: Digest) -> io::Result<File> {
        let hint = self.tree(content);
        let mut tree = hint.open()?.reopen()?;
        // An eviction holds the lock briefly. A client that holds it for ever must not stop others.
        for _ in 0..LOCK_ATTEMPTS {
            match tree.try_lock_shared() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_RETRY),
                Ok(()) if tree.metadata()?.nlink() == 0 && hint.create().is_ok() => {}
                _ => break,
            }
            tree = hint.open()?.reopen()?;
        }
        self.touch(content);
        Ok(tree)
    }

    /// Notes that the content was used now. Failing to only gets it evicted sooner.
    pub(crate) fn touch(&self, content: Digest) {
        let _ = self.used(content).create().and_then(|file| file.set_modified(SystemTime::now()));
    }

    pub(crate) fn catalog(&self) -> StatePath {
        self.0.join("catalog")
    }

    /// `kind` is one of [`DISK_RECORD_FILES`].
    pub(crate) fn disk_record(&self, id: u32, kind: &str) -> StatePath {
        self.0.join(format!("holders/{id:08x}.{kind}"))
    }

    pub(crate) fn disk_record_files(&self, id: u32) -> Vec<PathBuf> {
        DISK_RECORD_FILES.map(|kind| self.disk_record(id, kind).path).into()
    }

    pub(crate) fn known_disk_ids(&self) -> BTreeSet<u32> {
        let id =
            |file: &StatePath| u32::from_str_radix(file.path.file_prefix()?.to_str()?, 16).ok();
        self.0.join("holders").children().iter().filter_map(id).collect()
    }

    /// It has a folder for each content, with the record of each kept overlay on it.
    pub(crate) fn overlays(&self) -> StatePath {
        self.0.join("overlays")
    }
}
