//! A guest's side of `rekindle blk`: the `blkio` library's virtio driver, with no VM.

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use blkio::{Blkio, Blkioq, MemoryRegion, ReqFlags};

/// The largest request, and how many may be in flight.
pub const MAX_REQUEST: usize = 256 << 10;
pub const MAX_IN_FLIGHT: usize = 64;

/// It turns a hang into a failure, and is far below a drive's default deadline.
const LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub enum Io<'a> {
    Read { offset: u64, len: usize },
    Write { offset: u64, data: &'a [u8] },
    WriteZeroes { offset: u64, len: u64 },
    Discard { offset: u64, len: u64 },
    Flush,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IoError;

/// Requests of one length, of which `depth` are in flight at all times.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub len: usize,
    pub depth: usize,
    pub writes: bool,
}

/// A request in flight.
#[derive(Debug)]
#[must_use]
pub struct Pending {
    slot: usize,
    read_len: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Slot {
    Free,
    InFlight,
    Finished(Result<(), IoError>),
}

pub struct Client {
    queue: Blkioq,
    blkio: Blkio,
    region: MemoryRegion,
    /// The same memory as `region`.
    buffers: File,
    slots: [Slot; MAX_IN_FLIGHT],
}

impl Client {
    #[track_caller]
    pub fn connect(socket: &Path, read_only: bool) -> Self {
        let mut blkio = Blkio::new("virtio-blk-vhost-user").unwrap();
        blkio.set_str("path", socket.to_str().unwrap()).unwrap();
        blkio.set_bool("read-only", read_only).unwrap();
        blkio.connect().unwrap();
        let queue = blkio.start().unwrap().queues.remove(0);
        let region = blkio.alloc_mem_region(MAX_IN_FLIGHT * MAX_REQUEST).unwrap();
        blkio.map_mem_region(&region).unwrap();
        let path = format!("/proc/self/fd/{}", region.fd);
        let buffers = File::options().read(true).write(true).open(path).unwrap();
        Self { queue, blkio, region, buffers, slots: [Slot::Free; _] }
    }

    pub fn size(&self) -> u64 {
        self.blkio.get_u64("capacity").unwrap()
    }

    /// Returns once the device has been notified.
    pub fn submit(&mut self, io: Io) -> Pending {
        let slot = self.slots.iter().position(|slot| *slot == Slot::Free).expect("a free slot");
        let (at, none) = (slot * MAX_REQUEST, ReqFlags::empty());
        let buffer = (self.region.addr + at) as *mut u8;
        let fill = |data: &[u8]| {
            assert!(data.len() <= MAX_REQUEST);
            self.buffers.write_all_at(data, at as u64).unwrap();
        };
        let mut read_len = 0;
        match io {
            Io::Read { offset, len } => {
                // So that a read that the device leaves out cannot pass for zeros or an earlier one.
                fill(&vec![0xee; len]);
                self.queue.read(offset, buffer, len, slot, none);
                read_len = len;
            }
            Io::Write { offset, data } => {
                fill(data);
                self.queue.write(offset, buffer, data.len(), slot, none);
            }
            Io::WriteZeroes { offset, len } => self.queue.write_zeroes(offset, len, slot, none),
            Io::Discard { offset, len } => self.queue.discard(offset, len, slot, none),
            Io::Flush => self.queue.flush(slot, none),
        }
        self.slots[slot] = Slot::InFlight;
        self.collect(0);
        Pending { slot, read_len }
    }

    pub fn is_finished(&mut self, pending: &Pending) -> bool {
        self.collect(0);
        self.slots[pending.slot] != Slot::InFlight
    }

    /// The bytes of a read; none for other requests.
    #[track_caller]
    pub fn wait(&mut self, Pending { slot, read_len }: Pending) -> Result<Vec<u8>, IoError> {
        while self.slots[slot] == Slot::InFlight {
            self.collect(1);
        }
        if let Slot::Finished(outcome) = std::mem::replace(&mut self.slots[slot], Slot::Free) {
            outcome?;
        }
        let mut data = vec![0; read_len];
        self.buffers.read_exact_at(&mut data, (slot * MAX_REQUEST) as u64).unwrap();
        Ok(data)
    }

