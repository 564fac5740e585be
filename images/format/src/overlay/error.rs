//! Why a file cannot be used as an overlay.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum OverlayError {
    #[error("it is not a Rekindle overlay, or its header is damaged")]
    NotAnOverlay,
    #[error("it needs a newer Rekindle: it has format version {0}")]
    Version(u32),
    #[error("it needs a newer Rekindle: it uses features {0:#x}")]
    Features(u32),
    #[error("it is cut short, at {0} bytes; restore it from a copy")]
    CutShort(u64),
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("a drive of {0} bytes is smaller than its image or larger than 4 TiB")]
    Size(u64),
    #[error("it already has {has} bytes, and cannot shrink to {asked}")]
    Shrink { has: u64, asked: u64 },
    #[error(transparent)]
    Io(#[from] io::Error),
}
