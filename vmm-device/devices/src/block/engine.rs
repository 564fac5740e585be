//! Moves requests from the rings to the disk, and outcomes back.
//!
//! Nothing here waits. [`Engine::turn`] does a bounded amount of work, so that whoever runs it
//! gets to look at its other events however fast the guest submits.

use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use rekindle_disk::{Completed, Op, Throttle};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;

use super::request::{self, BlockRequest, ParsedRequest, RequestError};
use super::{BlockDisk, Cache, Counters, DiskProperties, Settings};
use crate::limiter::{Limiter, Limits};
use crate::queue::{Broken, Chain, Ring};
use crate::virtio::{GuestRam, Interrupt, has_feature};

/// Over all rings. Further requests stay in the guest's memory until there is room.
const MAX_IN_FLIGHT: usize = 2048;

/// A ring's turn ends after this many requests or bytes, and the driver hears of what is done.
const TURN_REQUESTS: usize = 16;
const TURN_BYTES: u64 = 512 << 10;

pub struct Engine {
    disk: BlockDisk,
    properties: DiskProperties,
    name: String,
    memory: Arc<GuestRam>,
    write_through: bool,
    /// By queue index, up to the highest that has been started.
    rings: Vec<Option<Ring>>,
    /// Requests that the disk holds.
    in_flight: usize,
    done: Completed<BlockRequest>,
    /// Chains of finished requests, so that a new request allocates nothing.
    spare: Vec<Chain>,
    counters: Arc<Counters>,
    throttle: Throttle,
    limiter: Limiter,
    /// No request is started before this.
    held_until: Option<Instant>,
}

impl Engine {
    pub fn new(disk: BlockDisk, settings: &Settings, queues: u16) -> Self {
        Self {
            properties: DiskProperties::new(disk.size(), disk.read_only(), settings, queues),
            disk,
            name: settings.serial.clone(),
            memory: Arc::default(),
            write_through: settings.cache == Cache::Writeback,
            rings: Vec::new(),
            in_flight: 0,
            done: Vec::new(),
            spare: Vec::new(),
            counters: Arc::default(),
            throttle: Throttle::default(),
            limiter: Limiter::default(),
            held_until: None,
        }
    }

    pub fn properties(&self) -> &DiskProperties {
        &self.properties
    }

    pub fn counters(&self) -> Arc<Counters> {
        self.counters.clone()
    }

