//! One seed's life: an older release is healed, a storm hits the next one while a guest works on
//! it, and then the weather clears and every promise is checked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rekindle_disk::healer::{Goal, Healer, HealerSettings, Step};
use rekindle_disk::overlay::{Binding, Overlay};
use rekindle_disk::protocol::{ClientMessage, MAX_BLOCKS_PER_REQUEST, Response};
use rekindle_disk::repairer::{Fetch, FetchFailure, Repairer, Requester};
use rekindle_disk::verified::{LocalRead, OverlayIo, OverlayResult, VerifiedDisk};
use rekindle_disk::*;
use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE};

use crate::file::{Faults, File, Machine};
use crate::guest::{Guest, GuestRequest};
use crate::host::Files;
use crate::release::{Release, busy_block};
use crate::wire::Wire;

/// How often each thing happened.
pub type Tally = BTreeMap<&'static str, u64>;

pub const MUST_HAPPEN: [&str; 15] = [
    "damage",
    "daemon killed",
    "all killed",
    "power lost",
    "lie",
    "cut",
    "stall",
    "request failed",
    "request overtook another",
    "slow local read",
    "slow overlay",
    "reply in parts",
    "reply broken off",
    "update in place",
    "frugality checked",
];

const DRIVE: usize = 0;
const HEALER: usize = 1;
const TIMEOUT: Duration = Duration::from_secs(600);

/// Each kind of fault is on for some seeds and off for others, so that none hides another.
#[derive(Clone, Copy, Default)]
struct Weather {
    damage: bool,
    crashes: bool,
    lies: bool,
    outages: bool,
    bad_state: bool,
    bad_overlay: bool,
    cold: bool,
    offline: bool,
}

