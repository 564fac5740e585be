//! What is fetched, how urgently, and how a fetch can fail.

use std::ops::Range;
use std::time::Duration;

use rekindle_format::{Digest, Location, NodeId};

use crate::congestion::Class;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    Guest,
    /// A guest is expected to want it soon.
    Ahead,
    /// The boot profile lists it.
    Profile,
    Background,
}

impl Urgency {
    pub(super) fn class(self) -> Class {
        match self {
            Self::Guest => Class::Guest,
            Self::Ahead | Self::Profile => Class::Prefetch,
            Self::Background => Class::Background,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Frame {
    pub(crate) location: Location,
    pub(crate) content: Content,
}

/// What a frame must turn out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Content {
    Block(Digest),
    Node { id: NodeId, digest: Digest, index_digest: Digest },
    Dictionary(Digest),
    Profile(Digest),
    Delta(Digest),
}

pub type FetchId = u64;

/// A request for the caller to make, and to report on to [`crate::repairer::Repairer`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fetch {
    pub id: FetchId,
    /// A position in the list of origins.
    pub origin: usize,
    pub pack: Digest,
    pub range: Range<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FetchFailure {
    /// Worth waiting for.
    Unreachable { reason: String, retry_after: Option<Duration> },
    /// It has answered, and said no.
    Refused { reason: String },
}
