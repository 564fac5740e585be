//! The disk file is overwritten, cut short, deleted or replaced while a guest reads it.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rekindle_e2e::{Fault, image};

use crate::fixture::*;

/// The guest has read every block before the fault, so nothing may be trusted for having been right.
fn survives(fault: impl Fn(&Path)) {
    let host = Host::mixed();
    for flags in [NO_HEALER, &["--read-only"]] {
        host.heal();
        let mut guest = host.guest(flags);
        guest.assert_reads(&host.bytes());
        fault(host.disk());
        guest.assert_reads(&host.bytes());
        guest.stop();
    }
    host.heal();
}

#[test]
fn overwritten() {
    survives(|disk| drop(image::damage(disk, 100, 2)));
}

#[test]
fn one_bit_flipped() {
    survives(|disk| {
        let flipped = fs::read(disk).unwrap()[BLOCK as usize - 1] ^ 1;
        let file = fs::File::options().write(true).open(disk).unwrap();
        file.write_all_at(&[flipped], BLOCK - 1).unwrap();
    });
}

#[test]
fn cut_short() {
    survives(|disk| set_len(disk, SIZE / 3));
}

#[test]
fn emptied() {
    survives(|disk| set_len(disk, 0));
}

#[test]
fn deleted() {
    survives(|disk| fs::remove_file(disk).unwrap());
}

#[test]
fn replaced_by_another_file() {
    for flags in [NO_HEALER, &["--read-only"]] {
        let host = Host::mixed();
        let other = noise(2 * SIZE, 2);
        let mut guest = host.guest(flags);
        guest.assert_reads(&host.bytes());
        fs::write(host.world.path("new"), &other).unwrap();
        fs::rename(host.world.path("new"), host.disk()).unwrap();
        guest.assert_reads(&host.bytes());
        guest.stop();
        assert!(fs::read(host.disk()).unwrap() == other, "it is not the host's to write");
    }
}

#[test]
fn damage_that_a_read_meets_wakes_the_healer() {
    let host = Host::noise();
    let mut guest = host.guest(&["--read-only"]);
    guest.wait_for_log("the disk is whole");
    set_len(host.disk(), 0);
    assert!(guest.block(500) == Ok(block_of(&host.bytes(), 500)));
    host.wait_until_whole();
}

#[test]
fn a_deleted_disk_is_healed_while_a_guest_still_has_it_open() {
    let mut host = Host::mixed();
    host.heal();
    let _daemon = host.start_daemon();
    let mut guest = host.guest(NO_HEALER);
    guest.assert_reads(&host.bytes());
    fs::remove_file(host.disk()).unwrap();
    host.heal();
    guest.assert_reads(&host.bytes());
}

#[test]
fn reads_are_right_while_something_keeps_writing_over_it() {
    let (host, done) = (Host::mixed(), AtomicBool::new(false));
    host.heal();
    let mut guest = host.guest(&["--read-only"]);
    let file = fs::File::options().write(true).open(host.disk()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut rng = fastrand::Rng::with_seed(1);
            while !done.load(Ordering::Relaxed) {
                match rng.u16(..500) {
                    0 => file.set_len(rng.u64(..SIZE)).unwrap(),
                    seed => file.write_all_at(&noise(9000, seed.into()), rng.u64(..SIZE)).unwrap(),
                }
                thread::yield_now();
            }
        });
        let reader = scope.spawn(|| (0..10).for_each(|_| guest.assert_reads(&host.bytes())));
        let outcome = reader.join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    guest.stop();
    host.heal();
}

#[test]
fn a_sound_disk_starts_with_the_origin_down() {
    let host = Host::mixed();
    host.heal();
    for fault in [Fault::Away, Fault::Stall] {
        host.proxy.set(fault);
        host.guest(&["--read-only"]).assert_reads(&host.bytes());
    }
}

#[test]
fn a_disk_in_use_is_refused_to_another_release() {
    let mut host = Host::noise();
    host.heal();
    let (mut guest, old) = (host.guest(NO_HEALER), host.bytes());
    host.update(&noise(SIZE, 2), &[]);
    host.command("heal").run().refuses(1, &["in use"]);
    assert!(fs::read(host.disk()).unwrap() == old);
    guest.assert_reads(&old);
    guest.stop();
    host.heal();
}
