//! A driver and a disk for tests, each of which does exactly what it is told.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rekindle_disk::{Completed, Disk, DiskError, IoRequest, Op};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueState};
use vm_memory::{Bytes, FileOffset, GuestAddress};

use super::{BlockDisk, BlockRequest};
use crate::virtio::{GuestRam, Interrupt};

pub const RAM: u64 = 8 << 20;
pub const QUEUE_SIZE: u16 = 256;
pub const TABLE: u64 = 0x1000;
pub const AVAIL: u64 = 0x2000;
pub const USED: u64 = 0x3000;
pub const NEXT: u16 = VRING_DESC_F_NEXT as u16;
pub const WRITE: u16 = VRING_DESC_F_WRITE as u16;
/// What writable buffers hold until the device writes them.
pub const UNTOUCHED: u8 = 0xee;
pub const DISK_BYTES: usize = 1 << 20;

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "the condition never came true");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat()
}

/// A request on the ring.
pub struct SentRequest {
    pub head: u16,
    writable: Vec<(u64, usize)>,
}

/// Never reuses a descriptor or a buffer, so one driver is good for a short test.
pub struct Driver {
    pub memory: Arc<GuestRam>,
    next_descriptor: u16,
    next_buffer: u64,
}

impl Driver {
    pub fn new() -> Self {
        let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(RAM).unwrap();
        let range = (GuestAddress(0), RAM as usize, Some(FileOffset::new(file, 0)));
        let memory = Arc::new(GuestRam::from_ranges_with_files([range]).unwrap());
        Self { memory, next_descriptor: 0, next_buffer: 0x10000 }
    }

    pub fn queue(&self) -> Queue {
        let state = QueueState {
            max_size: QUEUE_SIZE,
            size: QUEUE_SIZE,
            ready: true,
            desc_table: TABLE,
            avail_ring: AVAIL,
            used_ring: USED,
            ..QueueState::default()
        };
        state.try_into().unwrap()
    }

    pub fn load(&self, address: u64) -> u16 {
        self.memory.load(GuestAddress(address), Ordering::SeqCst).unwrap()
    }

    pub fn store(&self, address: u64, value: u16) {
        self.memory.store(value, GuestAddress(address), Ordering::SeqCst).unwrap();
    }

    /// Copies `bytes` into a new buffer, which does not adjoin the one before.
    pub fn buffer(&mut self, bytes: &[u8]) -> u64 {
        let address = self.next_buffer;
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
        self.next_buffer += bytes.len() as u64 + 3;
        address
    }

    /// Writes descriptors as they are, except that `next` counts from the first, and offers them.
    pub fn send_raw(&mut self, descriptors: &[(u64, u32, u16, u16)]) -> u16 {
        let head = self.next_descriptor;
        for &(address, len, flags, next) in descriptors {
            let slot = GuestAddress(TABLE + 16 * u64::from(self.next_descriptor));
            self.memory.write_obj(Descriptor::new(address, len, flags, head + next), slot).unwrap();
            self.next_descriptor += 1;
        }
        self.offer(head);
        head
    }

    pub fn offer(&self, head: u16) {
        let index = self.load(AVAIL + 2);
        self.store(AVAIL + 4 + 2 * u64::from(index % QUEUE_SIZE), head);
        self.store(AVAIL + 2, index.wrapping_add(1));
    }

    /// Offers a request with a descriptor for each part, directly or in an indirect table.
    pub fn send_parts(
        &mut self,
        readable: &[&[u8]],
        writable: &[usize],
        indirect: bool,
    ) -> SentRequest {
        let mut parts: Vec<_> =
            readable.iter().map(|part| (self.buffer(part), part.len())).collect();
        parts.extend(writable.iter().map(|&len| (self.buffer(&vec![UNTOUCHED; len]), len)));
        let descriptors: Vec<_> = (parts.iter().enumerate())
            .map(|(i, &(address, len))| {
                let next = if i + 1 < parts.len() { NEXT } else { 0 };
                let write = if i >= readable.len() { WRITE } else { 0 };
                (address, len as u32, next | write, i as u16 + 1)
            })
            .collect();
        let head = if indirect {
            let table = self.table(&descriptors);
            self.send_raw(&[table])
        } else {
            self.send_raw(&descriptors)
        };
        SentRequest { head, writable: parts.split_off(readable.len()) }
    }

    /// Writes an indirect table, and returns the descriptor that points to it.
    pub fn table(&mut self, descriptors: &[(u64, u32, u16, u16)]) -> (u64, u32, u16, u16) {
        let table = self.buffer(&vec![0; 16 * descriptors.len()]);
        for (slot, &(address, len, flags, next)) in (table..).step_by(16).zip(descriptors) {
            let descriptor = Descriptor::new(address, len, flags, next);
            self.memory.write_obj(descriptor, GuestAddress(slot)).unwrap();
        }
        let indirect = virtio_bindings::virtio_ring::VRING_DESC_F_INDIRECT as u16;
        (table, 16 * descriptors.len() as u32, indirect, 0)
    }

