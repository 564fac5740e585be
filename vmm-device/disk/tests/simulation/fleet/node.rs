//! One disk: its worker in the daemon, and its guest and its healer.
//!
//! Like a real worker, it runs only when a message, a timer or its waker tells it to.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;
use std::time::{Duration, Instant};

use rekindle_disk::healer::{Goal, Healer, HealerSettings, Step};
use rekindle_disk::overlay::Overlay;
use rekindle_disk::protocol::ClientMessage;
use rekindle_disk::repairer::{FetchFailure, FetchId, Repairer, Requester};
use rekindle_disk::verified::VerifiedDisk;
use rekindle_disk::*;
use rekindle_format::BLOCK_BYTES;

use super::network::Origin;
use super::store::Image;
use crate::release::Release;
use crate::wire::Wire;

const DRIVE: usize = 0;
const HEALER: usize = 1;

#[derive(Default)]
pub struct Bell(AtomicBool);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

struct Timed {
    began: Instant,
    request: Buffered,
}

impl IoRequest for Timed {
    fn op(&self) -> Op {
        self.request.op()
    }

    fn put(&mut self, at: u64, data: &[u8]) -> std::io::Result<()> {
        self.request.put(at, data)
    }

    fn get(&mut self, at: u64, data: &mut [u8]) -> std::io::Result<()> {
        self.request.get(at, data)
    }
}

pub struct Node {
    pub release: &'static Release,
    pub image: Image,
    pub repairer: Repairer,
    bell: Arc<Bell>,
    wake_at: Option<Instant>,
    wires: [Wire; 2],
    disk: Option<VerifiedDisk<Timed>>,
    healer: Option<Healer>,
    /// What the guest is yet to do, and how much of it at once.
    pub script: VecDeque<Op>,
    pub depth: usize,
    in_flight: usize,
    pub failures: Vec<String>,
    pub longest_wait: Duration,
    pub healed: Option<Result<(), String>>,
}

impl Node {
    pub fn new(
        release: &'static Release,
        image: Image,
        repairer: Repairer,
        bell: Arc<Bell>,
    ) -> Self {
        Self {
            release,
            image,
            repairer,
            bell,
            wake_at: None,
            wires: Default::default(),
            disk: None,
            healer: None,
            script: VecDeque::new(),
            depth: 1,
            in_flight: 0,
            failures: Vec::new(),
            longest_wait: Duration::ZERO,
            healed: None,
        }
    }

    pub fn start_guest(&mut self, overlay: Option<Overlay>, deadline: Duration) {
        let Release { geometry, stream, .. } = self.release;
        let disk =
            VerifiedDisk::new(geometry.clone(), stream.root_hash, self.files(), overlay, deadline);
        self.disk = Some(disk);
    }

    pub fn start_healer(&mut self, now: Instant, timeout: Option<Duration>) {
        let Release { geometry, stream, .. } = self.release;
        let settings = HealerSettings { rate: None, timeout };
        let files = self.files();
        self.repairer.disconnect(HEALER as u64);
        self.wires[HEALER] = Wire::default();
        self.healer =
            Some(Healer::new(now, geometry.clone(), stream.root_hash, files, Goal::Heal, settings));
        self.healed = None;
    }

    /// Has the guest read these blocks, `each` at a time.
    pub fn read(&mut self, blocks: impl IntoIterator<Item = u64>, each: u64) {
        let read = |block| Op::Read { offset: block * BLOCK_BYTES, len: each * BLOCK_BYTES };
        self.script.extend(blocks.into_iter().map(read));
    }

    pub fn is_guest_done(&self) -> bool {
        self.script.is_empty() && self.in_flight == 0
    }

    pub fn is_done(&self) -> bool {
        self.is_guest_done() && self.healer.is_none()
    }

    pub fn receive(&mut self, now: Instant, id: FetchId, bytes: &[u8]) {
        self.repairer.received(now, id, bytes);
        self.bell.wake_by_ref();
    }

