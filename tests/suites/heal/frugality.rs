//! What the host holds already, or can tell to be zeros, is not fetched.

use std::fs;

use rekindle_e2e::{GIB, KIB, MIB, image};

use crate::fixture::*;

/// More than a small image's manifest, tree, index and HTTP headers come to.
const OVERHEAD: u64 = 100 * KIB;
const NEW: u64 = 64 * KIB;

#[track_caller]
fn assert_fetched(fetched: u64, content: u64) {
    assert!((content..content + OVERHEAD).contains(&fetched), "{fetched} bytes for {content}");
}

/// Every block of `old` at another place, and a little new content.
fn rearranged(old: &[u8], seed: u64) -> Vec<u8> {
    let new = noise(NEW, seed);
    let mut blocks = Vec::from_iter(old.chunks(BLOCK as usize).chain(new.chunks(BLOCK as usize)));
    fastrand::Rng::with_seed(seed).shuffle(&mut blocks);
    blocks.concat()
}

#[test]
fn zeros_cost_no_fetch_and_stay_holes() {
    let data = [0..NEW, 31 * MIB..31 * MIB + NEW];
    let host = Host::publishing(|path| image::sparse(path, 64 * MIB, data, 1));
    assert_fetched(host.heal(), 2 * NEW);
    assert!(allocated(host.disk()) < 4 * NEW);

    image::damage_blocks(host.disk(), &Vec::from_iter(100..1100), 2);
    assert!(host.heal() < BLOCK);
    assert!(allocated(host.disk()) < 4 * NEW, "the damage is a hole again");
}

#[test]
fn equal_blocks_are_fetched_once_and_mend_each_other() {
    let host = Host::publishing(|path| fs::write(path, noise(MIB, 1).repeat(4)).unwrap());
    assert_fetched(host.heal(), MIB);
    for quarter in 0..4 {
        image::damage_blocks(host.disk(), &Vec::from_iter(quarter * 256..quarter * 256 + 256), 2);
        assert_fetched(host.heal(), 0);
    }
}

#[test]
fn an_update_in_place_fetches_only_new_content() {
    let mut host = Host::noise();
    assert_fetched(host.heal(), SIZE);
    host.update(&rearranged(&host.bytes(), 2), &[]);
    assert_fetched(host.heal(), NEW);

    // What is kept lies past the new end.
    host.update(&host.bytes()[3 * MIB as usize..], &[]);
    assert_fetched(host.heal(), 0);
}

#[test]
fn an_update_in_place_needs_no_memory_of_the_old_release() {
    let mut host = Host::noise();
    image::copy(&host.source, host.disk());
    host.update(&rearranged(&host.bytes(), 2), &[]);
    assert_fetched(host.heal(), NEW);
}

#[test]
fn an_update_in_place_under_a_guest_fetches_only_new_content() {
    let mut host = Host::noise();
    host.heal();
    host.update(&rearranged(&host.bytes(), 2), &[]);
    host.guest(NO_HEALER).assert_reads(&host.bytes());
    assert_fetched(host.proxy.traffic().down, NEW);
}

#[test]
fn an_update_into_a_new_file_fetches_only_new_content() {
    for named in [true, false] {
        let mut host = Host::noise();
        host.disk.take_if(|_| !named);
        host.heal();
        host.update(&rearranged(&host.bytes(), 2), &[]);
        host.disk = named.then(|| host.world.path("new"));
        assert_fetched(host.heal(), NEW);
    }
}

#[test]
fn another_image_shares_blocks_only_within_its_trust_domain() {
    let mut host = Host::noise();
    host.heal();
    host.world.publish(&host.source, "twin");
    (host.image, host.disk) = ("twin", Some(host.world.path("twin")));
    assert_fetched(host.heal(), 0);

    let world = &mut host.world;
    (world.key, world.public_key) = (world.path("tenant"), world.path("tenant.pub"));
    world.rekindle("keygen").arg(&world.key).ok();
    world.publish(&host.source, "stranger");
    (host.image, host.disk) = ("stranger", Some(host.world.path("stranger")));
    assert_fetched(host.heal(), SIZE);
}

#[test]
fn the_first_read_of_a_huge_image_fetches_little() {
    let data = (0..2000).map(|part| part * 50 * MIB..part * 50 * MIB + BLOCK);
    let host = Host::publishing(|path| image::sparse(path, 100 * GIB, data, 1));
    host.guest(NO_HEALER).block(0).unwrap();
    let traffic = host.proxy.traffic();
    assert!(traffic.bytes() <= 256 * KIB && traffic.requests <= 8, "{traffic:?}");
}

#[test]
fn sequential_reads_are_fetched_ahead() {
    let host = Host::noise();
    let (mut guest, bytes) = (host.guest(NO_HEALER), host.bytes());
    for block in 0..SIZE / BLOCK {
        assert!(guest.block(block) == Ok(block_of(&bytes, block)));
    }
    let traffic = host.proxy.traffic();
    assert!(traffic.requests < SIZE / BLOCK / 8, "{traffic:?}");
    assert_fetched(traffic.down, SIZE);
}
