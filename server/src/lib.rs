//! The origin server: a repository's files over HTTP or HTTPS. It holds no signing key, and
//! writes nothing.
//!
//! Clients are not trusted. The number of connections, the memory of each, and the time for which
//! one may make no progress are all bounded, and nothing outside the folder is served.

mod body;
mod error;
mod files;
pub mod range;
mod reply;
mod tls;

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;

pub use crate::error::ServerError;
use crate::files::Files;
pub use crate::tls::TlsFiles;

/// Bounds a request's head, and what is queued for a client beyond one piece of a file.
const BUFFER_SIZE: usize = 32 << 10;
const READER_THREADS: usize = 64;
const BACKLOG: i32 = 1024;
/// Descriptors that are not a connection's socket or its file.
const SPARE_DESCRIPTORS: u64 = 64;

#[derive(Clone, Debug)]
pub struct Config {
    pub repo: PathBuf,
    pub listen: SocketAddr,
    pub tls: Option<TlsFiles>,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Further clients wait to be accepted.
    pub connections: usize,
    /// For a TLS handshake, and for the head of each request, counted from the reply before. So it
    /// also ends idle connections.
    pub request_time: Duration,
    /// How long a client may take no byte of a reply.
    pub write_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let time = Duration::from_secs(30);
        Self { connections: 2048, request_time: time, write_time: time }
    }
}

pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    files: Arc<Files>,
    tls: Option<TlsAcceptor>,
    limits: Limits,
}

impl Server {
    /// Once this returns, clients can connect; they are answered when [`Server::run`] is called.
    pub fn bind(config: Config) -> Result<Self, ServerError> {
        let Config { repo, listen, tls } = config;
        let files = Files::new(&repo).map_err(|cause| ServerError::Repo { path: repo, cause })?;
        let tls = tls.as_ref().map(tls::acceptor).transpose()?;
        let bind = || {
            let listener = TcpListener::bind(listen)?;
            // A fleet connects all at once, and the default queue is short.
            rustix::net::listen(&listener, BACKLOG)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, listener))
        };
        let (address, listener) = bind().map_err(|cause: io::Error| match cause.kind() {
            ErrorKind::AddrInUse => ServerError::InUse(listen),
            _ => ServerError::Listen { address: listen, cause },
        })?;
        Ok(Self { listener, address, files: Arc::new(files), tls, limits: Limits::default() })
    }

    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Where clients reach it, such as `https://127.0.0.1:8443`.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    /// Serves until the process ends. Returns only if it cannot start.
    pub fn run(self) -> Result<(), ServerError> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .max_blocking_threads(READER_THREADS)
            .enable_all()
            .build();
        runtime.and_then(|runtime| runtime.block_on(self.accept())).map_err(ServerError::Start)
    }

    async fn accept(self) -> io::Result<()> {
        let Self { listener, files, tls, limits, .. } = self;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let permits = Arc::new(Semaphore::new(connection_limit(limits.connections)));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let socket = match listener.accept().await {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    continue;
                }
            };
            let files = files.clone();
            let tls = tls.clone();
            tokio::spawn(async move {
                if let Err(error) = handshake(socket, tls, files, limits).await {
                    tracing::debug!("a connection ended: {error}");
                }
                drop(permit);
            });
        }
        Ok(())
    }
}

/// How many of `connections` this process has descriptors for, once it has asked for more.
fn connection_limit(connections: usize) -> usize {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    connections.min((descriptors.saturating_sub(SPARE_DESCRIPTORS) / 2) as usize).max(1)
}

async fn handshake(
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
    files: Arc<Files>,
    limits: Limits,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    // hyper would wait for ever on a client that has stopped reading.
    let mut socket = TimeoutWriter::new(socket);
    socket.set_timeout(Some(limits.write_time));
    let socket = pin!(socket);
    match tls {
        Some(tls) => {
            let stream = tokio::time::timeout(limits.request_time, tls.accept(socket)).await??;
            serve_http(stream, files, limits).await
        }
        None => serve_http(socket, files, limits).await,
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    files: Arc<Files>,
    limits: Limits,
) -> io::Result<()> {
    let service = service_fn(|request| {
        let files = files.clone();
        async { Ok::<_, Infallible>(reply::answer(files, request).await) }
    });
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.request_time)
        .max_buf_size(BUFFER_SIZE)
        .half_close(true)
        // A cache dates a reply itself, and scattered damage pays for each header once a block.
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service)
        .await
        .map_err(io::Error::other)
}
