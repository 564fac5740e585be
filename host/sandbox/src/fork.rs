//! A monitor's copy of its VM, and what a fork starts from.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rekindle_disk::protocol::Refusal;
use rekindle_format::snapshot::{Drive, MAX_SIZE, Snapshot};

use crate::provenance::Provenance;

/// In the folder of sockets of a rehearsal.
pub const PAGES_SOCKET: &str = "pages";

#[derive(Clone)]
pub struct CapturedFiles {
    pub state: Arc<File>,
    /// A memory file for a fork, and an overlay for a checkpoint.
    pub memory: Arc<File>,
    /// An overlay on the root drive's release.
    pub drive: Arc<File>,
}

impl CapturedFiles {
    pub fn read_state(&self) -> Result<Snapshot, Refusal> {
        let size = self.state.metadata().map_err(Refusal::failed)?.len();
        let mut bytes = vec![0; size.min(MAX_SIZE) as usize];
        self.state.read_exact_at(&mut bytes, 0).map_err(Refusal::failed)?;
        Snapshot::decode(&bytes).map_err(Refusal::failed)
    }

    pub fn root_drive(&self) -> Result<Drive, Refusal> {
        let root = self.read_state()?.drives.into_iter().find(|drive| drive.release.is_some());
        root.ok_or_else(|| Refusal::failed("its copy has no verified drive"))
    }
}

pub struct Fork {
    pub(crate) files: CapturedFiles,
    pub(crate) parent: Provenance,
    /// Its memory comes from a page server, and not from the file.
    pub(crate) is_rehearsal: bool,
}
