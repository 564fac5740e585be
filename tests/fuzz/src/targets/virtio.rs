//! The block device's queue, under a guest whose memory holds anything and changes at any time.
//!
//! An input is the features, the queue's size and addresses, the guest's first kilobyte, and then
//! a list of steps.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rekindle_devices::block::{BlockRequest, Cache, Engine, Ring, Settings};
use rekindle_devices::virtio::{GuestRam, Interrupt};
use rekindle_disk::{Completed, Disk, DiskError, IoRequest, Op};
use virtio_queue::{Queue, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress};

use crate::Parser;
use crate::input::Input;

pub(super) const PARSERS: &[Parser] =
    &[Parser { run: session, seeds }, Parser { run: one_request, seeds }];

/// Two regions that adjoin, and nothing after them.
const REGION: usize = 4096;
const GIVEN: usize = 1024;
const CAPACITY: u64 = 4 << 30;

const TABLE: u16 = 0x10;
const AVAIL: u16 = 0x90;
const USED: u16 = 0xb0;

#[derive(Default)]
struct Held {
    waiting: Vec<BlockRequest>,
    log: Vec<Op>,
}

/// Checks each request against what the device promises a disk. Odd sectors finish later.
struct CheckingDisk {
    read_only: bool,
    held: Arc<Mutex<Held>>,
}

impl CheckingDisk {
    fn finish(mut request: BlockRequest, done: &mut Completed<BlockRequest>) {
        let outcome = match request.op() {
            Op::Read { len, .. } => {
                assert!(request.put(len, &[0]).is_err(), "the status is out of the disk's reach");
                request.put(0, &vec![1; len as usize]).map(Ok).unwrap()
            }
            Op::Write { len, .. } => {
                assert!(request.get(len, &mut [0]).is_err() && request.put(0, &[0]).is_err());
                request.get(0, &mut vec![0; len as usize]).map(Ok).unwrap()
            }
            Op::Zero { offset: 0, .. } => Err(DiskError::OutOfRange),
            Op::Zero { .. } | Op::Flush => Ok(()),
        };
        done.push((request, outcome));
    }
}

impl Disk<BlockRequest> for CheckingDisk {
    fn size(&self) -> u64 {
        CAPACITY
    }

    fn read_only(&self) -> bool {
        self.read_only
    }

    fn submit(&mut self, request: BlockRequest, done: &mut Completed<BlockRequest>) {
        let (op, mut held) = (request.op(), self.held.lock().unwrap());
        held.log.push(op);
        assert!(!self.read_only || matches!(op, Op::Read { .. } | Op::Flush));
        if let Op::Read { offset, len } | Op::Write { offset, len } | Op::Zero { offset, len } = op
        {
            assert!((offset | len) % 512 == 0 && offset + len <= CAPACITY);
            assert!((1..=1 << 30).contains(&len));
            if offset & 512 != 0 {
                return held.waiting.push(request);
            }
        }
        Self::finish(request, done);
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn poll(&mut self, done: &mut Completed<BlockRequest>) {
        if let Some(request) = self.held.lock().unwrap().waiting.pop() {
            Self::finish(request, done);
        }
    }

    fn abandon(&mut self) {
        self.held.lock().unwrap().waiting.clear();
    }
}

#[derive(Default)]
struct Line {
    broken: AtomicBool,
}

impl Interrupt for Line {
    fn queue_used(&self, queue: usize) {
        assert_eq!(queue, 0);
    }

    fn config_changed(&self) {}