    pub fn send(&mut self, kind: u32, sector: u64, data: &[u8], wanted: usize) -> SentRequest {
        self.send_parts(&[&header(kind, sector), data], &[wanted, 1], true)
    }

    /// The heads and lengths on the used ring, in order.
    pub fn used(&self) -> Vec<(u16, u16)> {
        let entry = |i: u64| (self.load(USED + 4 + 8 * i), self.load(USED + 8 + 8 * i));
        (0..self.load(USED + 2).into()).map(entry).collect()
    }

    /// A request's status and the writable bytes before it.
    pub fn reply(&self, sent: &SentRequest) -> (u8, Vec<u8>) {
        let mut bytes = Vec::new();
        for &(address, len) in &sent.writable {
            self.memory.write_all_volatile_to(GuestAddress(address), &mut bytes, len).unwrap();
        }
        (bytes.pop().unwrap(), bytes)
    }
}

#[derive(Default)]
pub struct Interrupts {
    pub used: AtomicUsize,
    pub needs_reset: AtomicUsize,
}

impl Interrupt for Interrupts {
    fn queue_used(&self, _queue: usize) {
        self.used.fetch_add(1, Ordering::SeqCst);
    }

    fn config_changed(&self) {}

    fn needs_reset(&self) {
        self.needs_reset.fetch_add(1, Ordering::SeqCst);
    }
}

#[derive(Default)]
pub struct DiskState {
    pub bytes: Vec<u8>,
    pub read_only: bool,
    /// A size to claim in place of the real one.
    pub claimed_size: Option<u64>,
    /// Reads at this offset wait for [`TestDisk::release`].
    pub stall_at: Option<u64>,
    pub fail_flush: bool,
    pub stalled: Vec<BlockRequest>,
    pub log: Vec<Op>,
}

/// Its clones are the same disk.
#[derive(Clone)]
pub struct TestDisk {
    state: Arc<Mutex<DiskState>>,
    wake: Arc<File>,
}

impl TestDisk {
    pub fn new() -> Self {
        let mut bytes = vec![0; DISK_BYTES];
        fastrand::Rng::with_seed(7).fill(&mut bytes);
        let wake = eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC).unwrap();
        let state = Arc::new(Mutex::new(DiskState { bytes, ..DiskState::default() }));
        Self { state, wake: Arc::new(wake.into()) }
    }

    pub fn boxed(&self) -> BlockDisk {
        Box::new(self.clone())
    }

    pub fn state(&self) -> MutexGuard<'_, DiskState> {
        self.state.lock().unwrap()
    }

    pub fn sectors(&self, first: usize, count: usize) -> Vec<u8> {
        self.state().bytes[first * 512..][..count * 512].to_vec()
    }

    pub fn release(&self) {
        self.state().stall_at = None;
        (&*self.wake).write_all(&1u64.to_ne_bytes()).unwrap();
    }
}

impl Disk<BlockRequest> for TestDisk {
    fn size(&self) -> u64 {
        self.state().claimed_size.unwrap_or(DISK_BYTES as u64)
    }

    fn read_only(&self) -> bool {
        self.state().read_only
    }

    fn submit(&mut self, mut request: BlockRequest, done: &mut Completed<BlockRequest>) {
        let state = &mut *self.state();
        state.log.push(request.op());
        let range = |offset, len| offset as usize..(offset + len) as usize;
        let outcome = match request.op() {
            Op::Read { offset, .. } if state.stall_at == Some(offset) => {
                return state.stalled.push(request);
            }
            Op::Read { offset, len } => (0..)
                .step_by(700)
                .zip(state.bytes[range(offset, len)].chunks(700))
                .try_for_each(|(at, chunk)| request.put(at, chunk)),
            Op::Write { offset, len } => (0..)
                .step_by(700)
                .zip(state.bytes[range(offset, len)].chunks_mut(700))
                .try_for_each(|(at, chunk)| request.get(at, chunk)),
            Op::Zero { offset, len } => {
                state.bytes.get_mut(range(offset, len)).unwrap_or_default().fill(0);
                Ok(())
            }
            Op::Flush if state.fail_flush => Err(std::io::Error::other("told to fail")),
            Op::Flush => Ok(()),
        };
        done.push((request, outcome.map_err(DiskError::Storage)));
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.wake.as_fd())
    }

    fn poll(&mut self, done: &mut Completed<BlockRequest>) {
        let _ = (&*self.wake).read(&mut [0; 8]);
        let stalled = std::mem::take(&mut self.state().stalled);
        stalled.into_iter().for_each(|request| self.submit(request, done));
    }

    fn abandon(&mut self) {
        self.state().stalled.clear();
    }
}
