//! Virtio devices and their transports. Nothing here knows KVM, and nothing trusts the guest.

pub mod balloon;
pub mod block;
pub mod counters;
pub mod entropy;
pub mod keyboard;
pub mod limiter;
pub mod mmds;
pub mod mmio;
pub mod net;
pub mod queue;
pub mod service;
pub mod tpm;
pub mod vhost_user;
pub mod virtio;
pub mod vsock;
pub mod written;

use rekindle_disk::lock;

/// A stream that does not block. A listener whose backlog is full refuses it, and is not waited for.
pub fn connect_at_once(path: &std::path::Path) -> std::io::Result<std::os::unix::net::UnixStream> {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}
