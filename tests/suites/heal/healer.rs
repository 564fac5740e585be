//! The background healer's settings and habits.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rekindle_e2e::{Fault, KIB, MIB, image, wait_until};

use crate::fixture::*;

#[test]
fn on_it_makes_the_disk_whole_and_lets_go_of_the_origin() {
    let host = Host::mixed();
    let guest = host.guest(&["--read-only"]);
    guest.wait_for_log("the disk is whole");
    host.assert_whole();
    wait_until("no connections", LIMIT, || host.proxy.open_connections() == 0);
    host.proxy.take_traffic();
    sleep(QUIET);
    assert_eq!(host.proxy.traffic().requests, 0);
}

#[test]
fn off_or_delayed_a_short_lived_guest_pulls_only_what_it_reads() {
    for flags in [NO_HEALER, &["--read-only", "--heal", "delayed", "--heal-delay", "1h"]] {
        let host = Host::noise();
        let mut guest = host.guest(flags);
        assert!(guest.block(300) == Ok(block_of(&host.bytes(), 300)));
        sleep(QUIET);
        let traffic = host.proxy.traffic();
        assert!(traffic.down < 256 * KIB, "{traffic:?}");
    }
}

#[test]
fn delayed_it_starts_after_its_delay() {
    let (host, start) = (Host::noise(), Instant::now());
    let _guest = host.guest(&["--read-only", "--heal", "delayed", "--heal-delay", "1s"]);
    host.wait_until_whole();
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn its_rate_limit_holds_it_back_but_not_the_guest() {
    let (host, start) = (Host::noise(), Instant::now());
    let guest = host.guest(&["--read-only", "--heal-rate", "2MiB"]);
    host.wait_until_whole();
    assert!(start.elapsed() >= Duration::from_millis(1500));
    guest.stop();

    // At this rate the disk would take over an hour.
    set_len(host.disk(), 0);
    host.guest(&["--read-only", "--heal-rate", "1KiB"]).assert_reads(&host.bytes());
}

#[test]
fn a_scrub_finds_damage_that_nobody_reads() {
    let host = Host::mixed();
    let guest = host.guest(&["--read-only", "--scrub", "200ms"]);
    guest.wait_for_log("the disk is whole");
    for seed in 2..4 {
        image::damage(host.disk(), 5, seed);
        host.wait_until_whole();
    }
}

#[test]
fn after_a_restart_it_fetches_only_the_rest() {
    let host = Host::noise();
    let first = host.guest(&["--read-only", "--heal-rate", "1MiB"]);
    wait_until("half of the disk", LIMIT, || allocated(host.disk()) >= SIZE / 2);
    drop(first);
    let missing = image::differences(host.disk(), &host.source).len() as u64 * BLOCK;
    wait_until("no connections", LIMIT, || host.proxy.open_connections() == 0);
    host.proxy.take_traffic();
    let _second = host.guest(&["--read-only"]);
    host.wait_until_whole();
    let traffic = host.proxy.traffic();
    assert!(traffic.down < missing + 32 * KIB, "{traffic:?} for {missing}");
}

#[test]
fn it_waits_out_an_outage() {
    let host = Host::noise();
    host.proxy.set(Fault::StallAt(host.release.frame(500).unwrap()));
    let _guest = host.guest(&["--read-only"]);
    wait_until("the fetch to stall", LIMIT, || host.proxy.stalled() > 0);
    host.proxy.set(Fault::Away);
    sleep(QUIET);
    host.proxy.set(Fault::None);
    host.wait_until_whole();
}

#[test]
fn it_fetches_what_only_the_origin_has_before_it_copies() {
    let mut host = Host::noise();
    host.heal();
    host.update(&[host.bytes(), noise(BLOCK, 2)].concat(), &[]);
    host.disk = Some(host.world.path("new"));
    host.proxy.set(Fault::StallAt(host.release.frame(SIZE / BLOCK).unwrap()));
    let _guest = host.guest(&["--read-only"]);
    wait_until("the fetch to stall", LIMIT, || host.proxy.stalled() > 0);
    assert!(allocated(host.disk()) < MIB);
    host.proxy.set(Fault::None);
    host.wait_until_whole();
}

#[test]
fn a_shared_lock_on_the_disk_is_not_taken_for_another_healer() {
    let mut host = Host::noise();
    host.disk = Some(host.world.path("shared"));
    let disk = std::fs::File::create(host.disk()).unwrap();
    disk.lock_shared().unwrap();
    let _guest = host.guest(&["--read-only"]);
    host.wait_until_whole();
}

#[test]
fn one_runs_for_each_disk_and_another_takes_over_when_it_dies() {
    let host = Host::noise();
    let slow = host.guest(&["--read-only", "--heal-rate", "1KiB"]);
    wait_until("the first repair", LIMIT, || allocated(host.disk()) > 0);
    let _standby = host.guest(&["--read-only"]);
    sleep(QUIET);
    assert!(allocated(host.disk()) < SIZE / 2);
    drop(slow);
    host.wait_until_whole();
}
