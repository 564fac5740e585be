//! Virtqueues, as every device sees them.

mod chain;
mod ring;

use std::sync::Arc;

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueT};
use vm_memory::GuestAddress;

pub use chain::ChainError;
pub(crate) use chain::{Chain, MAX_SEGMENTS};
pub use ring::{Broken, Journal, Ring};

use crate::virtio::{ActivateError, GuestRam, Interrupt, QueuePosition};

/// What [`Queues`] implements, and so every device offers.
pub const FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// A descriptor chain that the device holds. All of it lies in the guest's memory.
pub struct Buffer {
    head: u16,
    chain: Chain,
}

impl Buffer {
    /// How many bytes the driver has given.
    pub fn given(&self) -> usize {
        self.chain.readable().end as usize
    }

    /// How many bytes the device may write.
    pub fn room(&self) -> usize {
        (self.chain.len() - self.chain.readable().end) as usize
    }

    pub fn pieces(&self) -> impl Iterator<Item = (GuestAddress, u64)> {
        self.chain.pieces()
    }
}

/// The queues of an active device. A malformed chain breaks the device until its reset.
pub struct Queues {
    memory: Arc<GuestRam>,
    /// `None` for a queue that the driver has not set up.
    rings: Vec<Option<Ring>>,
    /// Chains of returned buffers, so that taking one allocates nothing.
    spare: Vec<Chain>,
    has_config_changed: bool,
}

impl Queues {
    pub fn new(
        queues: Vec<Queue>,
        features: u64,
        memory: Arc<GuestRam>,
    ) -> Result<Self, ActivateError> {
        let ring = |(index, queue): (usize, Queue)| match queue.ready() {
            true => {
                Ring::new(queue, features, &memory).map(Some).ok_or(ActivateError::BadQueue(index))
            }
            false => Ok(None),
        };
        let rings = queues.into_iter().enumerate().map(ring).collect::<Result<_, _>>()?;
        Ok(Self { memory, rings, spare: Vec::new(), has_config_changed: false })
    }

    pub fn memory(&self) -> &GuestRam {
        &self.memory
    }

    /// Services return buffers in order, so those that one holds are simply taken again.
    pub(crate) fn positions(&self) -> Vec<QueuePosition> {
        let used = |ring: &Option<Ring>| ring.as_ref().map_or(0, |ring| ring.position().used);
        let position = |used| QueuePosition { used, unfinished: Vec::new() };
        self.rings.iter().map(used).map(position).collect()
    }

    pub(crate) fn resume(&mut self, positions: &[QueuePosition]) {
        for (ring, position) in self.rings.iter_mut().zip(positions) {
            ring.iter_mut().for_each(|ring| ring.resume(position.used, &[]));
        }
    }

    /// The most buffers that a queue can hold.
    pub fn size(&self, queue: usize) -> usize {
        self.rings.get(queue).and_then(Option::as_ref).map_or(0, Ring::size)
    }

    /// After `None`, the driver notifies the device of its next buffer.
    pub fn take(&mut self, queue: usize) -> Result<Option<Buffer>, Broken> {
        let Some(Some(ring)) = self.rings.get_mut(queue) else { return Ok(None) };
        ring.kick();
        while ring.has_work() {
            if let Some(head) = ring.take(&self.memory)? {
                let mut chain = self.spare.pop().unwrap_or_default();
                ring.load(&self.memory, head, &mut chain)?;
                if !chain.lies_in(&self.memory) {
                    return Err(ChainError::Outside.into());
                }
                return Ok(Some(Buffer { head, chain }));
            }
        }
        Ok(None)
    }

    /// Fills `data` from byte `at` of what the driver has given.
    pub fn read(&self, buffer: &Buffer, at: usize, data: &mut [u8]) -> Result<(), Broken> {
        if at + data.len() > buffer.given() {
            return Err(Broken::Short);
        }
        buffer.chain.read(&self.memory, at as u64, data).or(Err(Broken::Short))
    }

    /// Returns `buffer` to the driver with `data` in it.
    pub fn answer(&mut self, queue: usize, buffer: Buffer, data: &[u8]) -> Result<(), Broken> {
        self.scatter(queue, [buffer].into_iter(), data)
    }

    /// Fills each of `buffers` in turn with `data`. The driver sees them all come back at once.
    pub fn scatter(
        &mut self,
        queue: usize,
        buffers: impl ExactSizeIterator<Item = Buffer>,
        mut data: &[u8],
    ) -> Result<(), Broken> {
        let Some(Some(ring)) = self.rings.get_mut(queue) else { return Ok(()) };
        let count = buffers.len();
        for (index, buffer) in buffers.enumerate() {
            let is_last = index + 1 == count;
            let len = if is_last { data.len() } else { data.len().min(buffer.room()) };
            let (part, rest) = data.split_at(len);
            buffer.chain.write(&self.memory, buffer.given() as u64, part).or(Err(Broken::Short))?;
            match is_last {
                true => ring.give_back(&self.memory, buffer.head, len as u32)?,
                false => ring.give_back_with_next(&self.memory, buffer.head, len as u32)?,
            }
            self.spare.push(buffer.chain);
            data = rest;
        }
        Ok(())
    }

    /// For a change to the configuration space that the driver must hear of after this turn.
    pub(crate) fn note_config_change(&mut self) {
        self.has_config_changed = true;
    }

    /// Interrupts the driver for the queues that have grown, if it wants to know.
    pub fn notify(&mut self, interrupt: &dyn Interrupt) -> Result<(), Broken> {
        if std::mem::take(&mut self.has_config_changed) {
            interrupt.config_changed();
        }
        for (index, ring) in self.rings.iter_mut().enumerate() {
            if let Some(ring) = ring
                && ring.wants_interrupt(&self.memory)?
            {
                interrupt.queue_used(index);
            }
        }
        Ok(())
    }
}
