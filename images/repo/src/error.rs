//! Why a repository could not be read or changed. Each message is one line, and shows no credential.

use std::io;
use std::path::{Path, PathBuf};

use rekindle_format::{FormatError, ImageName};

use crate::{FetchError, OriginError};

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
    #[error("{repository} has no {what}; `rekindle list` shows what it holds")]
    Missing { repository: String, what: String },
    #[error("another writer got in the way of a change to {0}; repeat the command")]
    Overtaken(ImageName),
    #[error("{name} is locked by {holder}, which {why}, and repeat the command")]
    Locked { name: ImageName, holder: String, why: String },
}

impl RepositoryError {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}

fn advice(cause: &FetchError) -> &'static str {
    match cause {
        FetchError::Away { .. } => "; repeat the command when the server is back",
        FetchError::Lacks { .. } => "",
    }
}

pub(crate) type Result<T> = std::result::Result<T, RepositoryError>;
