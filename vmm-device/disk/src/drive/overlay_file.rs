//! Overlays as files: made whole or not at all, and used by one writer at a time.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::config::ByteSize;
use crate::drive::session::Session;
use crate::drive::{Target, volume};
use crate::os::HostFile;
use crate::overlay::{Binding, Overlay, OverlayError};
use crate::protocol::{Control, Opened, OverlayLimits, Refusal, client};

pub(crate) struct OverlayFile {
    pub(crate) overlay: Overlay,
    file: Arc<HostFile>,
}

impl OverlayFile {
    /// Holds writes to the host's limits, and to the drive's own `quota`.
    pub(crate) fn limited(mut self, session: &Session, quota: Option<ByteSize>) -> Overlay {
        self.overlay.set_quota(volume::quota(self.file, session, quota));
        self.overlay
    }

    /// Has the host retain the pinned `release` for as long as this file is at `path`.
    pub(crate) fn keep(&self, release: &Target, path: &Path) -> Result<(), Refusal> {
        let absolute = std::path::absolute(path).map_err(|why| refusal(path, why))?;
        let request = Control::KeepOverlay { release: release.request.clone(), path: absolute };
        let file = Some(self.file.file());
        let response = client::call_with(&release.socket, &request, file, release.timeout());
        response.map(drop).map_err(|why| refusal(path, why))
    }
}

/// `None` if there is no such file.
pub(crate) fn open(path: &Path, read_only: bool) -> Result<Option<OverlayFile>, OverlayError> {
    // Without NONBLOCK, opening a FIFO would wait for its other end.
    let flags = libc::O_NONBLOCK;
    let file = match File::options().read(true).write(!read_only).custom_flags(flags).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    if !file.metadata()?.is_file() {
        return Err(OverlayError::NotAnOverlay);
    }
    lock(&file, read_only)?;
    let file = Arc::new(HostFile::new(file));
    Ok(Some(OverlayFile { overlay: Overlay::open(file.clone())?, file }))
}

/// It appears at `path` once `fill` has run.
pub(crate) fn create(
    path: &Path,
    opened: &Opened,
    size: u64,
    fill: impl FnOnce(&mut Overlay, &Arc<HostFile>) -> io::Result<()>,
) -> Result<OverlayFile, OverlayError> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().ok_or(io::Error::from(ErrorKind::IsADirectory))?;
    // The error would name the temporary file, which means nothing to the user.
    let staged =
        tempfile::NamedTempFile::new_in(folder).map_err(|why| io::Error::from(why.kind()))?;
    let (file, staged) = staged.into_parts();
    lock(&file, false)?;
    let mut overlay = lay_out(file, opened, size, true)?;
    fill(&mut overlay.overlay, &overlay.file)?;
    staged.persist_noclobber(&path).map_err(|failure| failure.error)?;
    File::open(folder)?.sync_all()?;
    Ok(overlay)
}

pub(crate) fn throw_away(session: &Session, size: u64) -> Result<OverlayFile, Refusal> {
    let file = nameless(&session.target.socket).map_err(Into::into);
    let made = file.and_then(|file| lay_out(file, &session.opened, size, false));
    made.map_err(|why| Refusal::failed(format!("cannot make a throw-away overlay: {why}")))
}

/// A nameless one in `folder`, of any size, and its file. Only free space limits it.
pub(crate) fn scratch(
    folder: &Path,
    opened: &Opened,
    daemon: &Path,
    size: u64,
) -> io::Result<(Overlay, File)> {
    let file = tempfile::tempfile_in(folder)?;
    let within = Opened { size: opened.size.min(size), ..opened.clone() };
    let mut made = lay_out(file.try_clone()?, &within, size, false).map_err(io::Error::other)?;
    let limits = OverlayLimits { quota: None, ..opened.overlay_limits };
    made.overlay.set_quota(volume::quota_on(made.file, limits, daemon, None));
    Ok((made.overlay, file))
}

/// Its space is freed however the process ends. It lies in the state folder, unless that takes no
/// files or the socket is a granted one.
pub(crate) fn nameless(socket: &Path) -> io::Result<File> {
    if let Ok((_, mut connection)) = client::call(socket, &Control::GetScratchFile, Duration::ZERO)
        && let Some([file]) = connection.take_files()
    {
        return Ok(file.into());
    }
    // `/tmp` is often in memory, and a jail has only its own root.
    let folders =
        std::env::var_os("TMPDIR").into_iter().chain(["/var/tmp", "/tmp", "."].map(Into::into));
    let file = folders.map(PathBuf::from).find_map(|folder| tempfile::tempfile_in(folder).ok());
    file.ok_or_else(|| io::Error::other("no folder takes it; set TMPDIR"))
}

pub(crate) fn refusal(path: &Path, why: impl std::fmt::Display) -> Refusal {
    Refusal::failed(format!("cannot use the overlay {path:?}: {why}"))
}

fn lay_out(
    file: File,
    opened: &Opened,
    size: u64,
    durable: bool,
) -> Result<OverlayFile, OverlayError> {
    let binding = Binding {
        root_hash: opened.root_hash,
        image_size: opened.size,
        name: opened.name.clone(),
        version: opened.version,
        release: opened.release,
    };
    let id = crate::os::random::array()?;
    let file = Arc::new(HostFile::new(file));
    Ok(OverlayFile { overlay: Overlay::create(file.clone(), binding, size, id, durable)?, file })
}

fn lock(file: &File, shared: bool) -> io::Result<()> {
    let locked = if shared { file.try_lock_shared() } else { file.try_lock() };
    locked.map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other("another drive is using it"),
        TryLockError::Error(error) => error,
    })
}
