//! The releases that a checkpoint or a published overlay was made from.

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::{Digest, ImageName};

/// It need not exist any more. A host that would refuse it refuses all that was made from it.
#[derive(Clone, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display("{name}:{version}")]
pub struct Ancestor {
    pub name: ImageName,
    pub version: u64,
    /// Its [`crate::Signed::id`].
    pub release: Digest,
    pub root_hash: Digest,
    /// A later version that was made from it has raised the floor past it, on purpose. So no floor
    /// counts against what is made from that one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub superseded: bool,
}

impl Ancestor {
    pub const MAX_COUNT: usize = 256;
}
