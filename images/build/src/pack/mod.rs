//! Reads, hashes and compresses a disk on all cores, and packs it in order.
//!
//! Batches go to the workers in turn, and are taken back in the same turn. So the output does not
//! depend on the number of cores, and only a few batches for each are ever in memory.

mod dictionary;
mod sink;

use std::collections::VecDeque;
use std::num::NonZero;
use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::{io, thread};

use parking_lot::Mutex;
use rekindle_format::{
    BLOCK_BYTES, BLOCK_SIZE, Block, BootProfile, Compressor, Digest, FrameSink, Packer,
    SharedBlocks, Stream, hash_blocks,
};

use self::dictionary::LEVEL;
pub(crate) use self::dictionary::Plan;
pub(crate) use self::sink::{PackSink, Packed};
use crate::signing::KeyFinder;
use crate::source::Disk;
use crate::{BuildError, Progress};

const BATCH_BLOCKS: usize = 256;
const BATCHES_PER_WORKER: usize = 8;

/// For each block, its digest, and its frame unless the packer has that by the time it gets there.
type Batch = Vec<(Digest, Option<Vec<u8>>)>;

struct Worker {
    /// Blocks, and whether they are for the boot profile.
    jobs: SyncSender<(Range<u64>, bool)>,
    results: Receiver<Result<Batch, BuildError>>,
}

pub(crate) fn pack(
    disk: &Disk,
    plan: &Plan,
    profile: Option<&BootProfile>,
    siblings: Option<&mut SharedBlocks>,
    key: &KeyFinder,
    sink: &mut (impl FrameSink + Send),
    progress: &mut impl FnMut(Progress),
) -> Result<Stream, BuildError> {
    let mut done = 0;
    let total = disk.data_bytes();
    let dictionary = plan.dictionary();
    let packer = Packer::new(disk.geometry().clone(), sink).sharing_with(plan.parent.as_ref());
    let packer = Mutex::new(packer.sharing_blocks(siblings));

    thread::scope(|scope| {
        let start = |_| {
            let (jobs, inbox) = sync_channel(BATCHES_PER_WORKER);
            let (outbox, results) = sync_channel(BATCHES_PER_WORKER);
            let mut compressor = Compressor::new(LEVEL, dictionary)?;
            let packer = &packer;
            thread::Builder::new().name("pack".to_owned()).spawn_scoped(scope, move || {
                let mut buffer = vec![[0; BLOCK_SIZE]; BATCH_BLOCKS + 1];
                inbox.iter().all(|(blocks, for_profile)| {
                    let from_data = |blocks| {
                        let read = read(disk, blocks, &mut buffer, key)?;
                        prepare(read, for_profile, &mut compressor, packer)
                    };
                    outbox.send(batch(disk, blocks, for_profile, packer, from_data)).is_ok()
                })
            })?;
            Ok(Worker { jobs, results })
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let workers: io::Result<Vec<_>> = (0..cores).map(start).collect();
        let workers = workers.map_err(BuildError::Pack)?;

        // The profile's blocks come first, so that a host gets them in a few large requests.
        let end = disk.geometry().blocks();
        let first = profile.into_iter().flat_map(BootProfile::runs).filter(|run| run.start < end);
        let first = first.map(|run| (run.start..run.end.min(end), true));
        let all = disk.data_blocks().flat_map(batches).map(|blocks| (blocks, false));
        let mut jobs = first.chain(all).zip(workers.iter().cycle());
        let mut pending = VecDeque::new();
        loop {
            for ((blocks, is_first), worker) in
                jobs.by_ref().take(cores * BATCHES_PER_WORKER - pending.len())
            {
                worker.jobs.send((blocks.clone(), is_first)).map_err(lost_worker)?;
                pending.push_back((blocks, is_first, worker));
            }
            let Some((blocks, is_first, worker)) = pending.pop_front() else { return Ok(()) };
            let batch = worker.results.recv().map_err(lost_worker)??;
            if !is_first {
                done = total.min(done + batch.len() as u64 * BLOCK_BYTES);
            }
            add(&mut packer.lock(), blocks, batch, is_first).map_err(BuildError::from_packer)?;
            progress(Progress::Packing { done, total });
        }
    })
    .and_then(|()| packer.into_inner().finish(dictionary).map_err(BuildError::from_packer))
}

fn batches(run: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = run.end;
    run.step_by(BATCH_BLOCKS).map(move |start| start..end.min(start + BATCH_BLOCKS as u64))
}

/// `from_data` makes the part of the batch that the packer does not hold by a digest that is known.
fn batch(
    disk: &Disk,
    blocks: Range<u64>,
    for_profile: bool,
    packer: &Mutex<Packer<impl FrameSink>>,
    mut from_data: impl FnMut(Range<u64>) -> Result<Batch, BuildError>,
) -> Result<Batch, BuildError> {
    let mut known = Vec::from_iter(blocks.clone().map(|block| disk.known_digest(block)));
    for digest in &mut known {
        digest.take_if(|digest| !packer.lock().holds(digest, for_profile));
    }
    let mut batch = Batch::with_capacity(known.len());
    for run in known.chunk_by(|one, next| one.is_some() == next.is_some()) {
        let first = blocks.start + batch.len() as u64;
        match run[0] {
            Some(_) => batch.extend(run.iter().flatten().map(|digest| (*digest, None))),
            None => batch.extend(from_data(first..first + run.len() as u64)?),
        }
    }
    Ok(batch)
}

/// Refuses blocks that hold the signing key. `buffer` has room for one more, in which a key may end.
fn read<'a>(
    disk: &Disk,
    blocks: Range<u64>,
    buffer: &'a mut [Block],
    key: &KeyFinder,
) -> Result<&'a [Block], BuildError> {
    let count = (blocks.end - blocks.start) as usize;
    buffer[count].fill(0);
    let has_next_at_hand = disk.known_digest(blocks.end).is_none();
    disk.read(blocks.start, &mut buffer[..count + usize::from(has_next_at_hand)])?;
    let Some(at) = key.find(&buffer.as_flattened()[..count * BLOCK_SIZE + KeyFinder::SPAN]) else {
        return Ok(&buffer[..count]);
    };
    let offset = blocks.start * BLOCK_BYTES + at as u64;
    let why = format!(
        "it holds the secret key that signs, at byte {offset} of what would be published; \
         make it again without the key, or sign with another"
    );
    Err(BuildError::bad_source(disk.path(), why))
}

