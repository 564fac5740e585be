//! Overlays as files: made whole or not at all, and used by one writer at a time.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_disk::{Binding, HostFile, Overlay, OverlayError};
use rekindle_format::Selector;
use rekindle_proto::{ByteSize, Opened, OverlayLimits, Refusal};
use rustix::fs::{FlockOperation, OFlags};

use crate::Target;
use crate::quota::Quota;

pub(crate) struct OverlayFile {
    pub(crate) overlay: Overlay,
    file: Arc<HostFile>,
}

impl OverlayFile {
    /// Holds writes to the host's limits, and to the drive's own `quota`.
    pub(crate) fn limited(mut self, host: OverlayLimits, quota: Option<ByteSize>) -> Overlay {
        let limit = quota.map(|quota| quota.0).into_iter().chain(host.quota).min();
        let quota = Quota { file: self.file, limit, keep_free: host.keep_free };
        self.overlay.guard_writes(quota.into_guard());
        self.overlay
    }
}

/// `None` if there is no such file.
pub(crate) fn open(path: &Path, read_only: bool) -> Result<Option<OverlayFile>, OverlayError> {
    // Without NONBLOCK, opening a FIFO would wait for its other end.
    let flags = OFlags::NONBLOCK.bits().cast_signed();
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
    fill: impl FnOnce(&mut Overlay) -> io::Result<()>,
) -> Result<OverlayFile, OverlayError> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().ok_or(io::Error::from(ErrorKind::IsADirectory))?;
    // The error would name the temporary file, which means nothing to the user.
    let staged =
        tempfile::NamedTempFile::new_in(folder).map_err(|why| io::Error::from(why.kind()))?;
    let (file, staged) = staged.into_parts();
    lock(&file, false)?;
    let mut overlay = lay_out(file, opened, size, true)?;
    fill(&mut overlay.overlay)?;
    staged.persist_noclobber(&path).map_err(|failure| failure.error)?;
    File::open(folder)?.sync_all()?;
    Ok(overlay)
}

pub(crate) fn throw_away(opened: &Opened, size: u64) -> Result<OverlayFile, Refusal> {
    let made = nameless().map_err(Into::into).and_then(|file| lay_out(file, opened, size, false));
    made.map_err(|why| Refusal::failed(format!("cannot make a throw-away overlay: {why}")))
}

/// Its space is freed however the process ends.
pub(crate) fn nameless() -> io::Result<File> {
    // `/tmp` is often in memory, and a jail has only its own root.
    let folders =
        std::env::var_os("TMPDIR").into_iter().chain(["/var/tmp", "/tmp", "."].map(Into::into));
    let file = folders.map(PathBuf::from).find_map(|folder| tempfile::tempfile_in(folder).ok());
    file.ok_or_else(|| io::Error::other("no folder takes it; set TMPDIR"))
}

/// Has `target` ask for the overlay's own release, and for no other content.
pub(crate) fn pin(target: &mut Target, binding: &Binding) {
    let request = &mut target.request;
    if request.image.name == binding.name && matches!(request.image.selector, Selector::Channel(_))
    {
        request.image.selector = Selector::Version(binding.version);
    }
    request.root_hash = Some(binding.root_hash);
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
    };
    let id = rekindle_disk::random::array()?;
    let file = Arc::new(HostFile::new(file));
    Ok(OverlayFile { overlay: Overlay::create(file.clone(), binding, size, id, durable)?, file })
}

fn lock(file: &File, shared: bool) -> io::Result<()> {
    let operation = match shared {
        true => FlockOperation::NonBlockingLockShared,
        false => FlockOperation::NonBlockingLockExclusive,
    };
    rustix::fs::flock(file, operation).map_err(|errno| match errno.kind() {
        ErrorKind::WouldBlock => io::Error::other("another drive is using it"),
        _ => errno.into(),
    })
}
