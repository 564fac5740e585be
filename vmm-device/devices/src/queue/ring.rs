//! One virtqueue, and which of its requests the device holds.
//!
//! A head is held from when it is taken until it is on the used ring, and cannot be offered again
//! in that time. So a ring never has more requests in flight than entries.

use std::sync::atomic::Ordering;

use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VRING_AVAIL_F_NO_INTERRUPT};
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::chain::{Chain, ChainError};
use crate::virtio::{GuestRam, QueuePosition, has_feature};

/// A record of the held heads that outlives the process. The ring calls it in such an order that
/// the record can be put right wherever the process dies.
pub trait Journal: Send {
    fn taken(&mut self, head: u16);

    /// `head` is about to be added to the used ring.
    fn returning(&mut self, head: u16);

    /// `head` is on the used ring, whose index is now `used`.
    fn returned(&mut self, head: u16, used: u16);
}

/// Why a ring cannot be served any longer.
#[derive(Debug, thiserror::Error)]
pub enum Broken {
    #[error("descriptor {0} is offered, but is in flight or does not exist")]
    Head(u16),
    #[error("the available index has moved back")]
    Retracted,
    #[error("a buffer is too short")]
    Short,
    #[error("a buffer is malformed: {0}")]
    Chain(#[from] ChainError),
    #[error(transparent)]
    Queue(#[from] virtio_queue::Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Empty, and the driver has been asked to notify.
    Idle,
    /// There may be requests.
    Kicked,
    /// The available index has shown a request that is yet to be taken.
    Promised,
    /// Requests are being taken, and the driver has been asked not to notify.
    Draining,
    Halted,
}

pub struct Ring {
    queue: Queue,
    state: State,
    held: Vec<bool>,
    /// Held heads that the disk does not have.
    retry: Vec<u16>,
    journal: Option<Box<dyn Journal>>,
    /// The used ring has grown since an interrupt was last considered.
    grown: bool,
    /// By entries that `queue` has not counted, so it cannot tell if the driver wants to know.
    grown_unseen: bool,
}

impl Ring {
    /// `None` if the queue is not ready, or lies outside `memory`.
    pub fn new(mut queue: Queue, features: u64, memory: &GuestRam) -> Option<Self> {
        queue.set_event_idx(has_feature(features, VIRTIO_RING_F_EVENT_IDX));
        queue.is_valid(memory).then(|| Self {
            held: vec![false; queue.size().into()],
            queue,
            state: State::Kicked,
            retry: Vec::new(),
            journal: None,
            grown: false,
            grown_unseen: false,
        })
    }

    pub fn keep_journal(&mut self, journal: Box<dyn Journal>) {
        self.journal = Some(journal);
    }

    /// Carries on from an earlier run, which left the used index at `used` and these `heads`
    /// unfinished. They are started again; every block request can be done twice.
    pub fn resume(&mut self, used: u16, heads: &[u16]) {
        for &head in heads {
            if self.hold(head).is_ok() {
                self.retry.push(head);
            }
        }
        self.queue.set_next_used(used);
        self.queue.set_next_avail(used.wrapping_add(self.retry.len() as u16));
    }

    pub(crate) fn position(&self) -> QueuePosition {
        QueuePosition { used: self.queue.next_used(), unfinished: self.unfinished() }
    }

    pub(crate) fn size(&self) -> usize {
        self.queue.size().into()
    }

    pub fn next_avail(&self) -> u16 {
        self.queue.next_avail()
    }

    /// The heads that were taken and are not on the used ring.
    pub fn unfinished(&self) -> Vec<u16> {
        (0..self.queue.size()).filter(|&head| self.held[usize::from(head)]).collect()
    }

    pub(crate) fn kick(&mut self) {
        if self.state == State::Idle {
            self.state = State::Kicked;
        }
    }

    pub(crate) fn has_work(&self) -> bool {
        !matches!(self.state, State::Idle | State::Halted)
    }

    /// The disk has dropped every request.
    pub(crate) fn retry_all(&mut self) {
        self.retry = self.unfinished();
        self.kick();
    }

    pub(crate) fn halt(&mut self) {
        self.state = State::Halted;
    }

    /// The head of the next request, if there is one now.
    pub(crate) fn take(&mut self, memory: &GuestRam) -> Result<Option<u16>, Broken> {
        if !self.has_work() {
            return Ok(None);
        }
        if let Some(head) = self.retry.pop() {
            return Ok(Some(head));
        }
        if self.state != State::Draining {
            self.queue.disable_notification(memory)?;
        }
        let Some(head) = self.queue.iter(memory)?.next().map(|chain| chain.head_index()) else {
            // With rings that overlap, our own writes could promise a request for ever.
            if self.state == State::Promised {
                return Err(Broken::Retracted);
            }
            let raced = self.queue.enable_notification(memory)?;
            self.state = if raced { State::Promised } else { State::Idle };
            return Ok(None);
        };
        self.state = State::Draining;
        self.hold(head)?;
        Ok(Some(head))
    }

    fn hold(&mut self, head: u16) -> Result<(), Broken> {
        let free = self.held.get_mut(usize::from(head)).filter(|held| !**held);
        *free.ok_or(Broken::Head(head))? = true;
        if let Some(journal) = &mut self.journal {
            journal.taken(head);
        }
        Ok(())
    }

    pub(crate) fn load(
        &self,
        memory: &GuestRam,
        head: u16,
        chain: &mut Chain,
    ) -> Result<(), ChainError> {
        chain.load(memory, GuestAddress(self.queue.desc_table()), self.queue.size(), head)
    }

    /// Returns a held head to the driver, with `len` bytes written.
    pub(crate) fn give_back(
        &mut self,
        memory: &GuestRam,
        head: u16,
        len: u32,
    ) -> Result<(), Broken> {
        if let Some(journal) = &mut self.journal {
            journal.returning(head);
        }
        self.queue.add_used(memory, head, len)?;
        if let Some(journal) = &mut self.journal {
            journal.returned(head, self.queue.next_used());
        }
        self.held[usize::from(head)] = false;
        self.grown = true;
        Ok(())
    }

    /// Like [`Ring::give_back`], but the driver sees it only together with the next.
    pub(crate) fn give_back_with_next(
        &mut self,
        memory: &GuestRam,
        head: u16,
        len: u32,
    ) -> Result<(), Broken> {
        let used = self.queue.next_used();
        let slot = self.queue.used_ring() + 4 + 8 * u64::from(used % self.queue.size());
        let entry = [u32::from(head).to_le(), len.to_le()];
        memory.write_obj(entry, GuestAddress(slot)).map_err(virtio_queue::Error::GuestMemory)?;
        self.queue.set_next_used(used.wrapping_add(1));
        self.held[usize::from(head)] = false;
        self.grown_unseen = true;
        Ok(())
    }

    /// Whether the driver wants to hear of what was given back since the last call.
    pub(crate) fn wants_interrupt(&mut self, memory: &GuestRam) -> Result<bool, Broken> {
        let unseen = std::mem::take(&mut self.grown_unseen);
        if !std::mem::take(&mut self.grown) || !(self.queue.needs_notification(memory)? || unseen) {
            return Ok(false);
        }
        if self.queue.event_idx_enabled() {
            return Ok(true);
        }
        let flags = memory.load(GuestAddress(self.queue.avail_ring()), Ordering::Relaxed);
        let flags = u16::from_le(flags.map_err(virtio_queue::Error::GuestMemory)?);
        Ok(u32::from(flags) & VRING_AVAIL_F_NO_INTERRUPT == 0)
    }
}
