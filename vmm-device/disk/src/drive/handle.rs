//! A drive as other threads see it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::overlay_file;
use super::target::Target;
use crate::overlay::Overlay;
use crate::protocol::{DriveStatus, Opened, Refusal};

#[derive(Clone)]
pub struct DriveHandle(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) status: Mutex<DriveStatus>,
    pub(super) target: Target,
    pub(super) opened: Opened,
}

impl DriveHandle {
    pub fn status(&self) -> DriveStatus {
        self.lock().clone()
    }

    /// Has the host retain the drive's release for as long as a snapshot's `layer` exists.
    pub fn keep_layer(&self, layer: &Path) -> Result<(), Refusal> {
        // A paused guest must not wait for a daemon that is away.
        let target = self.0.target.clone().with_timeout_of_at_most(Duration::ZERO);
        let file =
            overlay_file::open(layer, true).map_err(|why| overlay_file::refusal(layer, why))?;
        file.map_or(Ok(()), |file| file.keep(&target, layer))
    }

    pub fn opened(&self) -> &Opened {
        &self.0.opened
    }

    /// An empty overlay on the drive's release, for a copy that another process gets by its file.
    pub fn scratch_overlay(&self, folder: &Path, size: u64) -> io::Result<(Overlay, File)> {
        overlay_file::scratch(folder, &self.0.opened, &self.0.target.socket, size)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, DriveStatus> {
        crate::lock(&self.0.status)
    }
}
