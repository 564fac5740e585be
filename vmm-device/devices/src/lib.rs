//! Virtio devices and their transports. Nothing here knows KVM, and nothing trusts the guest.

pub mod balloon;
pub mod block;
pub mod counters;
pub mod crb;
pub mod entropy;
pub mod keyboard;
pub mod limiter;
pub mod mmds;
pub mod mmio;
pub mod net;
pub mod queue;
pub mod service;
pub mod vhost_user;
pub mod virtio;
pub mod vsock;
pub mod written;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends the monitor, so nothing goes on to meet a poisoned lock.
fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A stream that does not block. A listener whose backlog is full refuses it, and is not waited for.
pub fn connect_at_once(path: &std::path::Path) -> std::io::Result<std::os::unix::net::UnixStream> {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}
