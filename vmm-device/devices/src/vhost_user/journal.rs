//! Which requests are in flight, kept in memory that the front end holds for the next server.
//!
//! Requests finish out of order, so the used index alone cannot tell a new server where to go on.
//! The front end never looks inside, and the layout is ours. For each queue, in native byte order:
//!
//! | Offset | Size | Field |
//! | --- | --- | --- |
//! | 0 | 2 | The used index after the last request whose flag was cleared |
//! | 2 | 2 | The head that was last about to be returned |
//! | 8 | 36 | Magic, version, the drive's size and its ID; zeros until the queue starts |
//! | 64 | 1 each | For every head: 1 while it is in flight |

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::Result;
use vhost::vhost_user::message::VhostUserInflight;
use vm_memory::{AtomicAccess, Bytes, MmapRegion, VolatileMemory};

use super::limits::{MAX_QUEUE_SIZE, MAX_QUEUES, refusal};
use super::memory;
use crate::block::{DiskProperties, Journal};
use crate::written::DirtyBitmap;

const MAGIC: &[u8; 8] = b"RKFLIGH\x01";
const USED: usize = 0;
const LAST_HEAD: usize = 2;
const LABEL: usize = 8;
const FLAGS: usize = 64;
/// A driver may choose a larger queue than the front end announced, so each has room for any.
const STRIDE: usize = FLAGS + MAX_QUEUE_SIZE as usize;

pub(super) struct JournalRegion(Arc<MmapRegion<DirtyBitmap>>);

impl JournalRegion {
    /// Makes empty journals, which the front end hands back before it starts a queue.
    pub fn create(wanted: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        let len = u64::from(wanted.num_queues.min(MAX_QUEUES)) * STRIDE as u64;
        let file = memfd_create("rekindle-in-flight", MemfdFlags::CLOEXEC).map_err(refusal)?;
        rustix::fs::ftruncate(&file, len).map_err(refusal)?;
        Ok((VhostUserInflight::new(len, 0, wanted.num_queues, wanted.queue_size), file.into()))
    }

    pub fn open(given: &VhostUserInflight, file: File) -> Result<Self> {
        Ok(Self(Arc::new(memory::map(file, given.mmap_offset, given.mmap_size)?)))
    }

    pub fn of_queue(&self, index: usize) -> Result<QueueJournal> {
        if (index + 1) * STRIDE > self.0.size() {
            return Err(refusal("its record of requests in flight is too small for its queues"));
        }
        Ok(QueueJournal { region: self.0.clone(), base: index * STRIDE })
    }
}

/// One queue's part, which lies wholly within the region. So no access to it can fail.
pub(super) struct QueueJournal {
    region: Arc<MmapRegion<DirtyBitmap>>,
    base: usize,
}

fn label(drive: &DiskProperties) -> Vec<u8> {
    [&MAGIC[..], &drive.capacity.to_ne_bytes(), &drive.serial].concat()
}

impl QueueJournal {
    pub fn is_blank(&self) -> bool {
        self.load::<u64>(LABEL) == 0
    }

    /// The heads in flight, given the ring's used index. `None` if this is the journal of another
    /// drive, or of another moment.
    pub fn recover(&self, drive: &DiskProperties, used: u16) -> Option<Vec<u16>> {
        if (LABEL..).zip(label(drive)).any(|(at, byte)| self.load::<u8>(at) != byte) {
            return None;
        }
        let returned = match used.wrapping_sub(self.load(USED)) {
            0 => None,
            // The process died between the used ring and `returned`.
            1 => Some(self.load::<u16>(LAST_HEAD)),
            _ => return None,
        };
        let flagged = |head: &u16| self.load::<u8>(FLAGS + usize::from(*head)) != 0;
        Some((0..MAX_QUEUE_SIZE).filter(flagged).filter(|&head| Some(head) != returned).collect())
    }

    /// Records the state in which a queue starts. After `recover`, it is safe to die in here.
    pub fn begin(&self, drive: &DiskProperties, used: u16, heads: &[u16]) {
        for head in 0..MAX_QUEUE_SIZE {
            self.store(FLAGS + usize::from(head), u8::from(heads.contains(&head)));
        }
        self.store(USED, used);
        (LABEL..).zip(label(drive)).for_each(|(at, byte)| self.store(at, byte));
    }

    fn load<T: AtomicAccess + Default>(&self, at: usize) -> T {
        self.region.as_volatile_slice().load(self.base + at, Ordering::Acquire).unwrap_or_default()
    }

    fn store<T: AtomicAccess>(&self, at: usize, value: T) {
        let _ = self.region.as_volatile_slice().store(value, self.base + at, Ordering::Release);
    }
}

impl Journal for QueueJournal {
    fn taken(&mut self, head: u16) {
        self.store(FLAGS + usize::from(head), 1u8);
    }

    fn returning(&mut self, head: u16) {
        self.store(LAST_HEAD, head);
    }

    fn returned(&mut self, head: u16, used: u16) {
        self.store(FLAGS + usize::from(head), 0u8);
        self.store(USED, used);
    }
}
