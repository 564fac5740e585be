//! What a verified disk and a healer request of the daemon for one image, and its responses.
//!
//! Every request can be repeated, so after a reconnection the open ones are simply sent again.

use rekindle_format::Slots;

/// With [`MAX_OPEN_REQUESTS`], this bounds the memory that one client can make the daemon hold.
pub const MAX_BLOCKS_PER_REQUEST: usize = 32;
pub const MAX_OPEN_REQUESTS: usize = 128;

/// Pairs a response with its request. A client does not reuse one that is open or cancelled.
pub type RequestId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The hash blocks from the root down to the leaf of `span`, or to a subtree of zeros.
    Hashes { span: u64, urgent: bool },
    /// Blocks that a guest is waiting for. They are repaired on the disk too.
    Blocks { span: u64, slots: Slots },
    /// Repairs blocks on the disk.
    Repair { span: u64, slots: Slots, scope: Scope },
    /// What the healer found. `stray` are the wrong blocks that hold something other than zeros.
    Survey { span: u64, wrong: Slots, stray: Slots },
    /// How far the last healer came.
    Recall,
    /// How far this one has come. The first of all checkpoints announces a survey of the whole
    /// disk, and [`Pass::Whole`] makes the disk durable.
    Record(Checkpoint),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// A guest may soon read these; nobody has checked them yet.
    Ahead,
    /// Only those that the host has no copy of.
    Remote,
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    /// The blocks or hash blocks that were asked for, end to end.
    Data(Vec<u8>),
    /// `left` blocks are still wrong: outside the scope, or lost to `failure`.
    Repaired {
        repaired: u8,
        left: u8,
        failure: Option<String>,
    },
    Checkpoint(Checkpoint),
    Done,
    Failed(String),
    /// Not final: why the answer is late.
    Waiting(String),
    /// Not final: the data will come, but the host could not store it.
    Unstored(String),
    /// Not final: so many of the blocks that will come were fetched from an origin. To a healer it
    /// also says that the link is moving, though the answer is late.
    Fetched(u8),
}

impl Response {
    pub fn is_final(&self) -> bool {
        !matches!(self, Self::Waiting(_) | Self::Unstored(_) | Self::Fetched(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientMessage {
    Request(RequestId, Request),
    Cancel(RequestId),
}

/// The healer's passes over a disk, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pass {
    /// Finds what is wrong and what the disk holds, before anything is overwritten.
    #[default]
    Survey,
    /// Repairs what only an origin has, while one can be reached.
    Fetch,
    /// Repairs the rest from copies on the host.
    Copy,
    Whole,
}

impl Pass {
    pub const ALL: [Self; 4] = [Self::Survey, Self::Fetch, Self::Copy, Self::Whole];
}

/// `pass` has dealt with every span below `span`. It steers the healer only: reads verify anyway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub pass: Pass,
    pub span: u64,
}
