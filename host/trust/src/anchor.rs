//! The one digest that a host keeps outside its state folder.

use rekindle_format::Digest;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AnchorError {
    /// It cannot be asked, or cannot do what was asked.
    #[error("{0}")]
    Unavailable(String),
    /// It answers, but its place for the digest is not the one that was set up.
    #[error("{0}")]
    Foreign(String),
}

/// Each call may block.
pub trait Anchor: Send + Sync {
    /// `None` if no digest has been written.
    fn read(&self) -> Result<Option<Digest>, AnchorError>;

    /// All or nothing. After an error, it may have been either.
    fn write(&self, digest: Digest) -> Result<(), AnchorError>;

    /// Makes a place for the digest, unless there is one.
    fn prepare(&self, owner_password: &[u8]) -> Result<(), AnchorError>;
}
