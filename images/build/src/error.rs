//! Why a key, a publish or a promotion failed. Each message is one line, and holds its whole cause.

use std::io;
use std::path::{Path, PathBuf};

use rekindle_crypto::KeyError;
use rekindle_format::{FormatError, ImageName};
use rekindle_repo::RepositoryError;

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error(
        "{0:?} exists, and is never overwritten unasked; choose another path, or add --overwrite"
    )]
    OutputExists(PathBuf),
    #[error("cannot write {path:?}: {cause}; choose a path in a folder that you can write to")]
    Output { path: PathBuf, cause: io::Error },
    #[error("cannot use the key {path:?}: {why}")]
    KeyRead { path: PathBuf, why: String },
    #[error("cannot publish {path:?}: {why}")]
    Source { path: PathBuf, why: String },
    /// The release does not fit those that the repository holds.
    #[error("cannot publish {name}:{version}: {why}")]
    Release { name: ImageName, version: u64, why: String },
    #[error("cannot use {base} as the base: {why}")]
    Base { base: String, why: String },
    #[error(
        "cannot use {0} as the base: it is signed neither by --key nor by a key of --trust; add \
         --trust with its publisher's public key"
    )]
    UntrustedBase(String),
    #[error("cannot share packs with {release}: {cause}, or add --no-base")]
    Key { release: String, cause: KeyError },
    #[error("cannot read {release}: {cause}")]
    Encrypted { release: String, cause: KeyError },
    #[error(
        "cannot publish {0}: its last release is encrypted; add --encrypt-to RECIPIENT, or \
         --plaintext to let whoever can read the repository read this one"
    )]
    WasEncrypted(ImageName),
    #[error("cannot promote {name}:{version}: {why}")]
    Promote { name: ImageName, version: u64, why: String },
    #[error("cannot sign {name}:{version}: {why}")]
    Cosign { name: ImageName, version: u64, why: String },
    #[error("the signing command failed: {0}")]
    SignCommand(String),
    #[error("cannot publish the boot files: {0}")]
    Boot(String),
    #[error("cannot make the release attestable: {0}")]
    Attestable(String),
    #[error("cannot use the profile {path:?}: {why}")]
    Profile { path: PathBuf, why: String },
    #[error("cannot pack the image: {0}")]
    Pack(io::Error),
    #[error("cannot sign: {0}")]
    Sign(#[from] FormatError),
    #[error(transparent)]
    Repository(#[from] RepositoryError),
}

impl BuildError {
    /// Whether a key is what is wrong.
    pub fn is_about_trust(&self) -> bool {
        matches!(self, Self::UntrustedBase(_) | Self::Key { .. } | Self::Encrypted { .. })
    }

    pub(crate) fn bad_source(path: &Path, why: impl ToString) -> Self {
        Self::Source { path: path.to_owned(), why: why.to_string() }
    }

    pub(crate) fn changed(path: &Path) -> Self {
        let why = "it changed while it was read; stop what writes to it, and publish again";
        Self::bad_source(path, why)
    }

    /// A `FrameSink` can only return an `io::Error`, so ours wraps its own errors in one.
    pub(crate) fn from_packer(error: io::Error) -> Self {
        error.downcast::<RepositoryError>().map_or_else(Self::Pack, Self::Repository)
    }
}
