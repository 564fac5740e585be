//! A file that takes another's place whole or not at all. Whoever has the old one open or mapped
//! keeps it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;

use crate::error::{Context, Error, ensure};

/// Dropping it before [`AtomicFile::commit`] leaves nothing behind.
pub struct AtomicFile {
    pub file: File,
    /// Behind any symbolic links.
    pub path: PathBuf,
    /// Always the same for a path, so what a killed monitor has left goes with the next attempt.
    part: Option<PathBuf>,
}

impl AtomicFile {
    pub fn create(path: &Path) -> Result<Self, Error> {
        let failure = format!("cannot write {}", path.display());
        let path =
            fs::canonicalize(path).or_else(|_| std::path::absolute(path)).context(&failure)?;
        let name = path.file_name().filter(|_| path.is_file() || !path.exists());
        let name = name.ok_or("it is not a regular file").context(&failure)?;
        let part = path.with_file_name(OsString::from_iter([".".as_ref(), name, ".part".as_ref()]));
        let mut options = File::options();
        // It will hold the guest's secrets.
        options.read(true).write(true).create(true).mode(0o600);
        let file = options
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(&part)
            .context(&failure)?;
        let locked = rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive);
        ensure!(
            locked != Err(rustix::io::Errno::WOULDBLOCK),
            "{failure}: it is named twice, or another monitor is writing it"
        );
        file.set_len(0).context(&failure)?;
        Ok(Self { file, path, part: Some(part) })
    }

    pub fn failed(&self, cause: io::Error) -> Error {
        Error::new(format!("cannot write {}: {cause}", self.path.display()))
    }

    /// No file takes its place until all are on the disk.
    pub fn commit(mut files: Vec<Self>) -> Result<(), Error> {
        for staged in &files {
            staged.file.sync_all().map_err(|why| staged.failed(why))?;
        }
        for staged in &mut files {
            let moved = staged.part.iter().try_for_each(|part| fs::rename(part, &staged.path));
            moved.map_err(|why| staged.failed(why))?;
            staged.part = None;
        }
        files.iter().try_for_each(|staged| {
            let folder = staged.path.parent().unwrap_or(Path::new("/"));
            File::open(folder)
                .and_then(|folder| folder.sync_all())
                .map_err(|why| staged.failed(why))
        })
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        self.part.iter().for_each(|part| drop(fs::remove_file(part)));
    }
}
