//! Opens the disk file that a release is healed into, which destroys what the file held. So it
//! must not be mounted, nor in use for anything but the same content.
//!
//! Each user holds a read lock on one byte, whose offset stands for the content, and is refused
//! if there is a lock on any other. QEMU's locks on a disk image count too.

pub(crate) mod ownership;

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rekindle_disk::Storage;
use rekindle_disk::os::HostFile;
use rekindle_format::Digest;

use crate::admission::Release;
use crate::state::locks::{is_locked, lock_byte};
use crate::state::{StatePath, content_id, is_out_of_room};

/// A user that has just ended may not have been noticed yet.
const CLAIM_ATTEMPTS: usize = 20;
const CLAIM_RETRY: Duration = Duration::from_millis(25);

pub(crate) struct DiskFile {
    pub(crate) path: PathBuf,
    pub(crate) file: Arc<HostFile>,
    /// It lies in the state folder, under a name that fixes its content.
    pub(crate) is_managed: bool,
}

impl DiskFile {
    /// One that the daemon places in its state folder.
    pub(crate) fn managed(state_path: &StatePath, writable: bool) -> io::Result<Self> {
        let file = if writable {
            state_path.open()?
        } else {
            HostFile::read_only(state_path.open_existing())?
        };
        Ok(Self { path: state_path.path.clone(), file, is_managed: true })
    }

    /// One that the operator named. Unless it is `writable`, a missing one is not made.
    pub(crate) fn named(path: &Path, writable: bool) -> io::Result<Self> {
        if let Ok(found) = fs::metadata(path) {
            if !found.is_file() && !found.file_type().is_block_device() {
                return Err(io::Error::other("it is neither a file nor a block device"));
            }
            if writable && is_mounted(path, &found) {
                return Err(io::Error::other(
                    "it is mounted, or under a loop device; release it first",
                ));
            }
        }
        let open = |write| {
            let mut options = File::options();
            options.read(true).write(write).create(write).truncate(false).mode(0o600).open(path)
        };
        let file = match open(writable) {
            Ok(file) if writable => HostFile::best_of(Ok(file), || None)?,
            Ok(file) => HostFile::read_only(Some(file))?,
            Err(error) if !writable && error.kind() == ErrorKind::NotFound => {
                HostFile::read_only(None)?
            }
            Err(error) if is_out_of_room(&error) => {
                HostFile::best_of(Err(error), || open(false).ok())?
            }
            Err(error) => return Err(error),
        };
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        Ok(Self { path, file, is_managed: false })
    }

    /// `None` for one that could not be made.
    pub(crate) fn identity(&self) -> Option<(u64, u64)> {
        let found = self.file.file().metadata().ok().filter(|found| found.nlink() > 0)?;
        Some((found.dev(), found.ino()))
    }

    /// A device cannot grow.
    pub(crate) fn check_fits(&self, size: u64) -> io::Result<()> {
        let has = self.file.size()?;
        if self.file.is_device() && has < size {
            return Err(io::Error::other(format!("it has {has} bytes, and the image {size}")));
        }
        Ok(())
    }

    /// Makes a claimed file long enough. What lies past the end stays until the disk is whole,
    /// since an update may need it.
    pub(crate) fn extend(&self, size: u64) {
        if self.file.size().is_ok_and(|has| has < size) {
            // With no room, reads are served anyway, and each failed write is reported.
            let _ = self.file.resize(size);
        }
    }

    /// A read-only descriptor that claims it for the content of `release`.
    pub(crate) fn claim(&self, release: &Release) -> io::Result<File> {
        let byte = claim_byte(release);
        for _ in 0..CLAIM_ATTEMPTS {
            let file = self.file.reopen()?;
            // Locking before looking means that of two rivals at least one sees the other.
            let locked = lock_byte(&file, byte);
            let is_free = |start, len| is_locked(&file, start, len) == Ok(false);
            match locked {
                // A client cannot keep others from a managed file, whatever it locks.
                Ok(()) if self.is_managed || is_free(0, byte) && is_free(byte + 1, 0) => {
                    return Ok(file);
                }
                Ok(()) | Err(nix::Error::EAGAIN | nix::Error::EACCES) => {}
                Err(errno) => {
                    return Err(io::Error::other(format!("it cannot be locked: {errno}")));
                }
            }
            drop(file);
            std::thread::sleep(CLAIM_RETRY);
        }
        Err(io::Error::other("it is in use under another release, or by another program"))
    }

    /// Whether it is being healed into that content already.
    pub(crate) fn is_claimed_for(&self, release: &Release) -> bool {
        let byte = claim_byte(release);
        // Another program's lock on the whole file covers the neighbour too.
        [byte, byte + 1].map(|byte| is_locked(self.file.file(), byte, 1)) == [Ok(true), Ok(false)]
    }
}

fn claim_byte(release: &Release) -> i64 {
    let parts = [&content_id(&release.disk).0, release.domain.name().as_bytes()];
    (Digest::of_parts(&parts).words()[0] >> 2 | 1 << 61) as i64
}

fn is_mounted(path: &Path, found: &Metadata) -> bool {
    if found.file_type().is_block_device() {
        let exclusive = File::options().read(true).custom_flags(libc::O_EXCL).open(path);
        return exclusive.is_err_and(|error| error.kind() == ErrorKind::ResourceBusy);
    }
    let Ok(path) = fs::canonicalize(path) else { return false };
    fs::read_dir("/sys/block").into_iter().flatten().flatten().any(|device| {
        fs::read_to_string(device.path().join("loop/backing_file"))
            .is_ok_and(|backing| Path::new(backing.trim_end_matches('\n')) == path)
    })
}
