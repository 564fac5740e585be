//! A place that serves a repository's files.
//!
//! A call makes one attempt, ends by a deadline that is fixed when it starts, and never holds more
//! bytes than were asked for. Retries and fail-over are the caller's. No message shows a credential.

mod folder;
mod http;
mod tls;

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use self::folder::Folder;
use self::http::Http;
use crate::Credentials;

/// How long an origin may be silent, while connecting or within a reply.
const SILENCE: Duration = Duration::from_secs(10);
/// In bytes a second. A call has [`SILENCE`], and the time that its bytes take at this rate.
const SLOWEST_RATE: u64 = 32 << 10;

#[derive(Clone, Debug, Default)]
pub struct OriginOptions {
    /// PEM files of certificates to trust, beside the system's.
    pub ca_certs: Vec<PathBuf>,
    /// `None` for the process's own: the usual AWS chain, and Docker's `config.json`.
    pub credentials: Option<Credentials>,
}

#[derive(Debug, thiserror::Error)]
pub enum OriginError {
    #[error("cannot use the origin {address:?}: {why}; name a folder, or an http(s):// URL")]
    Address { address: String, why: String },
    #[error("cannot use the CA certificate {path:?}: {why}; name a PEM file of certificates")]
    Certificate { path: PathBuf, why: String },
    #[error("cannot set up an HTTP client: {0}")]
    Client(String),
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
    fn away(why: impl ToString) -> Self {
        Self::Away { reason: why.to_string(), retry_after: None }
    }

    fn lacks(why: impl ToString) -> Self {
        Self::Lacks { reason: why.to_string() }
    }

    fn too_large(limit: u64) -> Self {
        Self::lacks(format!("it is larger than {limit} bytes"))
    }

    fn about(mut self, path: &str) -> Self {
        let (Self::Away { reason, .. } | Self::Lacks { reason }) = &mut self;
        // An origin has a say in some reasons, and must not be able to forge a line of a log.
        let why: String = reason.chars().filter(|c| !c.is_control()).take(400).collect();
        *reason = format!("{path}: {why}");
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

impl Part {
    fn time_limit(&self) -> Duration {
        let most = match self {
            Self::Whole { limit } => *limit,
            Self::Range(range) => range.end - range.start,
        };
        SILENCE + Duration::from_secs(most / SLOWEST_RATE)
    }
}

enum Backend {
    Folder(Folder),
    Http(Http),
}

/// Clones share their connections.
#[derive(Clone)]
pub struct Origin(Arc<Backend>);

impl Origin {
    /// `address` is a folder, or an `http://` or `https://` URL. Does not touch the network, and
    /// needs no runtime.
    pub fn new(address: &str, options: &OriginOptions) -> Result<Self, OriginError> {
        let refuse = |why: String| OriginError::Address { address: redact(address), why };
        let backend = match scheme(address).as_deref() {
            None => Backend::Folder(Folder::new(address).map_err(|why| refuse(why.to_string()))?),
            Some("http" | "https") => {
                let base = address.parse().map_err(|why| refuse(format!("{why}")))?;
                Backend::Http(Http::new(base, options)?)
            }
            Some(other) => return Err(refuse(format!("{other}:// is not supported"))),
        };
        Ok(Self(Arc::new(backend)))
    }

    /// The whole file at `path`, which is refused if it has more than `limit` bytes.
    pub async fn read_file(&self, path: &str, limit: usize) -> Result<Bytes, FetchError> {
        self.read(path, Part::Whole { limit: limit as u64 }).await
    }

    /// Returns fewer bytes if the file ends inside `range`, and fails if it ends before.
    pub async fn read_range(&self, path: &str, range: Range<u64>) -> Result<Bytes, FetchError> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        self.read(path, Part::Range(range)).await
    }

    async fn read(&self, path: &str, part: Part) -> Result<Bytes, FetchError> {
        let limit = part.time_limit();
        let attempt = async {
            match &*self.0 {
                Backend::Folder(folder) => folder.read(path, part).await,
                Backend::Http(http) => http.read(path, part).await,
            }
        };
        let late = |_| Err(FetchError::away(format!("no whole answer in {} s", limit.as_secs())));
        let result = tokio::time::timeout(limit, attempt).await.unwrap_or_else(late);
        result.map(Bytes::from).map_err(|error| error.about(path))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            Backend::Folder(folder) => folder.fmt(f),
            Backend::Http(http) => http.fmt(f),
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