    pub fn end(&mut self, now: Instant, id: FetchId, outcome: Result<(), FetchFailure>) {
        self.repairer.ended(now, id, outcome);
        self.bell.wake_by_ref();
    }

    pub fn step(&mut self, now: Instant, number: usize, origins: &mut [Origin]) {
        self.step_guest(now);
        self.step_healer(now);
        let has_mail = self.wires.iter().any(|wire| !wire.up.is_empty());
        if self.bell.0.swap(false, Relaxed) || has_mail || self.wake_at.is_some_and(|at| at <= now)
        {
            self.step_worker(now, number, origins);
        }
    }

    fn step_worker(&mut self, now: Instant, number: usize, origins: &mut [Origin]) {
        for (client, wire) in (0..).zip(&mut self.wires) {
            while let Some(outgoing) = wire.up.pop_front() {
                match outgoing {
                    ClientMessage::Request(request_id, repair_request) => {
                        self.repairer.submit(now, Requester { client, request_id }, repair_request)
                    }
                    ClientMessage::Cancel(request_id) => {
                        self.repairer.cancel(Requester { client, request_id })
                    }
                }
            }
        }
        self.repairer.tick(now);
        for (Requester { client, request_id }, response) in self.repairer.responses.drain(..) {
            self.wires[client as usize].down.push_back((request_id, response));
        }
        for id in self.repairer.cancelled.drain(..) {
            origins.iter_mut().for_each(|origin| origin.cancel(number, id));
        }
        while let Some(fetch) = self.repairer.next_fetch(now) {
            origins[fetch.origin].request(now, number, fetch);
        }
        self.wake_at = self.repairer.wake_at(now);
    }

    fn step_guest(&mut self, now: Instant) {
        let Some(disk) = &mut self.disk else { return };
        let mut done = Vec::new();
        while self.in_flight < self.depth
            && let Some(op) = self.script.pop_front()
        {
            let len = if let Op::Read { len, .. } | Op::Write { len, .. } = op { len } else { 0 };
            self.in_flight += 1;
            disk.submit(
                now,
                Timed { began: now, request: Buffered(op, vec![7; len as usize]) },
                &mut done,
            );
        }
        while !self.wires[DRIVE].down.is_empty() {
            if let Some((request_id, response)) = self.wires[DRIVE].receive() {
                disk.handle_response(now, request_id, response, &mut done);
            }
        }
        disk.tick(now, &mut done);
        self.wires[DRIVE].send(&mut disk.outbox);
        for (Timed { began, request: Buffered(op, data) }, outcome) in done {
            self.in_flight -= 1;
            self.longest_wait = self.longest_wait.max(now - began);
            match (op, outcome) {
                (_, Err(why)) => self.failures.push(why.to_string()),
                (Op::Read { offset, .. }, Ok(())) => {
                    let expected = (offset / BLOCK_BYTES..).map(|block| self.release.block(block));
                    assert!(
                        data.as_chunks().0.iter().zip(expected).all(|(got, right)| got == right)
                    );
                }
                _ => {}
            }
        }
    }

    fn step_healer(&mut self, now: Instant) {
        let Some(healer) = &mut self.healer else { return };
        while !self.wires[HEALER].down.is_empty() {
            if let Some((request_id, response)) = self.wires[HEALER].receive() {
                healer.handle_response(now, request_id, response);
            }
        }
        let mut step = Step::Again;
        while step == Step::Again {
            step = healer.step(now, self.in_flight > 0);
        }
        self.wires[HEALER].send(&mut healer.outbox);
        if let Step::Finished(outcome) = step {
            self.healer = None;
            self.healed = Some(outcome);
        }
    }

    fn files(&self) -> ImageFiles {
        ImageFiles { disk: self.image.disk.clone(), tree: self.image.tree.clone() }
    }
}
