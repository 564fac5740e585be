//! Why the floors cannot be relied on, and what an operator can do about it.

use std::path::PathBuf;

use crate::AnchorError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FloorsError {
    #[error(
        "both copies of the version floors in {0:?} are lost, so an old release could pass for new; \
         restore floors.a or floors.b, or start with none by `rekindle floors adopt --force`"
    )]
    Lost(PathBuf),
    #[error(
        "both copies of some version floors are lost, {0:?} and the .b beside it, so an old release \
         could pass for new; restore one, or do without them by `rekindle floors adopt --force`"
    )]
    ShardLost(PathBuf),
    #[error("the version floors in {0:?} need a newer Rekindle")]
    Version(PathBuf),
    #[error(
        "the version floors in {0:?} are not those that the TPM vouches for: the folder is old, \
         forged, lost or another's; restore them, or accept them by `rekindle floors adopt --force`"
    )]
    Unvouched(PathBuf),
    #[error(
        "the TPM vouches for no version floors: it is new to Rekindle, or was cleared; \
         look at `rekindle floors`, then run `rekindle floors adopt`"
    )]
    Blank,
    #[error(
        "the version floors in {0:?} are kept with a TPM, and this process was configured with \
         none; use the host's configuration, or give up the TPM by `rekindle floors adopt --force`"
    )]
    NoTpm(PathBuf),
    #[error("{0}, so floors may fall; look at `rekindle floors`, and add --force to accept them")]
    NeedsForce(&'static str),
    #[error("cannot store the version floors in {0:?}: {1}")]
    Unstored(PathBuf, String),
    #[error("another process keeps the version floors in {0:?} locked; let it go on, or end it")]
    Locked(PathBuf),
    #[error(transparent)]
    Anchor(#[from] AnchorError),
}

impl FloorsError {
    /// Whether the floors are in doubt, and not merely out of reach.
    pub fn is_about_trust(&self) -> bool {
        !matches!(
            self,
            Self::Unstored(..) | Self::Locked(_) | Self::Anchor(AnchorError::Unavailable(_))
        )
    }
}
