//! Reads the disk file for many requests together, since 16 blocks hash about as fast as one.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::{Duration, Instant};

use rekindle_format::{BLOCK_BYTES, FANOUT};

use super::job::Job;
use super::{LocalRead, Member, ROUND_BLOCKS, VerifiedDisk};
use crate::protocol::RequestId;
use crate::{Completed, IoRequest, read_blocks};

/// Fewer are hashed in less time than it takes to hand them to another thread.
const WORTH_SHARING: usize = 16;
/// How long a read of the disk file gets before the daemon is asked as well.
const OVERLAP_AFTER: Duration = Duration::from_secs(1);
const OVERLAP_AFTER_DAMAGE: Duration = Duration::from_millis(50);

impl<R: IoRequest> VerifiedDisk<R> {
    /// Takes all that has been enqueued as far as it can go now.
    pub fn commit(&mut self, now: Instant, done: &mut Completed<R>) {
        let mut round = std::mem::take(&mut self.round);
        while !self.batch.is_empty() {
            let blocks = self.gather(now, &mut round);
            self.read_round(blocks, &mut round);
            for Member { request_id, mut job, blocks, read, served } in round.drain(..) {
                let is_slow = |error: io::Error| {
                    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Unsupported)
                        && self.files.disk.next_data(blocks.start * BLOCK_BYTES)
                            < blocks.end * BLOCK_BYTES
                };
                if read.is_err_and(is_slow) {
                    self.pool.note_wait();
                    self.read_elsewhere(now, request_id, job, blocks);
                    continue;
                }
                if served.is_ok() {
                    self.repair(request_id, &mut job);
                }
                self.proceed(now, request_id, job, served, done);
            }
        }
        self.round = round;
        self.start_flush(done);
    }

    /// Moves as many jobs into `round` as fit, and returns how many blocks they read.
    fn gather(&mut self, now: Instant, round: &mut Vec<Member<R>>) -> usize {
        let mut total = 0;
        while let Some((request_id, mut job)) =
            self.batch.pop_front_if(|(_, job)| total + job.needed_range().len() <= ROUND_BLOCKS)
        {
            let slots = job.needed_range();
            let base = job.span * FANOUT;
            let blocks = base + slots.start as u64..base + slots.end as u64;
            // Reads that hang count too, so a sound one never queues behind them.
            let has_helper = self.reads_elsewhere < self.shared_reads;
            if has_helper && slots.len() >= WORTH_SHARING && !self.batch.is_empty() {
                // It does not wait for the disk, so it is no stall.
                job.wait.since = None;
                self.read_elsewhere(now, request_id, job, blocks);
            } else {
                total += slots.len();
                round.push(Member { request_id, job, blocks, read: Ok(()), served: Ok(()) });
            }
        }
        total
    }

    /// Reads and hashes the round's blocks, and serves those that are right.
    fn read_round(&mut self, total: usize, round: &mut [Member<R>]) {
        let geometry = self.tree.geometry();
        let disk = &self.files.disk;
        // Each member has a result of its own.
        let _ = self.hashed.fill(total, |mut rest| {
            let mut ranges = [const { 0..0 }; ROUND_BLOCKS];
            for (range, Member { blocks, .. }) in ranges.iter_mut().zip(&*round) {
                *range = blocks.start * BLOCK_BYTES..blocks.end * BLOCK_BYTES;
            }
            let filled = disk.read_together(rest.as_flattened_mut(), &ranges[..round.len()]);
            for (at, member) in round.iter_mut().enumerate() {
                let own;
                (own, rest) = rest.split_at_mut(member.job.needed_range().len());
                // The image's last block may be short, whatever the file holds after it.
                if filled >> at & 1 == 1 && ranges[at].end <= geometry.size() {
                    continue;
                }
                let first = member.blocks.start;
                member.read = read_blocks(geometry, first, own, |to, at| disk.read_ready(to, at));
                if member.read.is_err() {
                    // Zeros are not hashed, and no job needs them.
                    own.as_flattened_mut().fill(0);
                }
            }
            Ok(())
        });
        let mut start = 0;
        for Member { job, served, .. } in round {
            let slots = job.needed_range();
            let own = self.hashed.iter().skip(start);
            start += slots.len();
            *served = (job.offer(slots.zip(own), self.overlay.as_mut()))
                .map(|count| self.stats.sources.disk.served(count));
        }
    }

    fn read_elsewhere(
        &mut self,
        now: Instant,
        request_id: RequestId,
        mut job: Job<R>,
        blocks: Range<u64>,
    ) {
        let delay =
            if self.stats.damaged_blocks > 0 { OVERLAP_AFTER_DAMAGE } else { OVERLAP_AFTER };
        job.wait.local = Some(job.needed_range());
        job.wait.overlap_at = Some(now + delay);
        self.reads_elsewhere += 1;
        self.local_reads.push(LocalRead { request_id, blocks });
        self.parked.insert(request_id, job);
    }
}
