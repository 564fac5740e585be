//! Raises that could not wait for the floors' lock, because its holder was stopped. Each is a file
//! of its own, which counts from the moment that it is whole. The next holder takes them in.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::Table;
use super::file::Replica;

const FOLDER: &str = "floors.deferred";
const MAX_FILES: usize = 4096;

/// A file that is still being written is not among them.
pub(super) struct Deferred(Vec<(PathBuf, Table)>);

impl Deferred {
    pub(super) fn read(state: &Path) -> Self {
        let files = fs::read_dir(state.join(FOLDER)).into_iter().flatten().flatten();
        let read =
            |path: PathBuf| Replica::read(path.clone()).ok()?.table.map(|table| (path, table));
        Self(files.take(MAX_FILES).filter_map(|file| read(file.path())).collect())
    }

    pub(super) fn add(state: &Path, raises: &Table) -> io::Result<()> {
        let folder = state.join(FOLDER);
        fs::create_dir_all(&folder)?;
        File::open(state)?.sync_all()?;
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let path = folder.join(format!("{time}-{}", std::process::id()));
        let written = Replica::absent(path.clone()).write(raises, &File::open(folder)?);
        written.inspect_err(|_| drop(fs::remove_file(path)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// With a TPM, only the floors that it does not cover are ever deferred.
    pub(super) fn apply(&self, table: &mut Table) {
        for (_, raises) in &self.0 {
            let versions = if table.tpm { Default::default() } else { raises.versions.clone() };
            table.raise_to(&Table { versions, ..raises.clone() });
        }
    }

    pub(super) fn remove(self) {
        self.0.into_iter().for_each(|(path, _)| drop(fs::remove_file(path)));
    }
}