    #[track_caller]
    pub fn run(&mut self, io: Io) -> Result<Vec<u8>, IoError> {
        let pending = self.submit(io);
        self.wait(pending)
    }

    /// Of any length, in several requests at once.
    #[track_caller]
    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        let starts = Vec::from_iter((0..len).step_by(MAX_REQUEST));
        let mut parts = Vec::new();
        for batch in starts.chunks(8) {
            let read = |at: &usize| Io::Read {
                offset: offset + *at as u64,
                len: MAX_REQUEST.min(len - at),
            };
            for pending in Vec::from_iter(batch.iter().map(|at| self.submit(read(at)))) {
                parts.push(self.wait(pending));
            }
        }
        Ok(parts.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
    }

    #[track_caller]
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), IoError> {
        let mut parts = (offset..).step_by(MAX_REQUEST).zip(data.chunks(MAX_REQUEST));
        parts.try_for_each(|(offset, data)| self.run(Io::Write { offset, data }).map(drop))
    }

    #[track_caller]
    pub fn flush(&mut self) -> Result<(), IoError> {
        self.run(Io::Flush).map(drop)
    }

    /// Keeps up `load` for `time`, without touching the data. Returns the requests per second, and
    /// the offset and the data of the last `load.depth` requests.
    pub fn keep_busy(
        &mut self,
        load: Load,
        time: Duration,
        next_offset: impl FnMut() -> u64,
    ) -> (f64, Vec<(u64, Vec<u8>)>) {
        self.keep_up(load, |elapsed, _| elapsed < time, next_offset)
    }

    /// Like [`Client::keep_busy`], until it has been at each of `offsets`, and at the first few again.
    pub fn go_through(&mut self, load: Load, offsets: &[u64]) -> (f64, Vec<(u64, Vec<u8>)>) {
        let mut next = offsets.iter().cycle();
        self.keep_up(load, |_, done| done < offsets.len() as u64, || *next.next().unwrap())
    }

    /// `goes_on` gets the time so far, and the requests that are done.
    fn keep_up(
        &mut self,
        load: Load,
        goes_on: impl Fn(Duration, u64) -> bool,
        mut next_offset: impl FnMut() -> u64,
    ) -> (f64, Vec<(u64, Vec<u8>)>) {
        let Load { len, depth, writes } = load;
        self.buffers.write_all_at(&vec![0xee; depth * len], 0).unwrap();
        let (mut offsets, mut count, began) = (vec![0; depth], 0_u64, Instant::now());
        while goes_on(began.elapsed(), count) {
            for (slot, offset) in offsets.iter_mut().enumerate() {
                match std::mem::replace(&mut self.slots[slot], Slot::InFlight) {
                    Slot::InFlight => continue,
                    Slot::Finished(outcome) => outcome.map(|()| count += 1).unwrap(),
                    Slot::Free => {}
                }
                *offset = next_offset();
                let buffer = (self.region.addr + slot * len) as *mut u8;
                match writes {
                    true => self.queue.write(*offset, buffer, len, slot, ReqFlags::empty()),
                    false => self.queue.read(*offset, buffer, len, slot, ReqFlags::empty()),
                }
            }
            self.collect(1);
        }
        let rate = count as f64 / began.elapsed().as_secs_f64();
        let last = offsets.into_iter().enumerate().map(|(slot, offset)| {
            self.wait(Pending { slot, read_len: 0 }).unwrap();
            let mut data = vec![0; len];
            self.buffers.read_exact_at(&mut data, (slot * len) as u64).unwrap();
            (offset, data)
        });
        (rate, last.collect())
    }

    #[track_caller]
    #[expect(unsafe_code, reason = "blkio hands out completions as uninitialized memory")]
    fn collect(&mut self, at_least: usize) {
        let (mut completions, mut limit) =
            ([const { MaybeUninit::uninit() }; MAX_IN_FLIGHT], LIMIT);
        let count = self.queue.do_io(&mut completions, at_least, Some(&mut limit), None);
        for completion in &completions[..count.expect("a request hangs")] {
            // SAFETY: `do_io` has filled in as many completions as it counted.
            let completion = unsafe { completion.assume_init_ref() };
            let outcome = if completion.ret == 0 { Ok(()) } else { Err(IoError) };
            self.slots[completion.user_data] = Slot::Finished(outcome);
        }
    }
}
