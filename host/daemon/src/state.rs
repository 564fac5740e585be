//! The state folder; `docs/state.md` lists its files.
//!
//! Apart from the floors, everything in it is a hint that is verified on use. So whatever stands
//! in a file's place is replaced, and a file that cannot be had is done without.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rekindle_format::{Boot, ChannelName, Digest, ImageName, MAX_SIGNED_SIZE, Stream, layout};
use rekindle_proto::Refusal;
use rekindle_trust::{Domain, Floors};

use crate::cache::{Cache, Entry};
use crate::state_file::StateFile;
use crate::{Config, floors};

const MARKER: &str = "rekindle-state 1\n";
const LOCK_ATTEMPTS: usize = 100;
const LOCK_RETRY: Duration = Duration::from_millis(10);

pub(crate) struct State {
    root: PathBuf,
    pub(crate) floors: Floors,
    pub(crate) cache: Arc<Cache>,
}

impl State {
    pub(crate) fn open(config: &Config) -> Result<Self, Refusal> {
        let root = &config.state_dir();
        let refuse =
            |why: String| Refusal::failed(format!("cannot use the state folder {root:?}: {why}"));
        let root = std::path::absolute(root).map_err(|why| refuse(why.to_string()))?;
        let (limit, keep_free) =
            (config.cache_limit.map(|size| size.0), config.keep_free.map(|size| size.0));
        let cache = Arc::new(Cache::new(root.clone(), limit, keep_free));
        let anchor = config.tpm.as_ref().map(floors::anchor).transpose()?;
        let floors = Floors::new(&root, &root.join("domains"), anchor);
        let state = Self { floors, cache, root: root.clone() };
        let marker = state.hint("format");
        let found = String::from_utf8(marker.read().unwrap_or_default()).unwrap_or_default();
        let version = found.strip_prefix("rekindle-state ").map(|rest| rest.trim().parse::<u32>());
        if let Some(Ok(version @ 2..)) = version {
            return Err(refuse(format!(
                "it has format version {version}, and needs a newer Rekindle"
            )));
        }
        let prepared = DirBuilder::new().recursive(true).mode(0o700).create(&root);
        let prepared = prepared.and_then(|()| {
            if found == MARKER { Ok(()) } else { marker.replace(MARKER.as_bytes()) }
        });
        match prepared {
            Err(error) if !is_out_of_room(&error) => return Err(refuse(error.kind().to_string())),
            Err(error) => tracing::warn!("nothing can be stored in {root:?}: {}", error.kind()),
            Ok(()) => {}
        }
        Ok(state)
    }

    pub(crate) fn grant(&self, socket: &Path) -> Hint {
        self.hint(&format!("grants/{:.32}", Digest::of(socket.as_os_str().as_encoded_bytes())))
    }

    pub(crate) fn grants(&self) -> Vec<Hint> {
        self.hint("grants").children()
    }

    fn hint(&self, relative: &str) -> Hint {
        Hint {
            root: Some(self.root.clone()),
            path: self.root.join(relative),
            cache: self.cache.clone(),
        }
    }

