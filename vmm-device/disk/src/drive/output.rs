//! An export's file. It appears whole or not at all, for its owner alone, and by default takes the
//! place of nothing but an identical one.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::Storage;
use crate::os::HostFile;
use crate::protocol::Refusal;

const CHUNK: usize = 1 << 20;

pub(crate) struct Output<'a> {
    path: &'a Path,
    staged: NamedTempFile,
    may_overwrite: bool,
}

impl<'a> Output<'a> {
    pub(crate) fn create(
        path: &'a Path,
        inputs: &[&Path],
        may_overwrite: bool,
    ) -> Result<Self, Refusal> {
        let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(cannot_write(path, "it exists and is not a file"));
        }
        if identity(path).is_some() && inputs.iter().any(|input| identity(input) == identity(path))
        {
            return Err(cannot_write(path, "the export is read from it"));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let staged = NamedTempFile::new_in(folder.unwrap_or(Path::new(".")))
            .map_err(|why| cannot_write(path, why.kind()))?;
        Ok(Self { path, staged, may_overwrite })
    }

    /// Refuses now what [`Output::commit`] would refuse after all the work.
    pub(crate) fn expect_size(&self, size: u64) -> Result<(), Refusal> {
        let differs = fs::metadata(self.path).is_ok_and(|found| found.len() != size);
        if differs && !self.may_overwrite { Err(self.is_taken()) } else { Ok(()) }
    }

    pub(crate) fn write(&self, data: &[u8], offset: u64) -> Result<(), Refusal> {
        self.staged.as_file().write_all_at(data, offset).map_err(|why| cannot_write(self.path, why))
    }

    pub(crate) fn commit(self, size: Option<u64>) -> Result<(), Refusal> {
        let path = self.path;
        let is_taken = self.is_taken();
        let file = self.staged.as_file();
        let finished =
            size.map_or(Ok(()), |size| file.set_len(size)).and_then(|()| file.sync_all());
        finished.map_err(|why| cannot_write(path, why))?;
        let persisted = match self.may_overwrite {
            true => self.staged.persist(path),
            false => self.staged.persist_noclobber(path),
        };
        match persisted {
            Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => {
                is_identical(failure.file.path(), path)
                    .unwrap_or(false)
                    .then_some(())
                    .ok_or(is_taken)
            }
            outcome => outcome.map(drop).map_err(|failure| cannot_write(path, failure.error)),
        }
    }

    fn is_taken(&self) -> Refusal {
        let why = "it exists, and holds something else; name another file, or add --overwrite";
        cannot_write(self.path, why)
    }
}

/// Reads none of the holes that both have.
fn is_identical(one: &Path, other: &Path) -> io::Result<bool> {
    let one = HostFile::new(File::open(one)?);
    let other = HostFile::new(File::open(other)?);
    let size = one.size()?;
    if size != other.size()? {
        return Ok(false);
    }
    let mut ours = vec![0; CHUNK];
    let mut theirs = vec![0; CHUNK];
    let mut offset = 0;
    loop {
        let at = one.next_data(offset).min(other.next_data(offset));
        if at >= size {
            return Ok(true);
        }
        let count = one.read(&mut ours, at)?;
        if other.read(&mut theirs, at)? != count || ours[..count] != theirs[..count] {
            return Ok(false);
        }
        offset = at + CHUNK as u64;
    }
}

fn cannot_write(path: &Path, why: impl std::fmt::Display) -> Refusal {
    Refusal::failed(format!("cannot write {path:?}: {why}"))
}
