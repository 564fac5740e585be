//! Serves a disk to QEMU, Firecracker or Cloud Hypervisor as a vhost-user block device.
//!
//! One thread handles the front end's messages and the guest's requests, so neither can overtake
//! the other. The front end is trusted with the memory that it shares; its guest is not.

mod front_end;
mod journal;
mod limits;
mod memory;
mod session;
#[cfg(test)]
mod tests;
mod vring;

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub use front_end::RemoteBlock;
use rekindle_disk::Throttle;
use rekindle_disk::os::socket::{BindError, Socket};
use rustix::net::Shutdown;
use session::Session;
use vhost::vhost_user::{BackendReqHandler, Error as ProtocolError};

use self::limits::MAX_QUEUES;
use crate::block::events::{EventLoop, EventSource, NoInterrupt};
use crate::block::{BlockDisk, Cache, Engine, Settings};
use crate::lock;

#[derive(Debug, thiserror::Error)]
#[error("cannot wait for a vhost-user front end: {0}")]
pub struct ServeError(io::Error);

/// A listening socket, which is removed when this is dropped.
pub struct Server {
    socket: Socket,
    control: Mutex<Control>,
}

#[derive(Default)]
struct Control {
    stopped: bool,
    front_end: Option<UnixStream>,
}

impl Server {
    /// Listens at `path`, in place of a socket that a dead process left there.
    pub fn bind(path: impl AsRef<Path>) -> Result<Self, BindError> {
        Ok(Self { socket: Socket::bind(path.as_ref())?, control: Mutex::default() })
    }

    /// Serves one front end after another until [`Server::stop`], and then drops the disk.
    ///
    /// The guest reads the first 20 bytes of `serial` as the drive's ID. A guest that was running
    /// against an earlier server carries on only if the drive is read-only and has the same ID and
    /// size, so the ID should change whenever the contents do.
    pub fn serve(&self, disk: BlockDisk, serial: &str) -> Result<(), ServeError> {
        let settings = Settings { serial: serial.to_owned(), cache: Cache::Writeback };
        let mut engine = Engine::new(disk, &settings, MAX_QUEUES);
        let mut throttle = Throttle::default();
        while let Some(stream) = self.accept(&mut engine).map_err(ServeError)? {
            let cause = serve_front_end(stream, &mut engine);
            engine.reset();
            let mut control = lock(&self.control);
            control.front_end = None;
            let left =
                matches!(cause, ProtocolError::Disconnected | ProtocolError::SocketBroken(_));
            if !left && !control.stopped && throttle.admit(Instant::now()) {
                match cause {
                    ProtocolError::ReqHandlerError(cause) => {
                        tracing::warn!("refused a vhost-user front end: {cause}");
                    }
                    cause => tracing::warn!("dropped a vhost-user front end: {cause}"),
                }
            }
        }
        Ok(())
    }

    /// Makes [`Server::serve`] return, from any thread. Requests in flight are abandoned.
    pub fn stop(&self) {
        let mut control = lock(&self.control);
        control.stopped = true;
        // Either may fail only if it is shut down already.
        let _ = rustix::net::shutdown(self.socket.listener(), Shutdown::Both);
        let _ = control.front_end.as_ref().map(|end| rustix::net::shutdown(end, Shutdown::Both));
    }

    /// Waits for a front end, and keeps the disk going meanwhile. `None` once stopped.
    fn accept(&self, engine: &mut Engine) -> io::Result<Option<UnixStream>> {
        let events = EventLoop::new(engine)?;
        events.watch(self.socket.listener().as_raw_fd(), EventSource::Socket)?;
        loop {
            events.run(engine, &NoInterrupt)?;
            let mut control = lock(&self.control);
            if control.stopped {
                return Ok(None);
            }
            match self.socket.listener().accept() {
                Ok((stream, _)) => {
                    control.front_end = Some(stream.try_clone()?);
                    return Ok(Some(stream));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// Serves one front end, and returns why that ended.
fn serve_front_end(stream: UnixStream, engine: &mut Engine) -> ProtocolError {
    let session = match Session::new(engine, &stream) {
        Ok(session) => Arc::new(Mutex::new(session)),
        Err(error) => return ProtocolError::SocketError(error),
    };
    let mut messages = BackendReqHandler::from_stream(stream, session.clone());
    loop {
        let waited = lock(&session).serve_until_message().map_err(ProtocolError::SocketError);
        if let Err(cause) = waited.and_then(|()| messages.handle_request()) {
            return cause;
        }
    }
}
