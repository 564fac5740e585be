//! Writes a repository in a folder.
//!
//! One writer at a time works on an image, under a lock that dies with it. Every file is written
//! under `NAME/.unfinished`, synced, and renamed into place, and its folder is synced before the
//! call returns. So a reader finds a file whole or not at all, and after a crash the files that
//! exist are a prefix of those that were added. The next writer drops what was unfinished.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rekindle_format::layout::{self, PACK_HEADER};
use rekindle_format::{
    Channel, ChannelName, Digest, Document, FormatError, ImageName, MAX_SIGNED_SIZE, MAX_VERSION,
    Manifest, Pack, Signed,
};
use rustix::fs::OFlags;
use sha2::{Digest as _, Sha256};
use tempfile::{NamedTempFile, TempPath};

use crate::origin::{redact, scheme};

const WRITE_BUFFER: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum RepositoryError {
    #[error("cannot write to {0:?}: name a folder, and serve it or copy it to the origin")]
    Address(String),
    #[error("cannot {action} {path:?}: {cause}; check the repository's permissions and free space")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot use {path:?}: {cause}; restore that file from a copy")]
    Damaged { path: PathBuf, cause: FormatError },
    #[error("{name}:{version} already exists with other contents; publish another version")]
    VersionTaken { name: ImageName, version: u64 },
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> RepositoryError {
    move |cause| RepositoryError::Io { action, path: path.to_owned(), cause }
}

#[derive(Clone, Debug)]
pub struct Repository {
    root: PathBuf,
}

impl Repository {
    /// `address` is a folder, which need not exist yet.
    pub fn new(address: impl AsRef<Path>) -> Result<Self, RepositoryError> {
        let root = address.as_ref();
        let text = root.to_string_lossy();
        if text.is_empty() || scheme(&text).is_some() {
            return Err(RepositoryError::Address(redact(&text)));
        }
        Ok(Self { root: root.to_owned() })
    }

    /// The versions of `name`, in rising order.
    pub fn versions(&self, name: &ImageName) -> Result<Vec<u64>, RepositoryError> {
        let folder = self.root.join(layout::releases(name));
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(failed("list", &folder))?,
        };
        let mut versions = Vec::new();
        for entry in entries {
            let file_name = entry.map_err(failed("list", &folder))?.file_name();
            let text = file_name.to_string_lossy();
            let canonical = |version: &u64| *version <= MAX_VERSION && version.to_string() == text;
            versions.extend(text.parse().ok().filter(canonical));
        }
        versions.sort_unstable();
        Ok(versions)
    }

    /// Takes the right to change `name`. If another writer has it, calls `waiting`, and waits.
    pub fn lock(
        &self,
        name: &ImageName,
        waiting: impl FnOnce(),
    ) -> Result<ImageWriter, RepositoryError> {
        let folder = self.root.join(name.as_str());
        create_folder(&folder).map_err(failed("create", &folder))?;
        let path = folder.join(".lock");
        let lock = File::options().create(true).append(true).open(&path);
        let lock = lock.map_err(failed("create", &path))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                waiting();
                lock.lock()
            }
            taken => taken.map_err(io::Error::from),
        }
        .map_err(failed("lock", &path))?;

        let unfinished = folder.join(".unfinished");
        match fs::remove_dir_all(&unfinished) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => fs::create_dir(&unfinished),
        }
        .map_err(failed("create", &unfinished))?;
        Ok(ImageWriter { root: self.root.clone(), name: name.clone(), unfinished, _lock: lock })
    }
}

/// Changes one image. Add the packs, then the release, then the channel.
pub struct ImageWriter {
    root: PathBuf,
    name: ImageName,
    unfinished: PathBuf,
    _lock: File,
}

impl ImageWriter {
    /// A release and its manifest. Its signature is sound, but may be anyone's.
    pub fn release(
        &self,
        version: u64,
    ) -> Result<Option<(Signed<Manifest>, Manifest)>, RepositoryError> {
        self.read_signed(&layout::release(&self.name, version), |manifest: &Manifest| {
            manifest.name == self.name && manifest.version == version
        })
    }

    /// Like [`ImageWriter::release`].
    pub fn channel(
        &self,
        channel: &ChannelName,
    ) -> Result<Option<(Signed<Channel>, Channel)>, RepositoryError> {
        self.read_signed(&layout::channel(&self.name, channel), |found: &Channel| {
            found.name == self.name && found.channel == *channel
        })
    }

    /// A folder for large working files, which is emptied even after a crash.
    pub fn scratch(&self) -> &Path {
        &self.unfinished
    }

    pub fn start_pack(&self) -> Result<PackWriter, RepositoryError> {
        let (file, path) = self.temporary()?.into_parts();
        let file = BufWriter::with_capacity(WRITE_BUFFER, file);
        let mut pack = PackWriter { file, path, hasher: Sha256::new(), size: 0 };
        pack.append(PACK_HEADER)?;
        Ok(pack)
    }

