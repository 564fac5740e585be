//! What a front end has said about one queue, and where that queue starts from.
//!
//! A queue stops at once, whatever is in flight. QEMU stops its queues to pause a guest, with its
//! main loop blocked, so waiting for a stalled fetch here would freeze it.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::Ordering;

use vhost::vhost_user::Result;
use virtio_queue::{Queue, QueueState, QueueT};

use super::journal::QueueJournal;
use super::limits::{MAX_QUEUE_SIZE, refusal};
use crate::block::{DiskProperties, Ring};
use crate::virtio::{GuestRam, Interrupt};

#[derive(Default)]
pub(super) struct Vring {
    pub size: u16,
    /// The guest's addresses of the descriptor table, the available ring and the used ring.
    pub addresses: Option<[u64; 3]>,
    /// The next available index, as of the last stop or as the front end set it.
    pub base: u16,
    pub kick: Option<File>,
    pub call: Option<File>,
    pub error: Option<File>,
    pub enabled: bool,
    pub running: bool,
    /// What was in flight when the queue last stopped. `None` if it never ran on this connection.
    unfinished: Option<Vec<u16>>,
}

impl Vring {
    pub fn start(
        &mut self,
        [desc_table, avail_ring, used_ring]: [u64; 3],
        drive: &DiskProperties,
        features: u64,
        memory: &GuestRam,
        journal: Option<QueueJournal>,
    ) -> Result<Ring> {
        let queue = Queue::try_from(QueueState {
            max_size: MAX_QUEUE_SIZE,
            size: self.size,
            ready: true,
            desc_table,
            avail_ring,
            used_ring,
            ..QueueState::default()
        })
        .map_err(refusal)?;
        let used = queue.used_idx(memory, Ordering::Acquire).map_err(refusal)?.0;
        let mut ring = Ring::new(queue, features, memory)
            .ok_or_else(|| refusal("a ring passes the end of the memory that it shares"))?;
        let heads = match self.unfinished.take() {
            // After a pause the indices differ by what was in flight. A reset makes both zero.
            Some(heads) if usize::from(self.base.wrapping_sub(used)) == heads.len() => heads,
            Some(_) => Vec::new(),
            None => inherit(drive, used, journal.as_ref())?,
        };
        if let Some(journal) = journal {
            journal.begin(drive, used, &heads);
            ring.keep_journal(Box::new(journal));
        }
        ring.resume(used, &heads);
        self.running = true;
        Ok(ring)
    }

    pub fn stopped(&mut self, ring: &Ring) {
        self.base = ring.next_avail();
        self.unfinished = Some(ring.unfinished());
        self.running = false;
    }
}

/// The requests that an earlier server left in flight, if the guest may go on with this one.
fn inherit(drive: &DiskProperties, used: u16, journal: Option<&QueueJournal>) -> Result<Vec<u16>> {
    let journal = journal.filter(|journal| !journal.is_blank());
    if used == 0 && journal.is_none() {
        return Ok(Vec::new());
    }
    let cause = match journal.map(|journal| journal.recover(drive, used)) {
        _ if !drive.read_only => "writes that it had not flushed may be lost",
        Some(Some(heads)) => return Ok(heads),
        Some(None) => "its drive was not this one",
        None => "there is no record of its requests in flight",
    };
    Err(refusal(format!("its guest was using an earlier server, and {cause}; restart the guest")))
}

pub(super) fn signal(eventfd: Option<&File>) {
    if let Some(mut eventfd) = eventfd {
        // It fails only if the counter is full, and then the front end has been told.
        let _ = eventfd.write(&1u64.to_ne_bytes());
    }
}

impl Interrupt for Vec<Vring> {
    fn queue_used(&self, queue: usize) {
        signal(self.get(queue).and_then(|vring| vring.call.as_ref()));
    }

    /// A drive that is served this way never changes its configuration.
    fn config_changed(&self) {}

    fn needs_reset(&self) {
        self.iter().for_each(|vring| signal(vring.error.as_ref()));
    }
}
