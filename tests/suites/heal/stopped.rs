//! A process that is stopped, or slow, while it holds a lock.

use std::fs::File;

use rekindle_e2e::wait_until;
use rustix::process::Signal;

use crate::fixture::*;
use crate::mounts::{Tmpfs, privately};

#[test]
fn the_floors_lock_stalls_nobody_and_no_raise_is_lost() {
    let mut host = Host::mixed();
    host.heal();
    let lock = File::open(&host.world.state).unwrap();
    lock.lock().unwrap();

    host.update(&noise(SIZE, 2), &["--min-version", "2"]);
    host.disk = None;
    host.heal();
    let heal_the_first = |host: &Host| host.world.host("heal", "web:1", &host.proxy.url).run();
    heal_the_first(&host).refuses(4, &["floor of 2"]);

    let daemon = host.start_daemon();
    host.operate("status").ok();
    host.guest(NO_HEALER).assert_reads(&host.bytes());
    drop(daemon);
    drop(lock);
    for _ in 0..2 {
        heal_the_first(&host).refuses(4, &["floor of 2"]);
    }
}

#[test]
fn on_a_full_disk_a_raise_waits_for_the_lock() {
    privately(|| {
        let mut host = Host::mixed();
        let tmpfs = Tmpfs::mount(host.world.path("tmpfs"), SIZE);
        host.world.state = tmpfs.0.join("state");
        host.heal();
        host.update(&host.bytes(), &["--min-version", "2"]);
        host.world.host("check", "web", &host.proxy.url).run();
        tmpfs.fill();
        let lock = File::open(&host.world.state).unwrap();
        lock.lock().unwrap();
        let mut heal = host.command("heal").spawn();
        std::thread::sleep(4 * QUIET);
        drop(lock);
        heal.wait();
        host.world.host("heal", "web:1", &host.proxy.url).run().refuses(4, &["floor of 2"]);
    });
}

#[test]
fn heal_ends_behind_a_healer_that_is_slow_or_stopped() {
    for is_stopped in [false, true] {
        let host = Host::noise();
        let mut guest = host.guest(&["--read-only", "--heal-rate", "1KiB"]);
        wait_until("the first repair", LIMIT, || allocated(host.disk()) > 0);
        if is_stopped {
            guest.blk.signal(Signal::STOP);
        }
        host.heal();
        guest.blk.signal(Signal::CONT);
        guest.assert_reads(&host.bytes());
    }
}

#[test]
fn another_drives_healer_takes_over_from_a_stopped_one() {
    let host = Host::noise();
    let mut first = host.guest(&["--read-only", "--heal-rate", "1KiB"]);
    wait_until("the first repair", LIMIT, || allocated(host.disk()) > 0);
    first.blk.signal(Signal::STOP);
    let _second = host.guest(&["--read-only"]);
    host.wait_until_whole();
}