    /// Leaves an equal pack untouched, and replaces a damaged one.
    pub fn add_pack(&self, staged: StagedPack) -> Result<(), RepositoryError> {
        let path = self.root.join(layout::pack(&self.name, &staged.pack.sha256));
        if holds(&path, staged.pack) {
            // Whoever put it there may have died before this step.
            return sync_parent(&path).map_err(failed("sync", &path));
        }
        install(staged.path, &path, true).map_err(failed("write", &path))
    }

    /// Fails if the version exists, even where the file system does not honour the lock.
    pub fn add_release(
        &self,
        version: u64,
        release: &Signed<Manifest>,
    ) -> Result<(), RepositoryError> {
        match self.write(&layout::release(&self.name, version), release.as_bytes(), false) {
            Err(RepositoryError::Io { cause, .. }) if cause.kind() == ErrorKind::AlreadyExists => {
                Err(RepositoryError::VersionTaken { name: self.name.clone(), version })
            }
            result => result,
        }
    }

    pub fn set_channel(
        &self,
        channel: &ChannelName,
        signed: &Signed<Channel>,
    ) -> Result<(), RepositoryError> {
        // The release may be the last, unsynced step of a writer that died.
        let releases = self.root.join(layout::releases(&self.name));
        sync(&releases).map_err(failed("sync", &releases))?;
        self.write(&layout::channel(&self.name, channel), signed.as_bytes(), true)
    }

    fn read_signed<T: Document>(
        &self,
        path: &str,
        belongs: impl FnOnce(&T) -> bool,
    ) -> Result<Option<(Signed<T>, T)>, RepositoryError> {
        let path = self.root.join(path);
        let mut bytes = Vec::new();
        let limit = MAX_SIGNED_SIZE as u64 + 1;
        match open(&path).and_then(|file| file.take(limit).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.map_err(failed("read", &path))?,
        };
        let parse = || {
            let signed = Signed::parse(&bytes)?;
            let (document, _) = signed.verify(|_| true)?;
            if !belongs(&document) {
                let why = "it belongs under another name".to_owned();
                return Err(FormatError::Malformed { what: T::KIND, why });
            }
            Ok(Some((signed, document)))
        };
        parse().map_err(|cause| RepositoryError::Damaged { path, cause })
    }

    fn temporary(&self) -> Result<NamedTempFile, RepositoryError> {
        // The umask decides, as for any file: a web server often runs as another user.
        let file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(&self.unfinished);
        file.map_err(failed("write in", &self.unfinished))
    }

    fn write(&self, path: &str, bytes: &[u8], replace: bool) -> Result<(), RepositoryError> {
        let path = self.root.join(path);
        let (mut file, temporary) = self.temporary()?.into_parts();
        file.write_all(bytes)
            .and_then(|()| install(temporary, &path, replace))
            .map_err(failed("write", &path))
    }
}

impl Drop for ImageWriter {
    fn drop(&mut self) {
        // If this fails, the next writer does it.
        let _ = fs::remove_dir_all(&self.unfinished);
    }
}

pub struct PackWriter {
    file: BufWriter<File>,
    path: TempPath,
    hasher: Sha256,
    size: u64,
}

impl PackWriter {
    /// The bytes so far, the header included.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn append(&mut self, frame: &[u8]) -> Result<(), RepositoryError> {
        self.file.write_all(frame).map_err(failed("write", &self.path))?;
        self.hasher.update(frame);
        self.size += frame.len() as u64;
        Ok(())
    }

    pub fn finish(mut self) -> Result<StagedPack, RepositoryError> {
        self.file.flush().map_err(failed("write", &self.path))?;
        let pack = Pack { sha256: Digest(self.hasher.finalize().into()), size: self.size };
        Ok(StagedPack { pack, path: self.path })
    }
}

/// A whole pack that no reader can see yet. Dropping it leaves no trace.
pub struct StagedPack {
    pack: Pack,
    path: TempPath,
}

impl StagedPack {
    pub fn pack(&self) -> Pack {
        self.pack
    }
}

/// Does not wait, even for a FIFO.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path)
}

fn holds(path: &Path, pack: Pack) -> bool {
    let mut hasher = Sha256::new();
    open(path).and_then(|file| io::copy(&mut file.take(pack.size + 1), &mut hasher)).is_ok()
        && Digest(hasher.finalize().into()) == pack.sha256
}

fn install(temporary: TempPath, path: &Path, replace: bool) -> io::Result<()> {
    sync(&temporary)?;
    create_folder(parent(path))?;
    if replace { temporary.persist(path) } else { temporary.persist_noclobber(path) }?;
    sync_parent(path)
}

fn create_folder(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    if parent(path) != path {
        create_folder(parent(path))?;
    }
    match fs::create_dir(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ if !path.is_dir() => Err(ErrorKind::NotADirectory.into()),
        _ => sync_parent(path),
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn sync_parent(path: &Path) -> io::Result<()> {
    sync(parent(path))
}
