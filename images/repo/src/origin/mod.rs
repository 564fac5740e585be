//! A place that serves a repository's files.
//!
//! A call makes one attempt, and never holds more bytes than were asked for. One that returns bytes
//! ends by a deadline that is fixed when it starts. Retries and fail-over are the caller's. No message shows a credential.

pub(crate) mod bucket;
mod folder;
mod ranges;
pub(crate) mod registry;
mod server;
mod spool;

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use self::folder::Folder;
use self::ranges::Ranges;
pub(crate) use self::server::Server;
pub use self::spool::SpoolStore;
use crate::{Credentials, net};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OriginOptions {
    /// PEM files of certificates to trust, beside the system's.
    pub ca_certs: Vec<PathBuf>,
    /// `None` for the process's own: the usual AWS chain, and Docker's `config.json`.
    pub credentials: Option<Credentials>,
}

#[derive(Debug, thiserror::Error)]
pub enum OriginError {
    #[error(
        "cannot use the origin {address:?}: {why}; name a folder, or an http(s)://, s3:// or oci:// URL"
    )]
    Address { address: String, why: String },
    #[error("cannot use the CA certificate {path:?}: {why}; name a PEM file of certificates")]
    Certificate { path: PathBuf, why: String },
    #[error("cannot set up an HTTP client: {0}")]
    Client(String),
}

impl OriginError {
    pub(crate) fn address(address: &str, why: impl ToString) -> Self {
        Self::Address { address: redact(address), why: why.to_string() }
    }
}

/// Why a read failed. A reason names the file; the caller names the origin.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FetchError {
    /// Worth waiting for.
    #[error("{reason}")]
    Away { reason: String, retry_after: Option<Duration> },
    /// Waiting will not help.
    #[error("{reason}")]
    Lacks { reason: String },
}

impl FetchError {
    pub(crate) fn away(why: impl ToString) -> Self {
        Self::Away { reason: why.to_string(), retry_after: None }
    }

    pub(crate) fn lacks(why: impl ToString) -> Self {
        Self::Lacks { reason: why.to_string() }
    }

    pub(crate) fn too_large(limit: u64) -> Self {
        Self::lacks(format!("it is larger than {limit} bytes"))
    }

    pub(crate) fn about(mut self, subject: &str) -> Self {
        let (Self::Away { reason, .. } | Self::Lacks { reason }) = &mut self;
        // An origin has a say in some reasons, and must not be able to forge a line of a log.
        let why: String = reason.chars().filter(|c| !c.is_control()).take(400).collect();
        *reason = format!("{subject}: {why}");
        self
    }
}

/// What to read of a file.
#[derive(Clone, Debug)]
enum Part {
    Whole {
        limit: u64,
    },
    /// Not empty.
    Range(Range<u64>),
}

/// Takes a reply's bytes as they arrive.
type Sink<'a> = &'a mut (dyn FnMut(Arrival) + Send);

fn appending_to(body: &mut Vec<u8>) -> impl FnMut(Arrival) + Send {
    |arrival| {
        if let Arrival::Bytes(bytes) = arrival {
            body.extend_from_slice(bytes);
        }
    }
}

/// What comes of a request for a range.
#[derive(Clone, Copy)]
pub enum Arrival<'a> {
    Bytes(&'a [u8]),
    /// So many that lie before the range, from a server that sends more than it is asked for.
    Skipped(u64),
}

enum Backend {
    Folder(Folder),
    Server(Box<Server>, Ranges),
}

/// Clones share their connections.
#[derive(Clone)]
pub struct Origin(Arc<Backend>);

impl Origin {
    /// `address` is a folder, or an `http://`, `https://`, `s3://` or `oci://` URL. Does not touch
    /// the network, and needs no runtime.
    pub fn new(address: &str, options: &OriginOptions) -> Result<Self, OriginError> {
        let backend = match scheme(address) {
            None => Backend::Folder(
                Folder::new(address).map_err(|why| OriginError::address(address, why))?,
            ),
            Some(scheme) => {
                let client = net::Client::new(&options.ca_certs)?;
                let server = Server::new(&scheme, address, client, options.credentials.as_ref())?;
                Backend::Server(Box::new(server), Ranges::default())
            }
        };
        Ok(Self(Arc::new(backend)))
    }