    /// While this is readable, call [`Engine::poll_disk`].
    pub fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        self.disk.wake_fd()
    }

    /// Takes note of the features that the driver accepted.
    pub fn set_features(&mut self, features: u64) {
        self.write_through =
            self.properties.cache == Cache::Writeback && !has_feature(features, VIRTIO_BLK_F_FLUSH);
    }

    /// Changes the rates that `limits` names.
    pub fn set_limits(&mut self, limits: Limits) {
        self.limiter.update(limits);
        self.held_until = None;
    }

    /// While the rate limiter holds requests back, the time for the next [`Engine::turn`].
    pub fn held_until(&self) -> Option<Instant> {
        self.held_until
    }

    /// Unfinished requests start again on `disk`, which is read-only if the old one was.
    pub fn replace_disk(&mut self, disk: BlockDisk) {
        self.abandon();
        self.rings.iter_mut().flatten().for_each(Ring::retry_all);
        self.properties.capacity = disk.size();
        self.disk = disk;
        self.counters.update_count.add(1);
    }

    pub(super) fn disk(&mut self) -> &mut BlockDisk {
        &mut self.disk
    }

    pub(super) fn rings(&mut self) -> impl Iterator<Item = &mut Ring> {
        self.rings.iter_mut().flatten()
    }

    /// Requests in flight keep the memory that they were parsed in.
    pub fn set_memory(&mut self, memory: Arc<GuestRam>) {
        self.memory = memory;
    }

    /// Serves `ring` as queue `index`, which is below the number given to [`Engine::new`].
    pub fn start(&mut self, index: usize, ring: Ring) {
        self.stop(index);
        self.rings.resize_with(self.rings.len().max(index + 1), || None);
        self.rings[index] = Some(ring);
    }

    /// Stops a queue without waiting for the disk, which may itself be waiting for an origin.
    /// The ring knows which requests are unfinished, and their memory is not touched again.
    pub fn stop(&mut self, index: usize) -> Option<Ring> {
        let ring = self.rings.get_mut(index)?.take()?;
        if !ring.unfinished().is_empty() {
            // A disk can only drop all of its requests, so the other rings start theirs again.
            self.abandon();
            self.rings.iter_mut().flatten().for_each(Ring::retry_all);
        }
        Some(ring)
    }

    /// Forgets the driver, its requests and its memory.
    pub fn reset(&mut self) {
        self.abandon();
        self.rings.clear();
        self.memory = Arc::default();
    }

    fn abandon(&mut self) {
        self.disk.abandon();
        self.done.clear();
        self.in_flight = 0;
    }

    /// The driver has notified queue `index`.
    pub fn kick(&mut self, index: usize) {
        if let Some(Some(ring)) = self.rings.get_mut(index) {
            self.counters.queue_event_count.add(1);
            ring.kick();
        }
    }

    /// Whether [`Engine::turn`] has something to do without a new event.
    pub fn has_work(&self) -> bool {
        self.in_flight < MAX_IN_FLIGHT && self.rings.iter().flatten().any(Ring::has_work)
    }

    /// Lets each ring start a few requests.
    pub fn turn(&mut self, interrupt: &dyn Interrupt) {
        let served = (0..self.rings.len()).try_for_each(|index| self.serve(index));
        self.disk.commit(&mut self.done);
        let served = served.and_then(|()| self.finish_done());
        self.report(served, interrupt);
    }

    /// Collects the requests that the disk has finished in the meantime.
    pub fn poll_disk(&mut self, interrupt: &dyn Interrupt) {
        self.disk.poll(&mut self.done);
        let finished = self.finish_done();
        self.report(finished, interrupt);
    }

    fn serve(&mut self, queue: usize) -> Result<(), Broken> {
        let mut bytes = 0;
        for _ in 0..TURN_REQUESTS {
            let Some(ring) = &mut self.rings[queue] else { break };
            if bytes >= TURN_BYTES || self.in_flight >= MAX_IN_FLIGHT {
                break;
            }
            let began = Instant::now();
            let was_held = self.held_until.is_some();
            self.held_until = self.limiter.blocked_until(began).filter(|_| ring.has_work());
            if self.held_until.is_some() {
                self.counters.rate_limiter_throttled_events.add((!was_held).into());
                break;
            }
            let Some(head) = ring.take(&self.memory)? else { break };
            let mut chain = self.spare.pop().unwrap_or_default();
            let loaded = ring.load(&self.memory, head, &mut chain);
            if let Err(error) = loaded.and_then(|()| chain.check_status()) {
                // There is no telling where the status is, so the chain goes back untouched.
                ring.give_back(&self.memory, head, 0)?;
                self.spare.push(chain);
                self.counters.invalid_reqs_count.add(1);
                self.warn("a request was refused", error);
                continue;
            }
            match request::parse(&chain, &self.memory, &self.properties) {
                Ok(ParsedRequest::ForDisk(op)) => {
                    bytes += match op {
                        Op::Read { len, .. } | Op::Write { len, .. } | Op::Zero { len, .. } => len,
                        Op::Flush => TURN_BYTES,
                    };
                    self.limiter.charge(match op {
                        Op::Read { len, .. } | Op::Write { len, .. } => len,
                        Op::Zero { .. } | Op::Flush => 0,
                    });
                    let memory = self.memory.clone();
                    let request =
                        BlockRequest { memory, chain, queue, head, op, flushing: false, began };
                    self.in_flight += 1;
                    self.disk.enqueue(request, &mut self.done);
                    self.finish_done()?;
                }
                Ok(ParsedRequest::Answered(written)) => {
                    self.finish(queue, head, chain, Ok(written))?
                }
                Err(failure) => self.finish(queue, head, chain, Err(failure))?,
            }
        }
        Ok(())
    }

    fn finish_done(&mut self) -> Result<(), Broken> {
        while let Some((mut request, outcome)) = self.done.pop() {
            let changed = matches!(request.op, Op::Write { .. } | Op::Zero { .. });
            if self.write_through && changed && outcome.is_ok() && !request.flushing {
                request.flushing = true;
                self.disk.submit(request, &mut self.done);
                continue;
            }
            self.in_flight -= 1;
            let outcome = outcome.map(|()| self.count(&request)).map_err(RequestError::Disk);
            self.finish(request.queue, request.head, request.chain, outcome)?;
        }
        Ok(())
    }

    /// Counts a success, and returns how many bytes it put in the guest's memory.
    fn count(&self, request: &BlockRequest) -> u64 {
        match request.op {
            Op::Read { len, .. } => {
                self.counters.read_count.add(1);
                self.counters.read_bytes.add(len);
                self.counters.read_agg.record(request.began.elapsed());
                return len;
            }
            Op::Write { len, .. } => {
                self.counters.write_count.add(1);
                self.counters.write_bytes.add(len);
                self.counters.write_agg.record(request.began.elapsed());
            }
            Op::Zero { .. } => self.counters.write_count.add(1),
            Op::Flush => self.counters.flush_count.add(1),
        }
        0
    }

    fn finish(
        &mut self,
        queue: usize,
        head: u16,
        chain: Chain,
        outcome: Result<u64, RequestError>,
    ) -> Result<(), Broken> {
        let len = request::answer(&chain, &self.memory, &outcome);
        self.spare.push(chain);
        match outcome {
            Ok(_) => {}
            Err(RequestError::Disk(error)) => {
                self.counters.execute_fails.add(1);
                self.warn("the guest gets an I/O error", error);
            }
            Err(failure) => {
                self.counters.invalid_reqs_count.add(1);
                self.warn("a request was refused", failure);
            }
        }
        self.rings[queue].as_mut().map_or(Ok(()), |ring| ring.give_back(&self.memory, head, len))
    }

    /// Interrupts the driver for the rings that have grown, and halts if one is broken.
    fn report(&mut self, mut outcome: Result<(), Broken>, interrupt: &dyn Interrupt) {
        for (index, ring) in self.rings.iter_mut().enumerate() {
            match ring.as_mut().map(|ring| ring.wants_interrupt(&self.memory)) {
                Some(Ok(true)) => interrupt.queue_used(index),
                Some(Err(broken)) => outcome = Err(broken),
                Some(Ok(false)) | None => {}
            }
        }
        if let Err(broken) = outcome {
            self.abandon();
            self.rings.iter_mut().flatten().for_each(Ring::halt);
            self.counters.invalid_reqs_count.add(1);
            self.warn("the driver broke its queue, and must reset the device", broken);
            interrupt.needs_reset();
        }
    }

    fn warn(&mut self, what: &str, cause: impl Display) {
        if self.throttle.admit(Instant::now()) {
            tracing::warn!("drive {}: {what}: {cause}", self.name);
        }
    }
}
