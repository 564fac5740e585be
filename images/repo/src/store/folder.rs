//! A repository in a folder.
//!
//! Every file is written under `NAME/.unfinished`, synced, and renamed into place, and its folder
//! is synced before the call returns. So after a crash the changes that exist are a prefix of those
//! that were made.

use std::fs;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use derive_more::Display;
use rekindle_format::{Digest, Pack};
use sha2::{Digest as _, Sha256};
use tempfile::TempPath;

use super::Store;
use crate::backend::MAX_FILE_SIZE;
use crate::error::{RepositoryError as Error, Result};
use crate::os::open;
use crate::{StagedPack, staging};

pub(super) const UNFINISHED: &str = ".unfinished";

#[derive(Display)]
#[display("{}", _0.display())]
pub(crate) struct Folder(pub PathBuf);

impl Store for Folder {
    fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let path = self.0.join(path);
        if_present(read(&path, 0..MAX_FILE_SIZE)).map_err(Error::io("read", &path))
    }

    fn read_range(&self, path: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let path = self.0.join(path);
        read(&path, range).map_err(Error::io("read", &path))
    }

    fn size(&self, path: &str) -> Result<Option<u64>> {
        let path = self.0.join(path);
        if_present(path.metadata().map(|file| file.len())).map_err(Error::io("read", &path))
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        let path = self.0.join(folder);
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        match fs::read_dir(&path).and_then(|all| all.map(|entry| entry.map(name)).collect()) {
            Err(error)
                if !folder.is_empty()
                    && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(Vec::new())
            }
            names => names.map_err(Error::io("list", &path)),
        }
    }

    /// A file is created once, even where the file system does not honour the lock.
    fn swap(&self, path: &str, old: Option<&[u8]>, new: &[u8], _: &[Pack]) -> Result<bool> {
        let held = self.read(path)?;
        if held.as_deref() != old {
            return Ok(held.as_deref() == Some(new));
        }
        let image = self.0.join(path.split_once('/').map_or(path, |(image, _)| image));
        let (mut file, temporary) = staging::temporary(&image.join(UNFINISHED))?.into_parts();
        let path = self.0.join(path);
        match file.write_all(new).and_then(|()| install(temporary, &path, old.is_some())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            written => written.map(|()| true).map_err(Error::io("write", &path)),
        }
    }

    /// Replaces a damaged pack.
    fn put_pack(&self, path: &str, staged: StagedPack) -> Result<()> {
        let path = self.0.join(path);
        if holds(&path, staged.pack()) {
            return Ok(());
        }
        let name = staged.name.ok_or_else(|| io::Error::other("it was staged for another store"));
        name.and_then(|name| install(name, &path, true)).map_err(Error::io("write", &path))
    }

    fn delete(&self, path: &str) -> Result<()> {
        let path = self.0.join(path);
        let deleted = fs::remove_file(&path).and_then(|()| sync(parent(&path)));
        if_present(deleted).map(drop).map_err(Error::io("delete", &path))
    }

    fn collects_packs(&self) -> bool {
        false
    }

    fn is_local(&self) -> bool {
        true
    }
}

pub(super) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn read(path: &Path, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut file = open(path)?;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(range.start))?;
    file.take(range.end - range.start).read_to_end(&mut bytes)?;
    Ok(bytes)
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
    sync(parent(path))
}

pub(super) fn create_folder(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    if parent(path) != path {
        create_folder(parent(path))?;
    }
    match fs::create_dir(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ if path.symlink_metadata().is_ok() && !path.is_dir() => {
            Err(ErrorKind::NotADirectory.into())
        }
        _ => sync(parent(path)),
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(super) fn sync(path: &Path) -> io::Result<()> {
    open(path)?.sync_all()
}
