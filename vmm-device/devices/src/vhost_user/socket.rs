//! The listening socket's life in the file system. Nothing but a dead socket is ever removed.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};

use super::Error;

pub(super) struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: (u64, u64),
}

impl Socket {
    pub fn bind(path: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::Listen { path: path.into(), cause };
        if let Ok(found) = fs::symlink_metadata(path) {
            if !found.file_type().is_socket() {
                return Err(Error::NotASocket(path.into()));
            }
            if is_alive(path).map_err(failed)? {
                return Err(Error::InUse(path.into()));
            }
            fs::remove_file(path).map_err(failed)?;
        }
        let listener = UnixListener::bind(path).map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => Error::InUse(path.into()),
            _ => failed(cause),
        })?;
        listener.set_nonblocking(true).map_err(failed)?;
        let inode = inode(&fs::symlink_metadata(path).map_err(failed)?);
        Ok(Self { listener, path: path.into(), inode })
    }

    pub fn listener(&self) -> &UnixListener {
        &self.listener
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| inode(&found) == self.inode) {
            // A socket that stays is replaced by the next server.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn inode(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// Probes with a socket of the wrong type, which never waits and which the owner never sees.
fn is_alive(path: &Path) -> io::Result<bool> {
    match UnixDatagram::unbound()?.connect(path) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
        _ => Ok(true),
    }
}
