//! A file of the state folder. It is verified on use, so whatever stands in its place is replaced,
//! and one that cannot be had is done without.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use rekindle_disk::os::HostFile;
use rekindle_format::MAX_SIGNED_SIZE;
use serde::de::DeserializeOwned;

#[derive(Clone)]
pub(crate) struct StatePath {
    /// The state folder; `None` while nothing may be made.
    root: Option<PathBuf>,
    pub(crate) path: PathBuf,
}

impl StatePath {
    pub(crate) fn root(path: PathBuf) -> Self {
        Self { root: Some(path.clone()), path }
    }

    pub(crate) fn writable_if(self, is_writable: bool) -> Self {
        Self { root: self.root.filter(|_| is_writable), ..self }
    }

    pub(crate) fn join(&self, relative: impl AsRef<Path>) -> Self {
        Self { path: self.path.join(relative), root: self.root.clone() }
    }

    pub(crate) fn beside(&self, name: &str) -> Self {
        Self { path: self.path.with_file_name(name), root: self.root.clone() }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.path.file_name()?.to_str()
    }

    pub(crate) fn children(&self) -> Vec<Self> {
        self.children_where(|_| true)
    }

    pub(crate) fn children_where(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Self> {
        let children = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let names = children.filter_map(|child| child.file_name().into_string().ok());
        names.filter(|name| is_wanted(name)).map(|name| self.join(name)).collect()
    }

    /// The names of its children, as far as they are values of `T`.
    pub(crate) fn parse_children<T: FromStr + Ord>(&self) -> BTreeSet<T> {
        self.children().iter().filter_map(|child| child.name()?.parse().ok()).collect()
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

    pub(crate) fn read_json<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.read()?).ok()
    }

    /// Sets the content of a small file, atomically and durably.
    pub(crate) fn replace(&self, bytes: &[u8]) -> io::Result<()> {
        if self.read().as_deref() == Some(bytes) {
            return Ok(());
        }
        let folder = self.prepare_folder()?;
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

    pub(crate) fn open_writable(&self) -> Option<File> {
        let file = options().write(true).open(&self.path).ok()?;
        file.metadata().is_ok_and(|found| found.is_file()).then_some(file)
    }

    /// Opens it to read and write, and makes it if need be.
    pub(crate) fn create(&self) -> io::Result<File> {
        self.prepare_folder()?;
        options().write(true).create(true).mode(0o600).open(&self.path)
    }

    pub(crate) fn open(&self) -> io::Result<Arc<HostFile>> {
        HostFile::best_of(self.create(), || self.open_existing())
    }

    /// Makes the folders above the file, and removes whatever is not of the right kind.
    fn prepare_folder(&self) -> io::Result<&Path> {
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
