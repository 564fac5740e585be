//! 200 rounds of `kill -9`, at random moments: of `heal`, of `blk` over a kept overlay, and of the
//! daemon under a guest.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rekindle_e2e::blk::Io;
use rekindle_e2e::{KIB, MIB, image};

use crate::fixture::*;
use crate::state_folder::files;

const HEAL_ROUNDS: u64 = 70;
const OVERLAY_ROUNDS: u64 = 70;
const DAEMON_ROUNDS: u64 = 60;

/// From a first start, a repair and an update in place, forward and back.
#[test]
fn of_heal() {
    let (mut host, mut rng) = (Host::mixed(), Rng::with_seed(1));
    let (first, mut moved) = (host.source.clone(), host.bytes());
    moved.rotate_left(100 * BLOCK as usize);
    moved.extend(noise(MIB + 1, 2));
    host.update(&moved, &[]);
    let versions = [("web:1", first), ("web:2", host.source.clone())];

    let start = Instant::now();
    host.heal();
    let (mut window, mut killed) = (start.elapsed(), 0);
    while killed < HEAL_ROUNDS {
        match rng.u8(..4) {
            0 => fs::remove_dir_all(&host.world.state).unwrap(),
            1 => fs::remove_file(host.disk()).unwrap(),
            _ => {}
        }
        if host.disk().exists() {
            image::damage(host.disk(), rng.u64(..50), rng.u64(..));
        }
        (host.image, host.source) = versions[rng.usize(..2)].clone();
        let mut heal = host.command("heal").spawn();
        sleep(window.mul_f64(rng.f64()));
        let output = heal.kill();
        // The window follows the time that a run takes, so that kills reach its very end.
        if output.status.signal().is_some() {
            (window, killed) = (window.mul_f64(1.05), killed + 1);
        } else {
            output.exits(0);
            window = window.mul_f64(0.8);
        }
        host.heal();
    }
    let left = files(&host.world.state);
    assert!(left.len() < 40, "kills leave litter: {left:#?}");
}

/// What each sector may hold after a kill: its last flushed content, or any written since.
#[derive(Default)]
struct Model(BTreeMap<u64, Vec<Vec<u8>>>);

impl Model {
    fn written(&mut self, offset: u64, data: &[u8]) {
        for (at, sector) in (offset..).step_by(512).zip(data.chunks(512)) {
            self.0.get_mut(&at).unwrap().push(sector.to_vec());
        }
    }

    fn flushed(&mut self) {
        self.0.values_mut().for_each(|contents| drop(contents.drain(..contents.len() - 1)));
    }

    fn found(&mut self, round: u64, offset: u64, data: &[u8]) {
        for (at, sector) in (offset..).step_by(512).zip(data.chunks(512)) {
            let allowed = self.0.insert(at, vec![sector.to_vec()]).unwrap();
            assert!(allowed.iter().any(|old| old == sector), "round {round}: byte {at} is wrong");
        }
    }
}

#[test]
fn of_blk_over_a_kept_overlay() {
    const AREA: u64 = 128 * KIB;
    let (host, mut rng, mut model) = (Host::mixed(), Rng::with_seed(2), Model::default());
    let (image, mut areas) = (host.bytes(), Vec::<u64>::new());
    let blk = || host.command("blk").args(["--overlay", "overlay", "--size", "4GiB"]);
    let socket = host.world.path("blk.sock");

    for round in 0..=OVERLAY_ROUNDS {
        if round % 5 == 0 {
            // Also while it starts, and so while it makes the overlay.
            let mut early = blk().flag("--socket", &socket).spawn();
            sleep(Duration::from_micros(rng.u64(..20_000)));
            assert!(early.kill().status.signal().is_some());
        }
        let mut guest = Guest::start(blk().flag("--socket", &socket), false);
        for &area in &areas {
            model.found(round, area, &guest.read(area, AREA as usize).unwrap());
        }
        if round == OVERLAY_ROUNDS {
            break;
        }

        // A new area needs new bits in the map: over the image, or in a part that has no map yet.
        let area = if round % 3 == 0 { round / 3 * AREA } else { round * 32 * MIB };
        for at in (area..area + AREA).step_by(512) {
            let sector = image.get(at as usize..at as usize + 512).unwrap_or(&[0; 512]);
            model.0.insert(at, vec![sector.to_vec()]);
        }
        areas.push(area);
        let mut change = |model: &mut Model| {
            let area = if rng.bool() { area } else { areas[rng.usize(..areas.len())] };
            let (offset, len) = (area + 512 * rng.u64(..200), 512 * rng.u64(1..40));
            let data =
                if rng.u8(..4) == 0 { vec![0; len as usize] } else { noise(len, rng.u64(..)) };
            model.written(offset, &data);
            (offset, data)
        };
        let submit = |guest: &mut Guest, (offset, data): (u64, Vec<u8>)| match data[..8] == [0; 8] {
            true => guest.submit(Io::WriteZeroes { offset, len: data.len() as u64 }),
            false => guest.submit(Io::Write { offset, data: &data }),
        };
        for _ in 0..8 {
            let pending = submit(&mut guest, change(&mut model));
            guest.wait(pending).unwrap();
        }
        if round % 4 != 3 {
            guest.flush().unwrap();
            model.flushed();
        }
        let last = Vec::from_iter((0..round % 9).map(|_| change(&mut model)));
        for change in last {
            let _in_flight = (submit(&mut guest, change), guest.submit(Io::Flush));
        }
        sleep(Duration::from_micros(rng.u64(..2000)));
        assert!(guest.blk.kill().status.signal().is_some());
    }
    host.heal();
}

#[test]
fn of_the_daemon_under_a_guest() {
    const READ: u64 = 128 * KIB;
    let (mut host, mut rng) = (Host::noise(), Rng::with_seed(3));
    let mut daemon = host.start_daemon();
    let (mut guest, bytes) = (host.guest(&["--read-only"]), host.bytes());
    guest.assert_reads(&bytes);

    for _ in 0..DAEMON_ROUNDS {
        // The first read's worth of the disk stays sound.
        let wrong = Vec::from_iter((0..200).map(|_| rng.u64(READ / BLOCK..SIZE / BLOCK)));
        image::damage_blocks(host.disk(), &wrong, rng.u64(..));
        let read = |offset| (offset, guest.submit(Io::Read { offset, len: READ as usize }));
        let reads = Vec::from_iter((READ..SIZE).step_by(READ as usize).map(read));
        sleep(Duration::from_micros(rng.u64(..10_000)));
        assert!(daemon.kill().status.signal().is_some());

        guest.assert_reads(&bytes[..READ as usize]);
        daemon = host.start_daemon();
        for (offset, pending) in reads {
            assert!(guest.wait(pending).unwrap() == bytes[offset as usize..][..READ as usize]);
        }
    }
    host.wait_until_whole();
}
