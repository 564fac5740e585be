//! Checks the blocks of a job on the disk, and replaces the wrong ones from the first source that has them.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::{Duration, Instant};

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Block, Digest, FANOUT, Slots, hash_blocks};

use super::fetcher::Urgency;
use super::job::Job;
use super::machine::Repairer;
use super::source::{BlockSource, OriginSource, Supply, WantedBlock};
use crate::protocol::{Request, Scope};
use crate::{BlockBuffer, read_blocks};

/// Runs of wrong blocks in one span. A few holes are only what a guest has not read yet.
const SCATTERED_DAMAGE: usize = 3;
const SCATTERED_HOLES: usize = 10;
/// For blocks ahead of a guest that are not in the page cache, and so cannot be judged yet.
const MAX_LOOKS: u8 = 4;
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(5);

impl Repairer {
    /// Deals with each block that the job has not looked for yet. True if none is left to wait for.
    pub(super) fn find_blocks(&mut self, now: Instant, job: &mut Job) -> Result<bool, String> {
        let leaf = job.leaf();
        let (readable, digests) = self.look_at_own(job.span, job.unseen);
        // The attempt has them read in. A boot profile has its own way to try again.
        let is_cold = readable != job.unseen && job.urgency() == Urgency::Ahead;
        if is_cold && job.fetching.is_empty() && job.looks < MAX_LOOKS {
            job.looks += 1;
            self.looking_again.push_back((now + LOOK_AGAIN_AFTER, job.requester));
            return Ok(false);
        }
        let is_right = |slot: &usize| digests[*slot] == leaf.hashes.get(*slot);
        let wrong = job.unseen & !readable.iter().filter(is_right).collect::<Slots>();
        if job.urgency() != Urgency::Profile && self.is_scattered(job, wrong, leaf.index.stored()) {
            self.fetcher.note_scattered_damage(now);
        }
        let mut has_room = false;
        for slot in job.unseen.iter() {
            let digest = leaf.hashes.get(slot);
            let block = job.block(slot);
            let found = readable.contains(slot).then_some(digests[slot]);
            if found == Some(digest) {
                job.hand_over(slot, &room_for_span(&mut self.scratch)[slot]);
                job.unseen.remove(slot);
                continue;
            }
            let location = leaf.index.get(slot).map(|child| child.location);
            let wanted = self.store.look_up(block, digest, location);
            let is_for_later = match job.scope() {
                Scope::Ahead => found.is_none() || location.is_none(),
                Scope::Remote => {
                    self.store.sources.iter().any(|it| it.is_expected_to_have(&wanted))
                }
                Scope::All => false,
            };
            if is_for_later {
                job.left += 1;
                job.unseen.remove(slot);
                continue;
            }
            self.journal.note_damage();
            if let Some(copy) = self.store.borrow(&wanted) {
                self.traffic.copied_blocks += 1;
                job.unseen.remove(slot);
                job.stored(slot, &copy, Ok(()));
                continue;
            }
            // Only a guest's own read has use for a block that cannot be stored.
            if location.is_some() && !matches!(job.request, Request::Blocks { .. }) && !has_room {
                let disk = &self.store.own.disk;
                disk.check_room(block * BLOCK_BYTES, BLOCK_BYTES).map_err(|why| why.to_string())?;
                has_room = true;
            }
            let supply = self.supply(now, job, &wanted)?;
            if let Supply::NotReady = supply {
                return Ok(false);
            }
            job.unseen.remove(slot);
            if let Some(old) = found {
                self.save(block, old, slot);
            }
            match supply {
                Supply::Zeros => self.store_zeros(job, slot),
                Supply::Copy(copy) => {
                    self.traffic.copied_blocks += 1;
                    let written = self.write(block, &digest, &copy);
                    job.stored(slot, &copy, written);
                }
                Supply::Fetching => job.fetching.insert(slot),
                Supply::Unavailable(reason) => job.lose(slot, reason)?,
                Supply::Absent | Supply::NotReady => {
                    job.lose(slot, "no source has it".to_owned())?
                }
            }
        }
        Ok(job.fetching.is_empty())
    }

    /// Whether sound blocks lie between the `wrong` ones of a span, in many places.
    fn is_scattered(&self, job: &Job, wrong: Slots, stored: Slots) -> bool {
        let runs = (wrong | !stored).runs().map(Slots::range);
        let mut firsts = runs.filter_map(|run| (run & wrong & stored).first()).peekable();
        let Some(offset) = firsts.peek().map(|slot| job.block(*slot) * BLOCK_BYTES) else {
            return false;
        };
        match firsts.count() {
            ..SCATTERED_DAMAGE => false,
            SCATTERED_DAMAGE..SCATTERED_HOLES => {
                self.store.own.disk.is_allocated(offset, BLOCK_BYTES)
            }
            SCATTERED_HOLES.. => true,
        }
    }

    /// What the first source that knows the block says.
    fn supply(
        &mut self,
        now: Instant,
        job: &mut Job,
        wanted: &WantedBlock,
    ) -> Result<Supply, String> {
        let mut origins =
            OriginSource { now, job, fetcher: &mut self.fetcher, nodes: &mut self.nodes };
        let local =
            self.store.sources.iter_mut().map(|source| &mut **source as &mut dyn BlockSource);
        let mut answers = local.chain([&mut origins as _]).map(|source| source.supply(wanted));
        answers.find(|answer| !matches!(answer, Ok(Supply::Absent))).unwrap_or(Ok(Supply::Absent))
    }

    /// Puts a verified block on the disk, or failing that in the cache.
    pub(super) fn write(&mut self, block: u64, digest: &Digest, content: &Block) -> io::Result<()> {
        let own = &self.store.own;
        let offset = block * BLOCK_BYTES;
        let written = own.disk.write(&content[..self.length_of(block)], offset);
        if written.is_ok() || own.cache.write(content, offset).is_ok() {
            self.store.note_settled(digest, block);
        }
        written
    }

    /// Puts back verified blocks, by their numbers, that the disk has lost.
    pub fn restore(&mut self, now: Instant, blocks: &[(u64, Block)]) -> io::Result<()> {
        self.work_for(now, Urgency::Background);
        self.journal.note_damage();
        blocks.iter().try_for_each(|(block, content)| {
            self.write(*block, &Digest::of(content), content)?;
            self.traffic.copied_blocks += 1;
            Ok(())
        })
    }

    /// Notes what the disk holds and what it lacks.
    pub(super) fn survey(&mut self, job: &Job, wrong: Slots, stray: Slots) {
        let leaf = job.leaf();
        for slot in leaf.index.stored().iter() {
            if wrong.contains(slot) {
                self.needed.insert(&leaf.hashes.get(slot));
            } else {
                self.store.note_sound(&leaf.hashes.get(slot), job.block(slot));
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
        let blocks = &*room_for_span(&mut self.scratch);
        let mut digests = [Digest::ZERO_BLOCK; _];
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
        job.count(self.store.own.disk.zero(block * BLOCK_BYTES, self.length_of(block) as u64));
    }

    /// Reads these blocks of the disk into `scratch`, and returns those that could be read at
    /// once. A client has just read what it asks about, so a block that takes time is a bad one.
    fn read_own(&mut self, span: u64, slots: Slots) -> Slots {
        let disk = &self.store.own.disk;
        let blocks = room_for_span(&mut self.scratch);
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