    pub(crate) fn domain(&self, domain: &Domain) -> DomainState {
        // Once `domains` exists, missing floors count as lost. So it must not be made before them.
        let mut domains = self.hint("domains");
        domains.root.take_if(|_| !domains.path.exists() && self.floors.confirm() != Ok(true));
        DomainState(domains.join(domain.name()))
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
pub(crate) struct DomainState(Hint);

impl DomainState {
    /// A copy of the repository's file at `path`.
    pub(crate) fn signed(&self, path: &str) -> Hint {
        self.hint(format!("images/{path}"))
    }

    pub(crate) fn disk(&self, stream: &Stream) -> Hint {
        self.hint(format!("disks/{}.img", content_id(stream)))
    }

    pub(crate) fn tree(&self, stream: &Stream) -> Hint {
        self.hint(format!("trees/{}.tree", content_id(stream)))
    }

    pub(crate) fn index(&self, stream: &Stream) -> Hint {
        let digest = stream.index.map_or(stream.root_hash, |index| index.sha256);
        self.hint(format!("trees/{}.{digest:.16}.index", content_id(stream)))
    }

    /// Keeps other threads and processes out while it is held, where the folder can be locked.
    pub(crate) fn lock(&self) -> Option<File> {
        File::open(&self.0.path).ok().filter(|folder| folder.lock().is_ok())
    }

    /// The stored releases of every image.
    pub(crate) fn releases(&self) -> Vec<Hint> {
        let images = self.0.join("images").children();
        images.iter().flat_map(|image| image.join("releases").children()).collect()
    }

    /// The channels of `name` that are stored.
    pub(crate) fn channels(&self, name: &ImageName) -> Vec<ChannelName> {
        let files = self.signed(&layout::channels(name)).children();
        let name = |file: &Hint| file.path.file_name()?.to_str()?.parse().ok();
        let mut channels: Vec<_> = files.iter().filter_map(name).collect();
        channels.sort();
        channels
    }

    /// All the files that hold this content.
    pub(crate) fn content(&self, stream: &Stream) -> Entry {
        let files = [
            self.disk(stream),
            self.tree(stream),
            self.index(stream),
            self.used(content_id(stream)),
        ];
        Entry::of(files.map(|hint| hint.path))
    }

    /// The tree, read-only. While it or a copy of its descriptor is open, the content is in use.
    pub(crate) fn use_content(&self, stream: &Stream) -> io::Result<File> {
        let hint = self.tree(stream);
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
        self.touch(content_id(stream));
        Ok(tree)
    }

    /// Notes that the content was used now. Failing to only gets it evicted sooner.
    pub(crate) fn touch(&self, content: Digest) {
        let _ = self.used(content).create().and_then(|file| file.set_modified(SystemTime::now()));
    }

    fn used(&self, content: Digest) -> Hint {
        self.hint(format!("trees/{content}.used"))
    }

    /// The unpacked kernel and initrd. They lie among the trees, which are evicted whole.
    pub(crate) fn boot_files(&self, boot: &Boot) -> Hint {
        self.hint(format!("trees/{}.boot", boot.content_id()))
    }

    pub(crate) fn boot_content(&self, boot: &Boot) -> Entry {
        Entry::of([self.boot_files(boot).path, self.used(boot.content_id()).path])
    }

    pub(crate) fn catalog(&self) -> Hint {
        self.hint("catalog".to_owned())
    }

    /// `kind` is `path`, `cache` or `progress`.
    pub(crate) fn holder(&self, id: u32, kind: &str) -> Hint {
        self.hint(format!("holders/{id:08x}.{kind}"))
    }

    fn hint(&self, relative: String) -> Hint {
        self.0.join(&relative)
    }
}

/// A file of the state folder.
#[derive(Clone)]
pub(crate) struct Hint {
    /// The state folder; `None` while nothing may be made.
    root: Option<PathBuf>,
    pub(crate) path: PathBuf,
    cache: Arc<Cache>,
}

impl Hint {
    fn join(&self, relative: impl AsRef<Path>) -> Self {
        Self { path: self.path.join(relative), ..self.clone() }
    }

    fn children(&self) -> Vec<Self> {
        let children = fs::read_dir(&self.path).into_iter().flatten().flatten();
        children.map(|child| self.join(child.file_name())).collect()
    }

    pub(crate) fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }
    /// The content of a small file.
    pub(crate) fn read(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_existing()?.take(MAX_SIGNED_SIZE as u64 + 1).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    /// Sets the content of a small file, atomically and durably.
    pub(crate) fn replace(&self, bytes: &[u8]) -> io::Result<()> {
        if self.read().as_deref() == Some(bytes) {
            return Ok(());
        }
        let folder = self.clear_the_way()?;
        let mut staged = tempfile::NamedTempFile::new_in(folder)?;
        staged.as_file_mut().write_all(bytes)?;
        staged.as_file().sync_data()?;
        staged.persist(&self.path)?;
        File::open(folder)?.sync_all()
    }

    pub(crate) fn open_existing(&self) -> Option<File> {
        let file = options().open(&self.path).ok()?;
        file.metadata().is_ok_and(|found| found.is_file()).then_some(file)
    }

    /// Opens it to read and write, and makes it if need be.
    pub(crate) fn create(&self) -> io::Result<File> {
        self.clear_the_way()?;
        options().write(true).create(true).mode(0o600).open(&self.path)
    }

    pub(crate) fn open(&self) -> io::Result<Arc<StateFile>> {
        StateFile::new(self.create(), || self.open_existing(), Some(self.cache.clone()))
    }

    /// Makes the folders above the file, and removes whatever is not of the right kind.
    fn clear_the_way(&self) -> io::Result<&Path> {
        let Some(root) = &self.root else {
            return Err(io::Error::new(ErrorKind::StorageFull, "the state folder takes no files"));
        };
        let folder = self.path.parent().unwrap_or(root);
        for above in folder.ancestors().take_while(|above| above != root) {
            if !above.is_dir() && above.symlink_metadata().is_ok() {
                fs::remove_file(above)?;
            }
        }
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        match self.path.symlink_metadata() {
            Ok(found) if found.is_dir() => fs::remove_dir_all(&self.path)?,
            Ok(found) if !found.is_file() => fs::remove_file(&self.path)?,
            _ => {}
        }
        Ok(folder)
    }
}

/// Neither follows a link out of the state folder nor waits for the other end of a FIFO.
fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}
