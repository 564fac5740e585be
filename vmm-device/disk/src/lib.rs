//! What a drive does with a guest's requests: verified reads, the overlay and the healer.
//!
//! [`Reader`] and [`Healer`] are state machines. They take the time as an argument, touch files
//! only through [`Storage`], and leave what they want of others in an outbox.

mod file_disk;
mod hashed;
mod healer;
mod host_file;
mod message;
mod overlay;
pub mod random;
mod read_ahead;
mod reader;
mod request;
mod ring;
pub mod space;
mod storage;
pub mod threads;
mod throttle;
mod tree;

pub use file_disk::FileDisk;
pub use hashed::{BlockBuffer, Hashed};
pub use healer::{Goal, Healer, HealerSettings, Progress, Step};
pub use host_file::HostFile;
pub use message::{
    Answer, Ask, Checkpoint, MAX_BLOCKS_PER_ASK, MAX_OPEN_ASKS, Outgoing, Pass, Scope, Ticket,
};
pub use overlay::{Binding, MAX_DRIVE_SIZE, Overlay, OverlayError};
pub use reader::{
    LocalRead, OverlayIo, OverlayResult, ReadStats, Reader, Source, SourceStats, Sources,
};
pub use request::{Buffered, Completed, Disk, DiskError, Op, Request};
pub use ring::allow_io_uring;
pub use storage::{ImageFiles, SharedStorage, Storage, read_blocks};
pub use throttle::Throttle;
pub use tree::{Leaf, NodeCache, Tree};
