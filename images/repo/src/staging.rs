//! Packs on their way into a repository. They are hashed as they are written, to a file that no
//! reader can find.

use std::fs::{File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rekindle_format::layout::PACK_HEADER;
use rekindle_format::{Hasher, Pack};
use tempfile::{NamedTempFile, TempPath};

use crate::error::{RepositoryError, Result};

const WRITE_BUFFER: usize = 1 << 20;

pub struct PackWriter {
    file: BufWriter<File>,
    path: TempPath,
    hasher: Hasher,
    size: u64,
}

impl PackWriter {
    pub(crate) fn new(scratch: &Path) -> Result<Self> {
        let (file, path) = temporary(scratch)?.into_parts();
        let file = BufWriter::with_capacity(WRITE_BUFFER, file);
        let mut pack = Self { file, path, hasher: Hasher::default(), size: 0 };
        pack.append(PACK_HEADER)?;
        Ok(pack)
    }

    /// The bytes so far, the header included.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn append(&mut self, frame: &[u8]) -> Result<()> {
        self.file.write_all(frame).map_err(RepositoryError::io("write", &self.path))?;
        self.hasher.update(frame);
        self.size += frame.len() as u64;
        Ok(())
    }

    pub fn finish(mut self) -> Result<StagedPack> {
        self.file.flush().map_err(RepositoryError::io("write", &self.path))?;
        let pack = Pack { sha256: self.hasher.finish(), size: self.size };
        Ok(StagedPack { pack, path: self.path })
    }
}

/// A whole pack that no reader can see yet. Dropping it leaves no trace.
pub struct StagedPack {
    pack: Pack,
    pub(crate) path: TempPath,
}

impl StagedPack {
    pub fn pack(&self) -> Pack {
        self.pack
    }
}

pub(crate) fn temporary(folder: &Path) -> Result<NamedTempFile> {
    // The umask decides, as for any file: a web server often runs as another user.
    let file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    file.map_err(RepositoryError::io("write in", folder))
}