pub struct World {
    rng: Rng,
    now: Instant,
    weather: Weather,
    machine: Arc<Mutex<Machine>>,
    release: Release,
    files: Files,
    overlay: Arc<File>,
    repairer: Repairer,
    disk: Option<VerifiedDisk<GuestRequest>>,
    healer: Option<Healer>,
    healed: bool,
    wires: [Wire; 2],
    /// Each with the time before which it does not end.
    fetches: Vec<(Instant, Fetch)>,
    local_reads: Vec<LocalRead>,
    overlay_io: Vec<OverlayIo>,
    overlay_results: Vec<OverlayResult>,
    guest: Guest,
    newest_finished: u64,
    tally: Tally,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let machine = Arc::new(Mutex::new(Machine { rng: rng.fork(), fuse: None }));
        let (release, files) = (Release::random(&mut rng), Files::new(&machine));
        Self {
            repairer: files.start_repairer(&release, seed),
            overlay: File::new(&machine),
            now: Instant::now(),
            weather: Weather::default(),
            disk: None,
            healer: None,
            healed: false,
            wires: Default::default(),
            fetches: Vec::new(),
            local_reads: Vec::new(),
            overlay_io: Vec::new(),
            overlay_results: Vec::new(),
            guest: Guest::default(),
            newest_finished: 0,
            tally: Tally::new(),
            rng,
            machine,
            release,
            files,
        }
    }

    pub fn live(mut self) -> Tally {
        let mut new_contents = self.release.contents().len();
        if self.rng.bool() {
            new_contents = self.update();
        }
        self.make_overlay();
        let mut on = || self.rng.u8(..5) < 2;
        let storm = Weather {
            damage: on(),
            crashes: on(),
            lies: on(),
            outages: on(),
            bad_state: on(),
            bad_overlay: on(),
            cold: on(),
            offline: false,
        };
        self.set_weather(storm);
        for _ in 0..self.rng.u32(200..1500) {
            self.disturb();
            self.step();
        }
        // Requests that are under way may still fail of what has happened.
        self.with_disk(|disk, now, done| disk.commit(now, done));
        self.run_until(|world| world.guest.in_flight() == 0);
        self.machine.lock().unwrap().fuse = None;

        self.set_weather(Weather::default());
        if storm.lies || storm.bad_overlay || storm.bad_state || storm.damage {
            self.crash(false);
        }
        self.heal();
        if !(storm.damage
            || storm.crashes
            || storm.lies
            || storm.bad_state
            || storm.cold
            || storm.bad_overlay)
        {
            self.count("frugality checked");
            let fetched = self.repairer.traffic().fetched_blocks as usize;
            assert!(
                fetched <= new_contents,
                "{fetched} blocks fetched for {new_contents} new ones"
            );
        }
        self.check_offline();
        self.tally
    }

    /// Heals the first release and goes on to a second. Returns how many of its contents are new.
    fn update(&mut self) -> usize {
        self.heal();
        let (in_place, next) = (self.rng.bool(), Release::random(&mut self.rng));
        let new_contents = next.contents().difference(&self.release.contents()).count();
        self.count(if in_place { "update in place" } else { "update beside" });
        (self.files, self.release) = (self.files.next(&self.machine, in_place), next);
        self.restart_daemon();
        new_contents
    }

    fn make_overlay(&mut self) {
        let (root_hash, image_size) = (self.release.stream.root_hash, self.release.stream.size);
        let binding = Binding {
            root_hash,
            image_size,
            name: "os".parse().unwrap(),
            version: 1,
            release: None,
        };
        let size = image_size + self.rng.choice([0, 0, 700, 20 * BLOCK_BYTES]).unwrap();
        Overlay::create(self.overlay.clone(), binding, size, [1; 16], true).unwrap();
        self.start_disk();
    }

    /// After a power loss, and with no origin, the disk is the image and every read is served at once.
    fn check_offline(&mut self) {
        self.crash(true);
        self.set_weather(Weather { offline: true, ..Weather::default() });
        assert_eq!(self.files.disk.size().unwrap(), self.release.stream.size);
        let pages = self.files.disk.pages();
        for at in pages.keys().chain(self.release.blocks.keys()) {
            let page = pages.get(at).map_or(&[0; BLOCK_SIZE], |page| page);
            assert!(page == self.release.block(*at), "block {at} of a healed disk is wrong");
        }
        let blocks: BTreeSet<_> =
            self.guest.written_blocks().chain(self.release.blocks.keys().copied()).collect();
        for offset in blocks.into_iter().map(|block| block * BLOCK_BYTES) {
            let len = BLOCK_BYTES.min(self.disk().size() - offset);
            self.submit(Op::Read { offset, len });
            self.with_disk(|disk, now, done| disk.commit(now, done));
            assert_eq!(self.guest.in_flight(), 0, "a read of a healed disk had to wait");
        }
    }

    fn heal(&mut self) {
        self.start_healer(Goal::Heal);
        self.run_until(|world| world.healer.is_none());
        assert!(self.healed, "healing failed in fair weather");
    }

    fn run_until(&mut self, is_over: impl Fn(&Self) -> bool) {
        for _ in 0..200_000 {
            if is_over(self) {
                return;
            }
            self.step();
        }
        panic!("it hangs");
    }

    fn set_weather(&mut self, weather: Weather) {
        self.weather = weather;
        let faults = |errors: bool| Faults {
            errors: 3 * u8::from(errors),
            cold: 30 * u8::from(weather.cold),
        };
        self.files.all().iter().for_each(|file| file.set_faults(faults(weather.bad_state)));
        self.overlay.set_faults(faults(weather.bad_overlay));
    }

    /// What the guest, the operator and fate do.
    fn disturb(&mut self) {
        match self.rng.u32(..400) {
            0..50 if self.guest.in_flight() < 6 => {
                let op = self.random_op();
                self.submit(op);
            }
            50..56 if self.weather.damage => {
                self.count("damage");
                let elsewhere = busy_block(&mut self.rng, self.release.geometry.blocks());
                let file = self.rng.choice(self.files.all()).filter(|_| self.rng.bool());
                file.unwrap_or(&self.files.disk).damage(&mut self.rng, elsewhere);
            }
            56 if self.weather.crashes => {
                self.count("daemon killed");
                self.restart_daemon();
            }
            57..60 if self.weather.crashes => {
                self.machine.lock().unwrap().fuse.get_or_insert(self.rng.u32(1..30));
            }
            60..62 => self.start_healer(Goal::Resume),
            _ => {}
        }
    }

    fn random_op(&mut self) -> Op {
        let size = self.disk().size();
        let block = busy_block(&mut self.rng, size.div_ceil(BLOCK_BYTES));
        let unit = if self.rng.bool() { 512 } else { BLOCK_BYTES };
        let mut offset = block * BLOCK_BYTES + self.rng.u64(..BLOCK_BYTES) / unit * unit;
        if self.rng.u8(..3) == 0 {
            offset = self.guest.last_end();
        }
        let offset = offset.min(size - 512);
        let most = if self.rng.u8(..12) == 0 { 40 } else { 4 };
        let len = (self.rng.u64(1..=most) * unit).min(size - offset);
        match self.rng.u8(..12) {
            0..7 => Op::Read { offset, len },
            7..10 => Op::Write { offset, len },
            10 => Op::Zero { offset, len },
            _ => Op::Flush,
        }
    }

    fn submit(&mut self, op: Op) {
        let request = self.guest.start(op);
        // What is only enqueued shares a batch with whatever comes next.
        let (is_batched, shared_reads) = (self.rng.bool(), self.rng.usize(..3));
        self.with_disk(|disk, now, done| {
            disk.shared_reads = shared_reads;
            match is_batched {
                true => disk.enqueue(now, request, done),
                false => disk.submit(now, request, done),
            }
        });
    }

    /// Lets one part of the system, chosen at random, do one thing.
    fn step(&mut self) {
        let client = self.rng.usize(..2);
        match self.rng.u8(..13) {
            0..3 => match self.wires[client].up.pop_front() {
                Some(ClientMessage::Request(request_id, repair_request)) => {
                    self.repairer.submit(
                        self.now,
                        Requester { client: client as u64, request_id },
                        repair_request,
                    );
                }
                Some(ClientMessage::Cancel(request_id)) => {
                    self.repairer.cancel(Requester { client: client as u64, request_id })
                }
                None => {}
            },
            3..6 => self.deliver(client),
            6 | 7 => self.end_a_fetch(),
            8 | 9 => self.step_healer(),
            11 if self.overlay_io.len() + self.overlay_results.len() > 0 => {
                self.advance_overlay_io()
            }
            10 if !self.local_reads.is_empty() => self.end_a_local_read(),
            _ => {
                self.now += Duration::from_millis(self.rng.u64(..200));
                self.repairer.tick(self.now);
                if self.rng.u8(..4) == 0 {
                    self.repairer.rest();
                }
                if self.disk.is_some() {
                    self.with_disk(|disk, now, done| disk.tick(now, done));
                }
            }
        }
        for (Requester { client, request_id }, response) in self.repairer.responses.drain(..) {
            self.wires[client as usize].down.push_back((request_id, response));
        }
        for id in self.repairer.cancelled.drain(..) {
            self.fetches.retain(|(_, fetch)| fetch.id != id);
        }
        while let Some(fetch) = self.repairer.next_fetch(self.now) {
            let stalls = self.weather.outages && self.rng.u8(..8) == 0;
            self.fetches.push((self.now + Duration::from_secs(if stalls { 10 } else { 0 }), fetch));
            *self.tally.entry("stall").or_default() += u64::from(stalls);
        }
        if self.machine.lock().unwrap().is_dead() {
            let loses_power = self.rng.bool();
            self.count(if loses_power { "power lost" } else { "all killed" });
            self.crash(loses_power);
        }
    }

    fn deliver(&mut self, client: usize) {
        let Some((request_id, mut response)) = self.wires[client].receive() else { return };
        if let Response::Data(data) = &mut response
            && self.weather.lies
            && self.rng.u8(..20) == 0
        {
            spoil(&mut self.rng, data);
        }
        match &mut self.healer {
            _ if client == DRIVE => self
                .with_disk(|disk, now, done| disk.handle_response(now, request_id, response, done)),
            Some(healer) => healer.handle_response(self.now, request_id, response),
            None => {}
        }
    }

    fn step_healer(&mut self) {
        let Some(healer) = &mut self.healer else { return };
        let step = healer.step(self.now, self.guest.in_flight() > 0);
        self.wires[HEALER].send(&mut healer.outbox);
        if let Step::Finished(outcome) = step {
            (self.healer, self.healed) = (None, outcome.is_ok());
        }
    }

    fn end_a_fetch(&mut self) {
        let due = (0..self.fetches.len()).filter(|&at| self.fetches[at].0 <= self.now);
        let Some(at) = self.rng.choice(due.collect::<Vec<_>>()) else { return };
        let (_, mut fetch) = self.fetches.swap_remove(at);
        let mut bytes = self.release.files[&fetch.pack]
            [fetch.range.start as usize..fetch.range.end as usize]
            .to_vec();
        let mut failure = None;
        match self.rng.u8(..12) {
            0..3 if self.weather.lies => {
                self.count("lie");
                spoil(&mut self.rng, &mut bytes);
            }
            3 if self.weather.lies => {
                self.count("cut");
                bytes.truncate(self.rng.usize(..bytes.len()));
            }
            4 if self.weather.lies => {
                bytes.clear();
                failure = Some(FetchFailure::Refused { reason: "404".to_owned() })
            }
            chance if self.weather.offline || self.weather.outages && chance > 8 => {
                let retry_after = self.rng.bool().then(|| Duration::from_secs(1));
                failure = Some(FetchFailure::Unreachable { reason: "503".to_owned(), retry_after });
                bytes.truncate(if self.weather.offline {
                    0
                } else {
                    self.rng.usize(..bytes.len())
                });
                *self.tally.entry("reply broken off").or_default() += u64::from(!bytes.is_empty());
            }
            5..8 if bytes.len() > 1 => {
                self.count("reply in parts");
                bytes.truncate(self.rng.usize(1..bytes.len()));
                fetch.range.start += bytes.len() as u64;
                self.repairer.received(self.now, fetch.id, &bytes);
                return self.fetches.push((self.now, fetch));
            }
            _ => {}
        }
        self.repairer.received(self.now, fetch.id, &bytes);
        self.repairer.ended(self.now, fetch.id, failure.map_or(Ok(()), Err));
    }

    /// The drive goes on between the making of a read or a flush, and the news of it.
    fn advance_overlay_io(&mut self) {
        self.count("slow overlay");
        let at = self.rng.usize(..self.overlay_io.len() + self.overlay_results.len());
        match at.checked_sub(self.overlay_io.len()) {
            None => self.overlay_results.push(self.overlay_io.swap_remove(at).run()),
            Some(at) => {
                let result = self.overlay_results.swap_remove(at);
                self.with_disk(|disk, now, done| disk.overlay_result(now, result, done));
            }
        }
    }

    fn end_a_local_read(&mut self) {
        self.count("slow local read");
        let LocalRead { request_id, blocks } =
            self.local_reads.swap_remove(self.rng.usize(..self.local_reads.len()));
        let (mut data, disk) =
            (HashedBlocks::with_capacity(MAX_BLOCKS_PER_REQUEST), &self.files.disk);
        let _ = data.fill((blocks.end - blocks.start) as usize, |data| {
            read_blocks(&self.release.geometry, blocks.start, data, |to, at| disk.read(to, at))
        });
        self.with_disk(|disk, now, done| disk.local_result(now, request_id, Some(&data), done));
    }

    fn with_disk(
        &mut self,
        act: impl FnOnce(&mut VerifiedDisk<GuestRequest>, Instant, &mut Completed<GuestRequest>),
    ) {
        let (disk, mut done) = (self.disk.as_mut().unwrap(), Vec::new());
        act(disk, self.now, &mut done);
        self.wires[DRIVE].send(&mut disk.outbox);
        self.local_reads.append(&mut disk.local_reads);
        self.overlay_io.append(&mut disk.overlay_io);
        if self.machine.lock().unwrap().is_dead() {
            return;
        }
        for (request, result) in done {
            match &result {
                Ok(()) if request.id < self.newest_finished => {
                    self.count("request overtook another")
                }
                Ok(()) => {}
                Err(DiskError::Unavailable { .. }) if self.weather.lies => {
                    self.count("request failed")
                }
                Err(DiskError::Storage(_)) if self.weather.bad_overlay => {
                    self.count("request failed")
                }
                Err(error) => panic!("{:?} failed for no reason: {error}", request.op),
            }
            self.newest_finished = self.newest_finished.max(request.id);
            self.guest.finish(&request, result.is_ok(), &self.release);
        }
    }

    fn crash(&mut self, loses_power: bool) {
        self.machine.lock().unwrap().fuse = Some(0);
        (self.disk, self.healer, self.wires) = (None, None, Default::default());
        self.machine.lock().unwrap().fuse = None;
        self.local_reads.clear();
        self.overlay_io.clear();
        self.overlay_results.clear();
        self.guest.crash();
        if loses_power {
            self.files.all().into_iter().chain([&self.overlay]).for_each(|file| file.lose_power());
        }
        self.restart_daemon();
        self.start_disk();
    }

    fn restart_daemon(&mut self) {
        let fuse = self.machine.lock().unwrap().fuse.take();
        self.repairer = self.files.start_repairer(&self.release, self.rng.u64(..));
        self.machine.lock().unwrap().fuse = fuse;
        self.fetches.clear();
        self.wires.iter_mut().for_each(Wire::reconnect);
    }

    fn start_disk(&mut self) {
        self.overlay.set_faults(Faults::default());
        let overlay =
            Overlay::open(self.overlay.clone()).expect("an overlay opens after any crash");
        self.set_weather(self.weather);
        let (geometry, root_hash) = (self.release.geometry.clone(), self.release.stream.root_hash);
        self.disk = Some(VerifiedDisk::new(
            geometry,
            root_hash,
            self.files.for_client(),
            Some(overlay),
            TIMEOUT,
        ));
    }

    fn start_healer(&mut self, goal: Goal) {
        self.repairer.disconnect(HEALER as u64);
        self.wires[HEALER] = Wire::default();
        let settings = HealerSettings { rate: self.rng.bool().then_some(1 << 20), timeout: None };
        let (geometry, root_hash) = (self.release.geometry.clone(), self.release.stream.root_hash);
        self.healer = Some(Healer::new(
            self.now,
            geometry,
            root_hash,
            self.files.for_client(),
            goal,
            settings,
        ));
    }

    fn disk(&self) -> &VerifiedDisk<GuestRequest> {
        self.disk.as_ref().unwrap()
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }
}

fn spoil(rng: &mut Rng, bytes: &mut [u8]) {
    if let Some(byte) = rng.choice(bytes) {
        *byte ^= 1 << rng.u8(..8);
    }
}