    fn needs_reset(&self) {
        self.broken.store(true, Ordering::Relaxed);
    }
}

struct Guest {
    engine: Engine,
    memory: Arc<GuestRam>,
    held: Arc<Mutex<Held>>,
    layout: QueueState,
    features: u64,
    line: Line,
}

impl Guest {
    fn new(input: &mut Input) -> Option<Self> {
        let [flags, size] = input.array();
        let [desc_table, avail_ring, used_ring] = [(); 3].map(|()| input.u16().into());
        let (max_size, size, ready) = (128, 1 << (size % 8), true);
        let zero = QueueState::default();
        let layout =
            QueueState { max_size, size, ready, desc_table, avail_ring, used_ring, ..zero };
        let regions = [0, REGION as u64].map(|start| (GuestAddress(start), REGION));
        let memory = Arc::new(GuestRam::from_ranges(&regions).unwrap());
        memory.write_slice(input.bytes(GIVEN), GuestAddress(0)).unwrap();

        let held = Arc::<Mutex<Held>>::default();
        let disk = CheckingDisk { read_only: flags & 1 == 1, held: held.clone() };
        let settings = Settings { serial: "fuzz".into(), cache: Cache::Writeback };
        let mut engine = Engine::new(Box::new(disk), &settings, 1);
        let features = if flags & 2 == 2 { engine.properties().features() } else { 0 };
        engine.set_features(features);
        engine.set_memory(memory.clone());
        engine.start(0, Ring::new(layout.try_into().ok()?, features, &memory)?);
        Some(Self { engine, memory, held, layout, features, line: Line::default() })
    }

    fn used_index(&self) -> u16 {
        self.memory.read_obj(GuestAddress(self.layout.used_ring + 2)).unwrap()
    }

    fn progress(&self) -> (u16, usize, u64) {
        let submitted = self.held.lock().unwrap().log.len();
        (self.used_index(), submitted, self.engine.counters().invalid_reqs_count.get())
    }

    /// A guest can keep the device busy, but only with requests.
    fn kick(&mut self) {
        self.engine.kick(0);
        let before = self.progress();
        (0..4).for_each(|_| self.engine.turn(&self.line));
        assert!(!self.engine.has_work() || self.progress() != before, "the device spins");
        assert!(self.held.lock().unwrap().waiting.len() <= usize::from(self.layout.size));
    }

    fn pause_and_resume(&mut self) {
        let unfinished = self.engine.stop(0).unwrap().unfinished();
        assert!(self.held.lock().unwrap().waiting.is_empty());
        let queue = self.layout.try_into().unwrap();
        let mut ring = Ring::new(queue, self.features, &self.memory).unwrap();
        ring.resume(self.used_index(), &unfinished);
        self.engine.start(0, ring);
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; 2 * REGION];
        self.memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
        bytes
    }
}

fn session(data: &[u8]) -> bool {
    let mut input = Input(data);
    let Some(mut guest) = Guest::new(&mut input) else { return false };
    guest.kick();
    for mut step in input.0.chunks(5).take(64).map(Input) {
        match step.u8() % 4 {
            0 => guest.kick(),
            1 => guest.engine.poll_disk(&guest.line),
            2 => guest.pause_and_resume(),
            _ => {
                let address = GuestAddress(u64::from(step.u16()) % GIVEN as u64);
                guest.memory.write_obj(step.u16(), address).unwrap();
            }
        }
    }
    guest.engine.reset();
    assert_eq!(Arc::strong_count(&guest.memory), 1, "a reset lets go of the guest's memory");
    !guest.line.broken.into_inner()
}

