//! A Unix socket in place of a tap, for a network stack in another process. Each packet is one frame
//! behind virtio's header. The guest's may be large and lack checksums; those for it must be plain.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::Wire;

pub struct PacketSocket(pub OwnedFd);

impl PacketSocket {
    pub fn connect(path: &Path) -> io::Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(Self(socket))
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wire for PacketSocket {
    fn set_offloads(&self, _features: u64) -> io::Result<()> {
        Ok(())
    }

    fn is_lossless(&self) -> bool {
        true
    }
}
