//! The calls of this library over REST, on a Unix socket. `docs/openapi.json` describes them.
//!
//! The server holds no VM: it starts keepers, and finds them in the registry like any command. So it
//! can be restarted at any time.

mod body;
mod create;
mod routes;

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rekindle_disk::os::socket::Socket;
use rekindle_disk::protocol::Refusal;
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::{Semaphore, oneshot};

pub use self::create::CreateBody;
use self::routes::Service;
use crate::registry::Registry;

/// Each may have a thread.
const MAX_CONNECTIONS: usize = 1024;

/// Dropping it ends all requests, and removes the socket.
pub struct RestServer {
    runtime: Option<Runtime>,
    _socket: Socket,
}

impl RestServer {
    /// `keeper` gives a command that reads a [`CreateBody`] or a [`crate::ForkOrder`], and
    /// acts as [`crate::launch`] expects.
    pub fn start(
        path: &Path,
        registry: Registry,
        keeper: impl Fn() -> Command + Send + Sync + 'static,
    ) -> Result<Self, Refusal> {
        let socket = Socket::bind(path).map_err(Refusal::failed)?;
        let start = || {
            if socket.path().exists() {
                fs::set_permissions(path, Permissions::from_mode(0o600))?;
            }
            let mut builder = runtime::Builder::new_multi_thread();
            let runtime = builder
                .worker_threads(2)
                .max_blocking_threads(MAX_CONNECTIONS)
                .enable_all()
                .build()?;
            let _entered = runtime.enter();
            let listener = UnixListener::from_std(socket.listener().try_clone()?)?;
            runtime
                .spawn(accept(listener, Arc::new(Service { registry, keeper: Box::new(keeper) })));
            io::Result::Ok(runtime)
        };
        let runtime =
            start().map_err(|why| Refusal::failed(format!("cannot serve {path:?}: {why}")))?;
        Ok(Self { runtime: Some(runtime), _socket: socket })
    }
}

impl Drop for RestServer {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn accept(listener: UnixListener, service: Arc<Service>) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = room.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let service = service.clone();
                tokio::spawn(async move { (serve(stream, service).await, place) });
            }
            // The process may be short of descriptors.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// The socket's mode is not enough: it may have been changed, or the socket may be abstract.
fn is_owner(stream: &UnixStream) -> bool {
    let own = rustix::process::geteuid().as_raw();
    stream.peer_cred().is_ok_and(|peer| peer.uid() == own || peer.uid() == 0)
}

async fn serve(stream: UnixStream, service: Arc<Service>) -> hyper::Result<()> {
    let is_owner = is_owner(&stream);
    let answer = service_fn(|request| {
        let service = service.clone();
        let (responder, response) = oneshot::channel();
        match is_owner {
            true => drop(tokio::task::spawn_blocking(move || service.answer(request, responder))),
            false => drop(responder.send(routes::forbidden())),
        }
        async { Ok::<_, Infallible>(response.await.unwrap_or_else(|_| routes::unanswered())) }
    });
    let mut http = http1::Builder::new();
    http.keep_alive(is_owner)
        .timer(TokioTimer::new())
        .serve_connection(TokioIo::new(stream), answer)
        .await
}
