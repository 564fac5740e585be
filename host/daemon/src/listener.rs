//! The running daemon: its socket, and the threads that admit connections.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rekindle_proto::{Connection, Refusal};
use rekindle_socket::Socket;
use rustix::process::geteuid;
use tokio::net::UnixListener;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;

use crate::Config;
use crate::host::{Host, refuse};

/// Further connections wait in the socket's backlog.
const MAX_ADMISSIONS: usize = 512;
/// Out of descriptors, accepting again at once would only spin.
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(100);

/// Serves until it is dropped.
pub struct Daemon {
    host: Arc<Host>,
    socket: Arc<Socket>,
    runtime: Option<Runtime>,
}

impl Daemon {
    /// The host's service, on the socket that `config` names.
    pub fn start(config: &Config) -> Result<Self, Refusal> {
        Self::listen(config, &config.socket(), false)
    }

    /// One command's own daemon, on a socket that leaves nothing behind.
    pub fn start_private(config: &Config) -> Result<Self, Refusal> {
        let name = format!("@rekindle-{}-{:016x}", std::process::id(), fastrand::u64(..));
        Self::listen(config, &PathBuf::from(name), true)
    }

    pub fn socket(&self) -> &Path {
        self.socket.path()
    }

    fn listen(config: &Config, path: &Path, always_fresh: bool) -> Result<Self, Refusal> {
        let cannot_start = |why| Refusal::failed(format!("cannot start the daemon: {why}"));
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(if always_fresh { 1 } else { cores().min(4) })
            .thread_name("origins")
            .enable_all()
            .build()
            .map_err(cannot_start)?;
        let host = Arc::new(Host::new(config, runtime.handle().clone(), always_fresh)?);
        let socket = Arc::new(Socket::bind(path).map_err(Refusal::failed)?);
        let listener = {
            let _context = runtime.enter();
            socket.listener().try_clone().and_then(UnixListener::from_std).map_err(cannot_start)?
        };
        runtime.spawn(accept(listener, host.clone()));
        Ok(Self { host, socket, runtime: Some(runtime) })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.host.workers.stop();
        // A read of a folder that hangs must not keep the process alive.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn accept(listener: UnixListener, host: Arc<Host>) {
    let admissions = Arc::new(Semaphore::new(MAX_ADMISSIONS));
    while let Ok(permit) = admissions.clone().acquire_owned().await {
        let Ok(stream) = listener.accept().await.and_then(|(stream, _)| stream.into_std()) else {
            tokio::time::sleep(ACCEPT_BACK_OFF).await;
            continue;
        };
        // A client names files for the daemon to overwrite, so it must have the same rights anyway.
        let peer = rustix::net::sockopt::socket_peercred(&stream);
        let is_operator = peer.is_ok_and(|peer| peer.uid.is_root() || peer.uid == geteuid());
        let connection = Connection::new(OwnedFd::from(stream));
        if !is_operator {
            refuse(connection, Refusal::failed("the daemon serves only root and its own user"));
            continue;
        }
        let host = host.clone();
        // If no thread can be had the connection closes, and the client tries again.
        let _ = std::thread::Builder::new().name("admission".to_owned()).spawn(move || {
            host.serve(connection);
            drop(permit);
        });
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
