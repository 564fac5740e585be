//! Why an origin or a repository could not be read or changed. Each message is one line, and shows no credential.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rekindle_format::{FormatError, ImageName};

use crate::address::redact;

#[derive(Debug, thiserror::Error)]
pub enum RepositoryError {
    #[error(
        "cannot use {0:?} as a repository: name a folder, an s3:// URL or an oci:// URL; a web server can only serve one"
    )]
    Address(String),
    #[error(transparent)]
    Origin(#[from] OriginError),
    #[error("cannot {action} {path:?}: {cause}; check the repository's permissions and free space")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot {action} {cause}{}", advice(cause))]
    Remote { action: &'static str, cause: FetchError },
    #[error("cannot use {path:?}: {cause}; restore that file from a copy")]
    Damaged { path: String, cause: FormatError },
    #[error("{name}:{version} already exists with other contents; publish another version")]
    VersionTaken { name: ImageName, version: u64 },
    #[error("cannot delete {name}:{version}: {why}")]
    InUse { name: ImageName, version: u64, why: String },
    #[error("{0}, which the release shares, has been pruned meanwhile; repeat the command")]
    PackGone(String),
    #[error("{repository} has no {what}; `rekindle list` shows what it holds")]
    Missing { repository: String, what: String },
    #[error("another writer got in the way of a change to {0}; repeat the command")]
    Overtaken(ImageName),
    #[error("{name} is locked by {owner}, which {why}, and repeat the command")]
    Locked { name: ImageName, owner: String, why: String },
}

impl RepositoryError {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}

fn advice(cause: &FetchError) -> &'static str {
    match cause {
        FetchError::Unreachable { .. } => "; repeat the command when the server is back",
        FetchError::Refused { .. } => "",
    }
}

pub(crate) type Result<T> = std::result::Result<T, RepositoryError>;

#[derive(Debug, thiserror::Error)]
pub enum OriginError {
    #[error(
        "cannot use the origin {address:?}: {why}; name a folder, or an http(s)://, s3:// or oci:// URL"
    )]
    Address { address: String, why: String },
    #[error(
        "cannot use the CA certificate {path:?}: {why}; name a PEM or DER file, or a folder of them"
    )]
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
    Unreachable { reason: String, retry_after: Option<Duration> },
    /// Waiting will not help.
    #[error("{reason}")]
    Refused { reason: String },
}

impl FetchError {
    pub(crate) fn away(why: impl ToString) -> Self {
        Self::Unreachable { reason: why.to_string(), retry_after: None }
    }

    pub(crate) fn lacks(why: impl ToString) -> Self {
        Self::Refused { reason: why.to_string() }
    }

    pub(crate) fn too_large(limit: u64) -> Self {
        Self::lacks(format!("it is larger than {limit} bytes"))
    }

    pub(crate) fn about(mut self, subject: &str) -> Self {
        let (Self::Unreachable { reason, .. } | Self::Refused { reason }) = &mut self;
        // An origin has a say in some reasons, and must not be able to forge a line of a log.
        let why: String = reason.chars().filter(|c| !c.is_control()).take(400).collect();
        *reason = format!("{subject}: {why}");
        self
    }
}
