//! Accepts connections on one socket, and gives each a thread for its first message.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rekindle_disk::os::socket::Socket;
use rekindle_disk::protocol::{Connection, Grant, Refusal};
use rustix::process::geteuid;
use tokio::net::UnixListener;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;

/// Past these, connections wait in the socket's backlog.
const MAX_ADMISSIONS: usize = 512;
const MAX_CONNECTIONS: usize = 8192;
const MAX_CONNECTIONS_OF_A_GRANT: usize = 64;
/// Out of descriptors, accepting again at once would only spin.
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(100);

/// Who is at the other end of a connection. It counts against its socket's limit while it lives.
pub(crate) struct Caller {
    pub(crate) pid: i32,
    /// `None` on the operator's socket.
    pub(crate) grant: Option<Arc<Grant>>,
    _permit: OwnedSemaphorePermit,
}

/// Serves a connection on its own thread, and may block.
pub(crate) type Handler = Arc<dyn Fn(Connection, Caller) + Send + Sync>;

/// Listens until it is dropped.
pub(crate) struct Listener {
    pub(crate) socket: Socket,
    task: AbortHandle,
}

impl Listener {
    pub(crate) fn start(
        runtime: &Handle,
        socket: Socket,
        grant: Option<Arc<Grant>>,
        handler: Handler,
    ) -> io::Result<Self> {
        let _context = runtime.enter();
        let listener = UnixListener::from_std(socket.listener().try_clone()?)?;
        Ok(Self { socket, task: tokio::spawn(accept(listener, grant, handler)).abort_handle() })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept(listener: UnixListener, grant: Option<Arc<Grant>>, handler: Handler) {
    let most = if grant.is_some() { MAX_CONNECTIONS_OF_A_GRANT } else { MAX_CONNECTIONS };
    let [connections, admissions] =
        [most, MAX_ADMISSIONS].map(|count| Arc::new(Semaphore::new(count)));
    while let Ok(permit) = connections.clone().acquire_owned().await
        && let Ok(admission) = admissions.clone().acquire_owned().await
    {
        let accepted = listener.accept().await;
        let Ok((peer, stream)) =
            accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream.into_std()?)))
        else {
            tokio::time::sleep(ACCEPT_BACK_OFF).await;
            continue;
        };
        let connection = Connection::new(OwnedFd::from(stream));
        // The operator names files for the daemon to overwrite, so must have the same rights anyway.
        let users = [Some(0), Some(geteuid().as_raw()), grant.as_ref().and_then(|grant| grant.uid)];
        if !users.contains(&Some(peer.uid())) {
            let why =
                "the daemon does not serve this user; `rekindle grant` makes a socket for one";
            connection.refuse(Refusal::trust(why));
            continue;
        }
        let handler = handler.clone();
        let caller = Caller { pid: peer.pid().unwrap_or(0), grant: grant.clone(), _permit: permit };
        // If no thread can be had the connection closes, and the client tries again.
        let _ = std::thread::Builder::new().name("admission".to_owned()).spawn(move || {
            handler(connection, caller);
            drop(admission);
        });
    }
}
