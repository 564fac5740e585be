//! The origin stalls, goes away or lies while a guest reads.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rekindle_e2e::blk::{IoError, MAX_IN_FLIGHT};
use rekindle_e2e::{Fault, image, wait_until};

use crate::fixture::*;

/// A healed host, but for these blocks.
fn damaged_at(blocks: &[u64]) -> (Host, Vec<u8>) {
    let host = Host::noise();
    host.heal();
    image::damage_blocks(host.disk(), blocks, 2);
    let bytes = host.bytes();
    (host, bytes)
}

#[test]
fn a_stalled_fetch_delays_no_other_request() {
    let (host, bytes) = damaged_at(&[10, 700]);
    let mut guest = host.guest(&["--overlay", "overlay", "--heal", "off"]);
    host.proxy.set(Fault::StallAt(host.release.frame(10).unwrap()));
    let stalled = guest.ask_for(10);
    wait_until("the fetch to stall", LIMIT, || host.proxy.stalled() > 0);

    for block in [9, 11, 700] {
        assert!(guest.block(block) == Ok(block_of(&bytes, block)));
    }
    guest.write(20 * BLOCK + 512, &[7; 512]).unwrap();
    guest.flush().unwrap();
    assert!(!guest.is_finished(&stalled));
    host.proxy.set(Fault::None);
    assert!(guest.wait(stalled) == Ok(block_of(&bytes, 10)));
}

#[test]
fn one_fetch_serves_all_who_wait_for_a_block() {
    let (mut host, bytes) = damaged_at(&[10]);
    let _daemon = host.start_daemon();
    let mut guests = [(); 2].map(|()| host.guest(NO_HEALER));
    host.proxy.set(Fault::Stall);
    host.proxy.take_traffic();
    let reads = guests.each_mut().map(|guest| [(); MAX_IN_FLIGHT].map(|()| guest.ask_for(10)));
    sleep(QUIET);
    host.proxy.set(Fault::None);
    for (guest, reads) in guests.iter_mut().zip(reads) {
        assert!(
            reads.map(|read| guest.wait(read)).iter().all(|read| *read == Ok(block_of(&bytes, 10)))
        );
    }
    let traffic = host.proxy.traffic();
    assert!(traffic.down < 2 * BLOCK, "{traffic:?}");
}

#[test]
fn reads_wait_while_the_origin_is_away() {
    let outages = [Fault::Away, Fault::Status(503), Fault::Status(429), Fault::Cut];
    let (host, bytes) = damaged_at(&[100, 300, 500, 700]);
    for (fault, block) in outages.into_iter().zip((100..).step_by(200)) {
        let mut guest = host.guest(NO_HEALER);
        host.proxy.set(fault.clone());
        host.proxy.take_traffic();
        let (waiting, start) = (guest.ask_for(block), Instant::now());
        guest.wait_for_log("reads are waiting");
        sleep(QUIET);
        assert!(guest.block(0) == Ok(block_of(&bytes, 0)));
        assert!(!guest.is_finished(&waiting), "{fault:?}");
        let requests = host.proxy.traffic().requests;
        assert!(requests < 15 + 2 * start.elapsed().as_secs(), "{requests} under {fault:?}");
        host.proxy.set(Fault::None);
        assert!(guest.wait(waiting) == Ok(block_of(&bytes, block)), "{fault:?}");
    }
}

#[test]
fn a_read_fails_at_its_deadline_and_works_once_the_origin_is_back() {
    let (host, bytes) = damaged_at(&[100, 700]);
    let mut guest = host.guest(&[NO_HEALER, &["--deadline", "1s"]].concat());
    for (fault, block) in [(Fault::Away, 100), (Fault::Stall, 700)] {
        host.proxy.set(fault);
        let start = Instant::now();
        assert_eq!(guest.block(block), Err(IoError));
        assert!(start.elapsed() >= Duration::from_secs(1));
        host.proxy.set(Fault::None);
        wait_until("the block", LIMIT, || guest.block(block) == Ok(block_of(&bytes, block)));
    }
}

/// The client gives up long before the default deadline, so these errors do not wait for that.
#[test]
fn a_block_that_is_wrong_or_lacking_fails_promptly_with_few_requests() {
    let (host, bytes) = damaged_at(&[10]);
    for fault in [Fault::Lie(host.release.frame(10).unwrap()), Fault::Status(404)] {
        let mut guest = host.guest(NO_HEALER);
        host.proxy.set(fault);
        host.proxy.take_traffic();
        let start = Instant::now();
        for _ in 0..1000 {
            assert_eq!(guest.block(10), Err(IoError));
        }
        let allowed = 15 + 2 * start.elapsed().as_secs();
        let (traffic, log) = (host.proxy.traffic(), guest.blk.stderr());
        assert!(traffic.requests < allowed, "{traffic:?}");
        assert!((1..allowed).contains(&(log.lines().count() as u64)), "{log}");
        assert!(guest.block(11) == Ok(block_of(&bytes, 11)));
        host.proxy.set(Fault::None);
    }
}

#[test]
fn heal_repairs_all_but_the_block_that_the_origin_lies_about() {
    let host = Host::noise();
    host.proxy.set(Fault::Lie(host.release.frame(10).unwrap()));
    let output = host.command("heal").run().exits(1);
    assert!(output.stderr.contains("block 10 "), "{output}");
    assert_eq!(image::differences(host.disk(), &host.source), [10]);
    host.proxy.set(Fault::None);
    assert!(host.heal() < 2 * BLOCK);
}

#[test]
fn a_second_origin_makes_up_for_the_first() {
    let (host, bytes) = damaged_at(&[]);
    let lie = Fault::Lie(host.release.frame(10).unwrap());
    for fault in [lie, Fault::Away, Fault::Status(404), Fault::Status(500), Fault::Stall] {
        let mut guest = host.guest(&[NO_HEALER, &["--origin", &host.server.url]].concat());
        image::damage_blocks(host.disk(), &[10], 2);
        host.proxy.set(fault.clone());
        assert!(guest.block(10) == Ok(block_of(&bytes, 10)), "{fault:?}");
        host.proxy.set(Fault::None);
    }
}
