//! A listening Unix socket's life in the file system. One that a dead process left is replaced, and
//! nothing else is ever removed.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("the socket {0} is in use by another process")]
    InUse(PathBuf),
    #[error("{0} exists and is not a socket; choose another path")]
    NotASocket(PathBuf),
    #[error("cannot listen on {path}: {cause}")]
    Listen { path: PathBuf, cause: io::Error },
}

/// The name in `@name`, which stands for a socket outside the file system.
pub fn abstract_name(path: &Path) -> Option<&[u8]> {
    path.as_os_str().as_bytes().strip_prefix(b"@")
}

/// A listener that does not block, and is removed when it is dropped.
#[derive(Debug)]
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: Option<(u64, u64)>,
    lasts: bool,
}

impl Socket {
    pub fn bind(path: &Path) -> Result<Self, BindError> {
        let failed = |cause: io::Error| match cause.kind() {
            ErrorKind::AddrInUse => BindError::InUse(path.into()),
            _ => BindError::Listen { path: path.into(), cause },
        };
        let address = match abstract_name(path) {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(path),
        };
        let address = address.map_err(|_| failed(io::Error::other("use at most 107 bytes")))?;
        let on_disk = || address.as_pathname().and_then(|path| fs::symlink_metadata(path).ok());
        if let Some(found) = on_disk() {
            if !found.file_type().is_socket() {
                return Err(BindError::NotASocket(path.into()));
            }
            if is_alive(path) {
                return Err(BindError::InUse(path.into()));
            }
            fs::remove_file(path).map_err(failed)?;
        }
        let listener = UnixListener::bind_addr(&address).map_err(failed)?;
        listener.set_nonblocking(true).map_err(failed)?;
        Ok(Self { listener, path: path.into(), inode: on_disk().as_ref().map(inode), lasts: false })
    }

    /// Like [`Socket::bind`], but anyone who can reach the path may connect, and the socket stays
    /// in the file system when this is dropped. Others may be able to write to its folder.
    pub fn bind_lasting(path: &Path) -> Result<Self, BindError> {
        let mut socket = Self::bind(path)?;
        let open_to_all = || {
            // By descriptor, since a link may have taken the socket's place by now.
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
            let found = file.metadata()?;
            if !found.file_type().is_socket() || Some(inode(&found)) != socket.inode {
                return Err(io::Error::other("it was replaced at once"));
            }
            let own = format!("/proc/self/fd/{}", file.as_raw_fd());
            fs::set_permissions(own, Permissions::from_mode(0o666))
        };
        open_to_all().map_err(|cause| BindError::Listen { path: path.into(), cause })?;
        socket.lasts = true;
        Ok(socket)
    }

    pub fn listener(&self) -> &UnixListener {
        &self.listener
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// False once the socket has been removed from its path, so that nobody can connect.
    pub fn is_in_place(&self) -> bool {
        let found = || fs::symlink_metadata(&self.path).ok().as_ref().map(inode);
        self.inode.is_none() || found() == self.inode
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if !self.lasts && self.inode.is_some() && self.is_in_place() {
            // A socket that stays is replaced by the next listener.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A stream that does not block. A listener whose backlog is full refuses it, and is not waited for.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    connect_to(&SocketAddrUnix::new(path)?)
}

pub(crate) fn connect_to(address: &SocketAddrUnix) -> io::Result<UnixStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, address)?;
    Ok(socket.into())
}

/// Whether a process may be listening at `path`. The probe is a socket of the wrong type, which
/// never waits and which the listener never sees.
pub fn is_alive(path: &Path) -> bool {
    let is_socket = fs::metadata(path).is_ok_and(|found| found.file_type().is_socket());
    let probe = || UnixDatagram::unbound()?.connect(path);
    is_socket && !probe().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

fn inode(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_socket_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        drop(UnixListener::bind(&path).unwrap());
        let socket = Socket::bind(&path).unwrap();
        assert!(matches!(Socket::bind(&path), Err(BindError::InUse(_))));
        drop(socket);
        assert!(!path.exists());

        fs::write(&path, "precious").unwrap();
        assert!(matches!(Socket::bind(&path), Err(BindError::NotASocket(_))));
        assert_eq!(fs::read(&path).unwrap(), b"precious");
    }
}
