//! A guest's driver that follows a script, for any device but a drive.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_devices::queue::{FEATURES, Queues};
use rekindle_devices::service::Service;
use rekindle_devices::virtio::GuestRam;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueState};
use vm_memory::{Bytes, GuestAddress};

use crate::input::Input;

const QUEUE_SIZE: u16 = 16;
const QUEUE_BYTES: u64 = 0x1000;
const AVAILABLE: u64 = 0x400;
const USED: u64 = 0x800;
const BUFFERS: u64 = 5 * QUEUE_BYTES;
const BUFFER_BYTES: u64 = 0x800;
const RAM_BYTES: usize = 1 << 18;
const ANSWER_BYTES: u32 = 16;
const NEXT: u16 = 1;
const WRITE: u16 = 2;

// The steps of a script. Each has a queue and some bytes.
pub const SEND: u8 = 0;
pub const LEND: u8 = 1;
pub const HOST: u8 = 2;
pub const WAIT: u8 = 3;
const SCRIBBLE: u8 = 4;
pub const CONFIGURE: u8 = 5;
/// Sends the bytes, with room for an answer.
pub const ASK: u8 = 6;

pub fn script(steps: &[(u8, u8, &[u8])]) -> Vec<u8> {
    let step = |&(kind, queue, bytes): &(u8, u8, &[u8])| {
        [&[kind, queue, bytes.len() as u8], bytes].concat()
    };
    [u64::MAX.to_le_bytes().to_vec()].into_iter().chain(steps.iter().map(step)).flatten().collect()
}

/// What a script needs, and perhaps one more region above that.
pub fn ram(more: Option<Range<u64>>) -> Arc<GuestRam> {
    let more = more.map(|it| (GuestAddress(it.start), (it.end - it.start) as usize));
    let regions = Vec::from_iter([(GuestAddress(0), RAM_BYTES)].into_iter().chain(more));
    Arc::new(GuestRam::from_ranges(&regions).unwrap())
}

fn queue(index: u64) -> Queue {
    let table = index * QUEUE_BYTES;
    let state = QueueState {
        max_size: QUEUE_SIZE,
        size: QUEUE_SIZE,
        ready: true,
        desc_table: table,
        avail_ring: table + AVAILABLE,
        used_ring: table + USED,
        ..QueueState::default()
    };
    state.try_into().unwrap()
}

/// Makes the buffer of a step available, as the one after `count` others.
fn offer(memory: &GuestRam, queue: u64, count: u16, kind: u8, bytes: &[u8]) {
    let table = queue * QUEUE_BYTES;
    let head = count % QUEUE_SIZE;
    let place = BUFFERS + (queue * u64::from(QUEUE_SIZE) + u64::from(head)) * BUFFER_BYTES;
    let describe = |index: u16, len, flags, next| {
        let at = GuestAddress(table + 16 * u64::from(index));
        memory.write_obj(Descriptor::new(place, len, flags, next), at).unwrap();
    };
    let next = (head + QUEUE_SIZE / 2) % QUEUE_SIZE;
    match kind {
        SEND => describe(head, bytes.len() as u32, 0, 0),
        LEND => describe(head, Input(bytes).u16().into(), WRITE, 0),
        _ => {
            describe(head, bytes.len() as u32, NEXT, next);
            describe(next, ANSWER_BYTES, WRITE, 0);
        }
    }
    memory.write_slice(bytes, GuestAddress(place)).unwrap();
    memory.write_obj(head, GuestAddress(table + AVAILABLE + 4 + 2 * u64::from(head))).unwrap();
    memory.write_obj(count.wrapping_add(1), GuestAddress(table + AVAILABLE + 2)).unwrap();
}

/// Returns whether the device has used a buffer, and has not asked for a reset.
pub fn play<S: Service>(
    device: &mut S,
    memory: &Arc<GuestRam>,
    script: &[u8],
    mut host: impl FnMut(&mut S, &[u8]),
) -> bool {
    let mut input = Input(script);
    let mut now = Instant::now();
    let mut offered = [0u16; 5];
    let features = input.u64() & (device.features() | FEATURES);
    let count = device.queue_sizes().len() as u64;
    let mut queues =
        Queues::new((0..count).map(queue).collect(), features, memory.clone()).unwrap();
    device.start(features);
    while !input.0.is_empty() {
        let [kind, choice, len] = input.array();
        let bytes = input.bytes(len.into());
        let index = u64::from(choice) % count;
        let number = u64::from(Input(bytes).u16());
        match kind % 7 {
            HOST => host(device, bytes),
            WAIT => now += Duration::from_millis(number),
            SCRIBBLE => {
                let at = GuestAddress(index * QUEUE_BYTES + number % QUEUE_BYTES);
                _ = memory.write(bytes.get(2..).unwrap_or_default(), at);
            }
            CONFIGURE => device.write_config(choice.into(), bytes),
            kind => {
                let offered = &mut offered[index as usize];
                offer(memory, index, *offered, kind, bytes);
                *offered = offered.wrapping_add(1);
            }
        }
        // A guest can keep a device busy, but only with buffers.
        for turn in 0.. {
            assert!(turn < 100_000, "the device spins");
            match device.serve(&mut queues, now) {
                Ok(wake) if wake.is_none_or(|wake| wake > now) => break,
                Ok(_) => {}
                Err(_) => return false,
            }
        }
    }
    device.reset();
    let used = |index| memory.read_obj::<u16>(GuestAddress(index * QUEUE_BYTES + USED + 2));
    (0..count).any(|index| used(index).unwrap() > 0)
}
