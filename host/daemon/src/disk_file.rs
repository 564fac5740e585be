//! Opens the disk file that a release is healed into, which destroys what the file held. So it
//! must not be mounted, nor in use for anything but the same content.
//!
//! Each user holds a read lock on one byte, whose offset stands for the content, and is refused
//! if there is a lock on any other. The lock belongs to the descriptor, so a monitor keeps its
//! claim while the daemon is dead. QEMU's locks on a disk image count too.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use rekindle_disk::Storage;
use rekindle_format::{Digest, Stream};
use rekindle_trust::Domain;

use crate::state::{Hint, content_id, is_out_of_room};
use crate::state_file::StateFile;

/// A user that has just ended may not have been noticed yet.
const CLAIM_ATTEMPTS: usize = 20;
const CLAIM_RETRY: Duration = Duration::from_millis(25);

pub(crate) struct DiskFile {
    pub(crate) path: PathBuf,
    pub(crate) file: Arc<StateFile>,
}

impl DiskFile {
    /// One that the daemon places in its state folder.
    pub(crate) fn managed(hint: &Hint, writable: bool) -> io::Result<Self> {
        let file =
            if writable { hint.open()? } else { StateFile::read_only(hint.open_existing())? };
        Ok(Self { path: hint.path.clone(), file })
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
            File::options().read(true).write(write).create(write).truncate(false).open(path)
        };
        let file = match open(writable) {
            Ok(file) if writable => StateFile::new(Ok(file), || None, None)?,
            Ok(file) => StateFile::read_only(Some(file))?,
            Err(error) if !writable && error.kind() == ErrorKind::NotFound => {
                StateFile::read_only(None)?
            }
            Err(error) if is_out_of_room(&error) => {
                StateFile::new(Err(error), || open(false).ok(), None)?
            }
            Err(error) => return Err(error),
        };
        Ok(Self { path: fs::canonicalize(path).unwrap_or_else(|_| path.to_owned()), file })
    }

    /// `None` for one that could not be made.
    pub(crate) fn identity(&self) -> Option<(u64, u64)> {
        let found = self.file.file().metadata().ok().filter(|found| found.nlink() > 0)?;
        Some((found.dev(), found.ino()))
    }

    /// Makes a claimed file long enough. What lies past the end stays until the disk is whole,
    /// since an update may need it.
    pub(crate) fn make_room(&self, size: u64) -> io::Result<()> {
        let has = self.file.size()?;
        if has >= size {
            return Ok(());
        }
        if self.file.is_device() {
            return Err(io::Error::other(format!("it has {has} bytes, and the image {size}")));
        }
        // With no room, reads are served anyway, and each failed write is reported.
        let _ = self.file.resize(size);
        Ok(())
    }
}

/// A read-only descriptor that claims `disk` for the content of `stream`, in `domain`.
pub(crate) fn claim(disk: &StateFile, domain: &Domain, stream: &Stream) -> io::Result<File> {
    let claimant = Digest::of_parts(&[&content_id(stream).0, domain.name().as_bytes()]);
    let byte = (claimant.words()[0] >> 2 | 1 << 61) as i64;
    let range = |kind: i32, start, len| libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start,
        l_len: len,
        l_pid: 0,
    };
    for _ in 0..CLAIM_ATTEMPTS {
        let file = disk.reopen()?;
        // Locking before looking means that of two rivals at least one sees the other.
        let locked = fcntl(&file, FcntlArg::F_OFD_SETLK(&range(libc::F_RDLCK, byte, 1)));
        let is_free = |start, len| {
            let mut probe = range(libc::F_WRLCK, start, len);
            fcntl(&file, FcntlArg::F_OFD_GETLK(&mut probe)).is_ok()
                && i32::from(probe.l_type) == libc::F_UNLCK
        };
        match locked {
            // The name of a file in the state folder fixes its content, whatever a client locks.
            Ok(_) if disk.cache().is_some() || is_free(0, byte) && is_free(byte + 1, 0) => {
                return Ok(file);
            }
            Ok(_) | Err(nix::Error::EAGAIN | nix::Error::EACCES) => {}
            Err(errno) => return Err(io::Error::other(format!("it cannot be locked: {errno}"))),
        }
        drop(file);
        std::thread::sleep(CLAIM_RETRY);
    }
    Err(io::Error::other("it is in use under another release, or by another program"))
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
