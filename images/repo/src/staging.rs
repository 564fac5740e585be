//! Packs on their way into a repository. They are hashed as they are written, to a file that no
//! reader can find: one that has no name, unless it is to be renamed into place.

use std::fs::{File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rekindle_format::layout::PACK_HEADER;
use rekindle_format::{Hasher, Pack};
use tempfile::{NamedTempFile, TempPath};

use crate::error::{RepositoryError, Result};

const WRITE_BUFFER: usize = 1 << 20;

pub struct PackWriter {
    file: BufWriter<File>,
    name: Option<TempPath>,
    folder: PathBuf,
    hasher: Hasher,
    size: u64,
}

impl PackWriter {
    /// `file` is empty, and lies in `folder`.
    pub(crate) fn new(file: File, name: Option<TempPath>, folder: &Path) -> Result<Self> {
        let file = BufWriter::with_capacity(WRITE_BUFFER, file);
        let folder = folder.to_owned();
        let mut pack = Self { file, name, folder, hasher: Hasher::default(), size: 0 };
        pack.append(PACK_HEADER)?;
        Ok(pack)
    }

    /// The bytes so far, the header included.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn append(&mut self, frame: &[u8]) -> Result<()> {
        self.file.write_all(frame).map_err(RepositoryError::io("write in", &self.folder))?;
        self.hasher.update(frame);
        self.size += frame.len() as u64;
        Ok(())
    }

    pub fn finish(self) -> Result<StagedPack> {
        let file = self.file.into_inner().map_err(|error| error.into_error());
        let file = file.map_err(RepositoryError::io("write in", &self.folder))?;
        let pack = Pack::new(self.hasher.finish(), self.size);
        Ok(StagedPack { pack, file, name: self.name })
    }
}

/// A whole pack that no reader can see yet. Dropping it leaves no trace.
pub struct StagedPack {
    pack: Pack,
    pub(crate) file: File,
    pub(crate) name: Option<TempPath>,
}

impl StagedPack {
    pub fn pack(&self) -> Pack {
        self.pack.clone()
    }
}

pub(crate) fn temporary(folder: &Path) -> Result<NamedTempFile> {
    // The umask decides, as for any file: a web server often runs as another user.
    let file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    file.map_err(RepositoryError::io("write in", folder))
}
