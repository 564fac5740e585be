//! A driver with several queues, for tests that step a [`Service`] by hand.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueState};
use vm_memory::{Bytes, GuestAddress};

use super::{NextTurn, Service};
use crate::block::testing::{NEXT, WRITE};
use crate::memory::{AddressSpace, Mapping};
use crate::queue::Queues;
use crate::virtio::GuestRam;

const SIZE: u16 = 256;
const SLOT_BYTES: u64 = 0x2_0000;

/// Each buffer is one descriptor, with a place of its own in memory.
pub struct Guest {
    pub memory: Arc<GuestRam>,
    offered: [u16; 5],
    seen: [u16; 5],
}

fn table(queue: usize) -> u64 {
    0x4000 * queue as u64
}

impl Guest {
    pub fn new() -> Self {
        let memory = Arc::new(GuestRam::from_ranges(&[(GuestAddress(0), 256 << 20)]).unwrap());
        Self { memory, offered: [0; 5], seen: [0; 5] }
    }

    pub fn queue(queue: usize) -> Queue {
        let desc_table = table(queue);
        let avail_ring = desc_table + 0x1000;
        let used_ring = desc_table + 0x2000;
        let max_size = SIZE;
        let size = SIZE;
        let ready = true;
        let zero = QueueState::default();
        let state = QueueState { max_size, size, ready, desc_table, avail_ring, used_ring, ..zero };
        state.try_into().unwrap()
    }

    fn place(queue: usize, head: u16) -> GuestAddress {
        GuestAddress((1 + queue as u64 * u64::from(SIZE) + u64::from(head)) * SLOT_BYTES)
    }

    /// Returns where the buffer is.
    fn offer(&mut self, queue: usize, len: usize, flags: u16) -> GuestAddress {
        let head = self.offered[queue] % SIZE;
        self.offered[queue] += 1;
        let at = |offset| GuestAddress(table(queue) + offset);
        let descriptor = Descriptor::new(Self::place(queue, head).0, len as u32, flags, 0);
        self.memory.write_obj(descriptor, at(16 * u64::from(head))).unwrap();
        self.memory.write_obj(head, at(0x1004 + 2 * u64::from(head))).unwrap();
        self.memory.write_obj(self.offered[queue], at(0x1002)).unwrap();
        Self::place(queue, head)
    }

    pub fn send(&mut self, queue: usize, data: &[u8]) {
        let place = Self::place(queue, self.offered[queue] % SIZE);
        self.memory.write_slice(data, place).unwrap();
        self.offer(queue, data.len(), 0);
    }

    pub fn lend(&mut self, queue: usize, len: usize) -> GuestAddress {
        self.offer(queue, len, WRITE)
    }

    /// A request of two descriptors, with `room` for the answer. At most 128 may ever be made.
    pub fn ask(&mut self, queue: usize, request: &[u8], room: u32) {
        let head = self.offered[queue];
        let place = Self::place(queue, head);
        self.send(queue, request);
        // The answer overwrites the request, where `returned` looks.
        let next = SIZE / 2 + head;
        for (index, descriptor) in [
            (head, Descriptor::new(place.0, request.len() as u32, NEXT, next)),
            (next, Descriptor::new(place.0, room, WRITE, 0)),
        ] {
            self.memory
                .write_obj(descriptor, GuestAddress(table(queue) + 16 * u64::from(index)))
                .unwrap();
        }
    }

    /// What the device wrote in each buffer that it has returned since the last call.
    pub fn returned(&mut self, queue: usize) -> Vec<Vec<u8>> {
        let at = |offset| GuestAddress(table(queue) + 0x2000 + offset);
        let used: u16 = self.memory.read_obj(at(2)).unwrap();
        let entry = |index: u16| {
            let [head, len]: [u32; 2] =
                self.memory.read_obj(at(4 + 8 * u64::from(index % SIZE))).unwrap();
            let mut data = vec![0; len as usize];
            self.memory.read_slice(&mut data, Self::place(queue, head as u16)).unwrap();
            data
        };
        (std::mem::replace(&mut self.seen[queue], used)..used).map(entry).collect()
    }
}

/// An address space that only keeps a list.
#[derive(Default)]
pub struct Space(Mutex<BTreeMap<u64, u64>>);

impl Space {
    pub const ROOM: u64 = 1 << 32;

    /// Addresses and lengths.
    pub fn attached(&self) -> Vec<(u64, u64)> {
        self.0.lock().unwrap().clone().into_iter().collect()
    }
}

impl AddressSpace for Space {
    fn find_room(&self, _: u64) -> u64 {
        Self::ROOM
    }

    fn attach(&self, address: u64, _: Mapping, _: u64, len: u64) -> io::Result<()> {
        assert_eq!(self.0.lock().unwrap().insert(address, len), None);
        Ok(())
    }

    fn detach(&self, address: u64) {
        self.0.lock().unwrap().remove(&address).unwrap();
    }
}

/// A started device, its guest, and a clock that moves only when the test moves it.
pub struct Bench<S> {
    pub guest: Guest,
    pub device: S,
    pub now: Instant,
    queues: Queues,
}

impl<S: Service> Bench<S> {
    pub fn new(mut device: S, features: u64) -> Self {
        let guest = Guest::new();
        let queues = (0..device.queue_sizes().len()).map(Guest::queue).collect();
        let queues = Queues::new(queues, features, guest.memory.clone()).unwrap();
        device.start(features);
        Self { guest, device, now: Instant::now(), queues }
    }

    /// Gives turns until the device wants no more for now.
    pub fn run(&mut self) -> NextTurn {
        loop {
            let wake = self.device.serve(&mut self.queues, self.now).unwrap();
            if wake != Some(self.now) {
                return wake;
            }
        }
    }
}