    /// Packs that the origin sends whole go there, in place of the folder for temporary files.
    pub fn spool_in(&self, store: Arc<dyn SpoolStore>) {
        if let Backend::Server(_, ranges) = &*self.0 {
            ranges.spool_in(store);
        }
    }

    /// The whole file at `path`, which is refused if it has more than `limit` bytes.
    pub async fn read_file(&self, path: &str, limit: usize) -> Result<Bytes, FetchError> {
        let limit = limit as u64;
        // Boxed, because a request's state is large and callers hold many of these.
        let attempt = Box::pin(async {
            match &*self.0 {
                Backend::Folder(folder) => folder.read(path, Part::Whole { limit }).await,
                Backend::Server(server, _) => {
                    let found = server.read_file(path, limit).await?;
                    found.ok_or_else(|| FetchError::lacks("not found (HTTP 404)"))
                }
            }
        });
        let outcome = net::within(net::time_limit(limit), attempt).await;
        outcome.map(Bytes::from).map_err(|error| error.about(path))
    }

    /// For files that never change. Returns fewer bytes if the file ends inside `range`, and fails
    /// if it ends before.
    pub async fn read_range(&self, path: &str, range: Range<u64>) -> Result<Bytes, FetchError> {
        let limit = net::time_limit(range.end.saturating_sub(range.start));
        let mut bytes = Vec::new();
        let mut keep = appending_to(&mut bytes);
        let outcome = net::within(limit, self.stream(path, range, &mut keep)).await;
        drop(keep);
        outcome.map(|()| bytes.into()).map_err(|error| error.about(path))
    }

    /// Like [`Origin::read_range`], but gives `sink` the bytes as they arrive, and has no deadline
    /// for as long as they do.
    pub async fn stream_range(
        &self,
        path: &str,
        range: Range<u64>,
        sink: Sink<'_>,
    ) -> Result<(), FetchError> {
        self.stream(path, range, sink).await.map_err(|error| error.about(path))
    }

    pub(crate) fn server(&self) -> Option<&Server> {
        match &*self.0 {
            Backend::Folder(_) => None,
            Backend::Server(server, _) => Some(server),
        }
    }

    async fn stream(
        &self,
        path: &str,
        range: Range<u64>,
        sink: Sink<'_>,
    ) -> Result<(), FetchError> {
        match &*self.0 {
            _ if range.is_empty() => Ok(()),
            Backend::Folder(folder) => {
                folder.read(path, Part::Range(range)).await.map(|it| sink(Arrival::Bytes(&it)))
            }
            Backend::Server(server, ranges) => {
                Box::pin(ranges.read(server, path, range, sink)).await
            }
        }
    }
}

/// For the fuzzer.
#[doc(hidden)]
impl Origin {
    pub fn scripted(
        address: &str,
        tenant: Credentials,
        script: net::Script,
    ) -> Result<Self, OriginError> {
        let (scheme, client) = (scheme(address).unwrap_or_default(), net::Client::Scripted(script));
        let server = Server::new(&scheme, address, client, Some(&tenant))?;
        Ok(Self(Arc::new(Backend::Server(Box::new(server), Ranges::default()))))
    }

    /// One attempt at one page of a listing. Returns where the next begins.
    pub async fn list_page(
        &self,
        folder: &str,
        from: Option<&str>,
    ) -> Result<Option<String>, FetchError> {
        let page = match self.server() {
            Some(Server::Bucket(bucket)) => bucket.list(folder, from).await,
            Some(Server::Registry(registry)) => registry.list(folder, from).await,
            _ => Err(FetchError::lacks("it cannot be listed")),
        };
        page.map(|page| page.next).map_err(|error| error.about(folder))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            Backend::Folder(folder) => folder.fmt(f),
            Backend::Server(server, _) => server.fmt(f),
        }
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// In lower case. `None` for a folder.
pub(crate) fn scheme(address: &str) -> Option<String> {
    let (scheme, _) = address.split_once("://")?;
    let valid = scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-".contains(&byte));
    valid.then(|| scheme.to_ascii_lowercase())
}

/// Drops whatever may be a credential from a URL that need not be valid.
pub(crate) fn redact(address: &str) -> String {
    let Some((scheme, rest)) = address.split_once("://") else { return address.to_owned() };
    let query = rest.find('?').unwrap_or(rest.len());
    let host = rest.rfind('@').map_or(0, |at| at + 1);
    format!("{scheme}://{}", rest.get(host..query).unwrap_or("..."))
}