fn prepare(
    buffer: &[Block],
    for_profile: bool,
    compressor: &mut Compressor,
    packer: &Mutex<Packer<impl FrameSink>>,
) -> Result<Batch, BuildError> {
    let mut digests = vec![Digest::ZERO_BLOCK; buffer.len()];
    hash_blocks(buffer.iter().enumerate(), &mut digests);
    // What the packer holds now, it still holds when this batch reaches it.
    let held: Vec<bool> = {
        let packer = packer.lock();
        digests.iter().map(|digest| packer.holds(digest, for_profile)).collect()
    };
    let frames = buffer.iter().zip(held).map(|(block, held)| match held {
        true => Ok(None),
        false => compressor.frame(block).map(Some).map_err(BuildError::Pack),
    });
    digests.into_iter().zip(frames).map(|(digest, frame)| Ok((digest, frame?))).collect()
}

fn add(
    packer: &mut Packer<impl FrameSink>,
    blocks: Range<u64>,
    batch: Batch,
    to_profile: bool,
) -> io::Result<()> {
    blocks.zip(batch).try_for_each(|(block, (digest, frame))| {
        let frame = || frame.ok_or_else(|| io::Error::other("a frame was lost"));
        match to_profile {
            true => packer.add_to_profile(block, digest, frame),
            false => packer.add(block, digest, frame),
        }
    })
}

fn lost_worker<E>(_: E) -> BuildError {
    BuildError::Pack(io::Error::other("a worker thread ended early"))
}
