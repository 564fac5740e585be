//! Finds the blocks of a job's span on the host, and stores those that were wrong.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Block, Digest, FANOUT, Node, Slots, hash_blocks};

use super::machine::{Job, Repairer, Role};
use crate::protocol::{Request, Scope};
use crate::repairer::fetcher::{Content, Frame};
use crate::{BlockBuffer, read_blocks};

impl Job {
    fn leaf(&self) -> Arc<Node> {
        self.path.last().expect("a tree has at least one level").clone()
    }

    fn block(&self, slot: usize) -> u64 {
        self.span * FANOUT + slot as u64
    }

    fn scope(&self) -> Scope {
        if let Request::Repair { scope, .. } = self.request { scope } else { Scope::All }
    }

    /// Passes a right block on, if the client asked for its bytes.
    fn hand_over(&mut self, slot: usize, block: &Block) {
        if let Request::Blocks { slots, .. } = self.request {
            self.data.as_chunks_mut().0[slots.rank(slot)] = *block;
        }
    }

    /// Passes a verified block on, and counts whether the disk took it.
    pub(super) fn stored(&mut self, slot: usize, block: &Block, written: io::Result<()>) {
        self.hand_over(slot, block);
        count(self, written);
    }

    /// A block cannot be had. That ends a guest's read, but a repair goes on with the others.
    pub(super) fn lose(&mut self, slot: usize, reason: String) -> Result<(), String> {
        if let Request::Blocks { .. } = self.request {
            return Err(reason);
        }
        self.left += 1;
        let block = self.block(slot);
        self.failure.get_or_insert_with(|| format!("block {block} cannot be had: {reason}"));
        Ok(())
    }
}

impl Repairer {
    /// Deals with each block that the job has not looked for yet. True if none is left to wait for.
    pub(super) fn find_blocks(&mut self, now: Instant, job: &mut Job) -> Result<bool, String> {
        let leaf = job.leaf();
        let (readable, digests) = self.look_at_own(job.span, job.unseen);
        let mut has_room = false;
        for slot in job.unseen.iter() {
            let (digest, block) = (leaf.hashes.get(slot), job.block(slot));
            let found = readable.contains(slot).then_some(digests[slot]);
            if found == Some(digest) {
                job.hand_over(slot, &room_for_span(&mut self.scratch)[slot]);
                job.unseen.remove(slot);
                continue;
            }
            let child = leaf.index.get(slot);
            let places = child.map(|_| self.store.places(&digest)).unwrap_or_default();
            let is_local =
                child.is_none() || places.iter().any(|&place| place != self.store.own_place(block));
            let is_for_later = match job.scope() {
                Scope::Ahead => found.is_none() || child.is_none(),
                Scope::Remote => is_local,
                Scope::All => false,
            };
            if is_for_later {
                job.left += 1;
                job.unseen.remove(slot);
                continue;
            }
            self.journal.note_damage();
            // Only a guest's own read has use for a block that cannot be stored.
            if child.is_some() && !matches!(job.request, Request::Blocks { .. }) && !has_room {
                let disk = &self.store.own.disk;
                disk.check_room(block * BLOCK_BYTES, BLOCK_BYTES).map_err(|why| why.to_string())?;
                has_room = true;
            }
            let copy = self.store.copy(&digest, &places, block);
            if copy.is_none()
                && child.is_some()
                && let Some(dictionary) = self.nodes.missing_dictionary()
            {
                self.want(now, job, dictionary, Role::Blocked)?;
                return Ok(false);
            }
            job.unseen.remove(slot);
            if let Some(old) = found {
                self.save(block, old, slot);
            }
            match (child, copy) {
                (None, _) => self.store_zeros(job, slot),
                (Some(_), Some(copy)) => {
                    self.traffic.copied_blocks += 1;
                    let written = self.write(block, &digest, &copy);
                    job.stored(slot, &copy, written);
                }
                (Some(child), None) => {
                    let frame = Frame { location: child.location, content: Content::Block(digest) };
                    match self.want(now, job, frame, Role::Block(block)) {
                        Ok(()) => job.fetching.insert(slot),
                        Err(reason) => job.lose(slot, reason)?,
                    }
                }
            }
        }
        Ok(job.fetching.is_empty())
    }