/// Holds the device to `virtio-queue`'s reading of the same chain: it writes only where that
/// allows, and asks the disk for what the header says.
fn one_request(data: &[u8]) -> bool {
    let Some(mut guest) = Guest::new(&mut Input(data)) else { return false };
    let QueueState { desc_table, avail_ring, used_ring, size, .. } = guest.layout;
    if [desc_table, avail_ring, used_ring] != [TABLE, AVAIL, USED].map(u64::from) || size != 8 {
        return false;
    }
    guest.memory.write_obj(1_u16, GuestAddress(avail_ring + 2)).unwrap();
    // The device sets this flag before it reads the chain, which may lie on top of it.
    guest.memory.write_obj(1_u16, GuestAddress(used_ring)).unwrap();
    let mut queue = Queue::try_from(guest.layout).unwrap();
    let chain = queue.pop_descriptor_chain(guest.memory.clone()).unwrap();
    let (writable, readable): (Vec<_>, Vec<_>) = chain
        .map(|part| (part.is_write_only(), part.addr().0, u64::from(part.len())))
        .map(|(writable, start, len)| (writable, start..start.saturating_add(len)))
        .partition(|(writable, _)| *writable);
    let may_write = |at: u64| writable.iter().any(|(_, part)| part.contains(&at));
    if may_write(avail_ring + 2) || may_write(avail_ring + 3) {
        return false;
    }

    let before = guest.bytes();
    guest.kick();
    guest.engine.poll_disk(&guest.line);
    for (at, (old, new)) in (0..).zip(before.iter().zip(guest.bytes())) {
        let in_used_ring = (used_ring..used_ring + 6 + 8 * u64::from(size)).contains(&at);
        assert!(*old == new || in_used_ring || may_write(at), "byte {at:#x} was written");
    }

    let Some(&op) = guest.held.lock().unwrap().log.first() else { return false };
    let given = readable.iter().flat_map(|(_, part)| part.clone()).map(|at| before[at as usize]);
    let given = Vec::from_iter(given);
    let wanted = writable.iter().map(|(_, part)| part.end - part.start).sum::<u64>() - 1;
    let mut fields = Input(&given);
    let expected = match (fields.u64() as u32, fields.u64()) {
        (0, sector) => Op::Read { offset: sector * 512, len: wanted },
        (1, sector) => Op::Write { offset: sector * 512, len: fields.0.len() as u64 },
        (4, _) => Op::Flush,
        _ => Op::Zero { offset: fields.u64() * 512, len: u64::from(fields.u64() as u32) * 512 },
    };
    assert_eq!(op, expected);
    true
}

fn seeds() -> Vec<Vec<u8>> {
    const NEXT: u16 = 1;
    const WRITE: u16 = 2;
    const INDIRECT: u16 = 4;
    let descriptor = |(address, len, flags, next): (u64, u32, u16, u16)| {
        [&address.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()]
            .concat()
    };
    let seed = |flags: u8, (kind, data): (u8, (u64, u32, u16, u16))| {
        let request = [(0x100, 16, NEXT, 1), data, (0x120, 1, WRITE, 0)].map(descriptor).concat();
        let get_id = [(0x130, 16, NEXT, 5), (0x140, 21, WRITE, 0)].map(descriptor).concat();
        let mut memory = vec![0; GIVEN];
        let mut put =
            |at: u16, bytes: &[u8]| memory[at.into()..][..bytes.len()].copy_from_slice(bytes);
        put(TABLE, &[&request[..], &descriptor((0x200, 48, INDIRECT, 0)), &get_id].concat());
        put(0x200, &request);
        put(AVAIL, &[0, 0, 2, 0, 3 * (flags / 2), 0, 4, 0]);
        put(0x100, &[kind, 0, 0, 0, 0, 0, 0, 0, flags / 2]);
        put(0x110, &[8, 0, 0, 0, 0, 0, 0, 0, 16]);
        put(0x130, &[8]);
        let addresses = [TABLE, AVAIL, USED].map(u16::to_le_bytes).concat();
        let steps = [2, 0, 1, 3, 0].map(|step| [step, AVAIL as u8, 0, 1, 0]).concat();
        [&[flags, 3][..], &addresses, &memory, &steps].concat()
    };
    let requests = [
        (0, (0xe00, 1024, NEXT | WRITE, 2)),
        (1, (0xe00, 1024, NEXT, 2)),
        (4, (0, 0, NEXT, 2)),
        (11, (0x110, 16, NEXT, 2)),
        (13, (0x110, 16, NEXT, 2)),
    ];
    requests.into_iter().flat_map(|request| [seed(0, request), seed(2, request)]).collect()
}
