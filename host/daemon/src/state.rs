//! The state folder; `docs/state.md` lists its files.
//!
//! Apart from the floors, everything in it is a hint that is verified on use. So whatever stands
//! in a file's place is replaced, and a file that cannot be had is done without.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_disk::{HostFile, SharedStorage, Storage};
use rekindle_format::{Digest, MAX_SIGNED_SIZE, Stream};
use rekindle_proto::Refusal;
use rekindle_trust::{Domain, Floors};
use rustix::fs::MemfdFlags;

const MARKER: &str = "rekindle-state 1\n";

pub(crate) struct State {
    root: PathBuf,
    pub(crate) floors: Floors,
}

impl State {
    pub(crate) fn open(root: &Path) -> Result<Self, Refusal> {
        let refuse =
            |why: String| Refusal::failed(format!("cannot use the state folder {root:?}: {why}"));
        let root = std::path::absolute(root).map_err(|why| refuse(why.to_string()))?;
        let marker = Hint { root: root.clone(), path: root.join("format") };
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
        Ok(Self { floors: Floors::new(&root, &root.join("domains")), root })
    }

    /// Fails if the floors are lost.
    pub(crate) fn domain(&self, domain: &Domain) -> Result<DomainState, Refusal> {
        // Once `domains` exists, missing floors count as lost. So it must not be made before them.
        let has_floors = self.floors.establish().map_err(Refusal::trust)?;
        let domains = self.root.join("domains");
        let root = if has_floors || domains.exists() { self.root.clone() } else { PathBuf::new() };
        Ok(DomainState { root, folder: domains.join(domain.name()) })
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
pub(crate) struct DomainState {
    /// Empty while nothing may be made.
    root: PathBuf,
    folder: PathBuf,
}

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

    pub(crate) fn catalog(&self) -> Hint {
        self.hint("catalog".to_owned())
    }

    /// `kind` is `path`, `cache` or `progress`.
    pub(crate) fn holder(&self, id: u32, kind: &str) -> Hint {
        self.hint(format!("holders/{id:08x}.{kind}"))
    }

    fn hint(&self, relative: String) -> Hint {
        Hint { root: self.root.clone(), path: self.folder.join(relative) }
    }
}

/// A file of the state folder.
#[derive(Clone)]
pub(crate) struct Hint {
    root: PathBuf,
    pub(crate) path: PathBuf,
}

impl Hint {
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
        StateFile::new(self.create(), || self.open_existing())
    }

    /// Makes the folders above the file, and removes whatever is not of the right kind.
    fn clear_the_way(&self) -> io::Result<&Path> {
        if self.root.as_os_str().is_empty() {
            return Err(io::Error::new(ErrorKind::StorageFull, "the state folder takes no files"));
        }
        let folder = self.path.parent().unwrap_or(&self.root);
        for above in folder.ancestors().take_while(|above| *above != self.root) {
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

/// A file that may be read-only, or absent and therefore empty. Then each write says why.
pub(crate) struct StateFile {
    host: HostFile,
    unwritable: Option<String>,
}

impl StateFile {
    pub(crate) fn new(
        writable: io::Result<File>,
        read_only: impl FnOnce() -> Option<File>,
    ) -> io::Result<Arc<Self>> {
        let unwritable = writable.as_ref().err().map(io::Error::to_string);
        let file = match writable.ok().or_else(read_only) {
            Some(file) => file,
            None => rustix::fs::memfd_create("absent", MemfdFlags::CLOEXEC)?.into(),
        };
        Ok(Arc::new(Self { host: HostFile::new(file), unwritable }))
    }

    /// For reading only.
    pub(crate) fn or_absent(file: Option<File>) -> io::Result<SharedStorage> {
        Ok(Self::new(Err(ErrorKind::PermissionDenied.into()), || file)?)
    }

    pub(crate) fn file(&self) -> &File {
        self.host.file()
    }

    pub(crate) fn is_device(&self) -> bool {
        self.host.is_device()
    }

    /// The same file, read-only, with a position and locks of its own.
    pub(crate) fn reopen(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(self.file())))
    }

    fn writable(&self) -> io::Result<&HostFile> {
        self.unwritable.as_deref().map_or(Ok(&self.host), |why| Err(io::Error::other(why)))
    }
}

impl Storage for StateFile {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.host.read(buffer, offset)
    }

    fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.host.read_ready(buffer, offset)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.writable()?.write(data, offset)
    }

    fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        self.writable()?.zero(offset, len)
    }

    fn sync(&self) -> io::Result<()> {
        self.writable().map_or(Ok(()), Storage::sync)
    }

    fn next_data(&self, offset: u64) -> u64 {
        self.host.next_data(offset)
    }

    fn size(&self) -> io::Result<u64> {
        self.host.size()
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.writable()?.resize(size)
    }
}