    /// Puts a verified block on the disk, or failing that in the cache.
    pub(super) fn write(&mut self, block: u64, digest: &Digest, content: &Block) -> io::Result<()> {
        let (own, offset) = (&self.store.own, block * BLOCK_BYTES);
        let written = own.disk.write(&content[..self.length_of(block)], offset);
        if written.is_ok() || own.cache.write(content, offset).is_ok() {
            self.store.note_settled(digest, block);
        }
        written
    }

    /// Notes what the disk holds and what it lacks.
    pub(super) fn survey(&mut self, job: &Job, wrong: Slots, stray: Slots) {
        let leaf = job.leaf();
        for slot in leaf.index.stored().iter() {
            if wrong.contains(slot) {
                self.needed.insert(&leaf.hashes.get(slot));
            } else {
                self.store.note_settled(&leaf.hashes.get(slot), job.block(slot));
            }
        }
        let (readable, digests) = self.look_at_own(job.span, stray);
        for slot in readable.iter() {
            self.store.note_stray(&digests[slot], job.block(slot));
        }
    }

    /// Those of `slots` that [`Repairer::read_own`] could read, and their digests.
    fn look_at_own(&mut self, span: u64, slots: Slots) -> (Slots, [Digest; FANOUT as usize]) {
        let readable = self.read_own(span, slots);
        let (blocks, mut digests) = (&*room_for_span(&mut self.scratch), [Digest::ZERO_BLOCK; _]);
        hash_blocks(readable.iter().map(|slot| (slot, &blocks[slot])), &mut digests);
        (readable, digests)
    }

    /// Keeps what `scratch` has of a block that will be overwritten, if it may be needed elsewhere.
    fn save(&mut self, block: u64, mut old: Digest, slot: usize) {
        let content = &mut room_for_span(&mut self.scratch)[slot];
        // Where this image ends within a block, an older and longer one goes on.
        if self.nodes.geometry.size() < (block + 1) * BLOCK_BYTES
            && self.store.own.disk.read(content, block * BLOCK_BYTES).is_ok()
        {
            old = Digest::of_block(content);
        }
        if old != Digest::ZERO_BLOCK && self.needed.may_include(&old) {
            self.store.save(&old, block, content);
        }
    }

    fn store_zeros(&mut self, job: &mut Job, slot: usize) {
        let block = job.block(slot);
        self.traffic.zeroed_blocks += 1;
        count(job, self.store.own.disk.zero(block * BLOCK_BYTES, self.length_of(block) as u64));
    }

    /// Reads these blocks of the disk into `scratch`, and returns those that could be read at
    /// once. A client has just read what it asks about, so a block that takes time is a bad one.
    fn read_own(&mut self, span: u64, slots: Slots) -> Slots {
        let (disk, blocks) = (&self.store.own.disk, room_for_span(&mut self.scratch));
        let read = |buffer: &mut [u8], offset: u64| {
            if disk.next_data(offset) >= offset + buffer.len() as u64 {
                return Ok(0);
            }
            match disk.read_ready(buffer, offset) {
                Err(error) if error.kind() == ErrorKind::Unsupported => disk.read(buffer, offset),
                result => result,
            }
        };
        let mut read_run = |run: Range<usize>| {
            let first = span * FANOUT + run.start as u64;
            read_blocks(&self.nodes.geometry, first, &mut blocks[run], read).is_ok()
        };
        slots.runs().fold(Slots::NONE, |readable, run| {
            if read_run(run.clone()) {
                return readable | Slots::range(run);
            }
            readable | run.filter(|&slot| read_run(slot..slot + 1)).collect()
        })
    }

    /// The image's last block may be short.
    fn length_of(&self, block: u64) -> usize {
        (self.nodes.geometry.size() - block * BLOCK_BYTES).min(BLOCK_SIZE as u64) as usize
    }
}

fn room_for_span(scratch: &mut Option<BlockBuffer>) -> &mut [Block] {
    scratch.get_or_insert_with(|| BlockBuffer::new(FANOUT as usize))
}

fn count(job: &mut Job, written: io::Result<()>) {
    match written {
        Ok(()) => job.repaired += 1,
        Err(error) => {
            job.left += 1;
            job.unstored
                .get_or_insert_with(|| format!("a repaired block could not be stored: {error}"));
        }
    }
}
