//! The policy for space.

use rekindle_disk::Op;
use rekindle_disk::space::{Rank, Store};

use super::network::Manner;
use super::*;
use crate::world::Tally;

const WRITE: u64 = 64 * KIB;

fn fast(seed: u64) -> Fleet {
    Fleet::new(seed, 100 * MIB, 1)
}

/// Heals a new disk, which then has `rank`.
fn add_whole(fleet: &mut Fleet, rank: Rank) -> usize {
    let number = fleet.add_heal();
    fleet.finish();
    fleet.assert_no_failure();
    *fleet.nodes[number].image.rank.lock().unwrap() = rank;
    number
}

/// Past the image, so that no write needs a block of it.
fn write(fleet: &mut Fleet, number: usize, bytes: u64) {
    let offsets = (SIZE..SIZE + bytes).step_by(WRITE as usize);
    fleet.nodes[number].depth = 8;
    fleet.nodes[number].script.extend(offsets.map(|offset| Op::Write { offset, len: WRITE }));
}

#[test]
fn an_image_reads_through_a_cache_of_a_quarter_of_its_size() {
    let mut fleet = fast(0);
    fleet.confine(1 << 40, Some(SIZE / 4));
    let now = fleet.now;
    let guest = fleet.add_guest();
    guest.read((0..BLOCKS).step_by(4), 4);
    guest.start_healer(now, None);
    fleet.run_until(|fleet| {
        assert!(fleet.file_system.used() <= SIZE / 4);
        fleet.nodes[0].is_done()
    });
    assert_eq!(fleet.nodes[0].failures.first(), None);
    assert!(fleet.nodes[0].healed.clone().unwrap().unwrap_err().contains("the cache is full"));
}

#[test]
fn a_heal_that_follows_a_guest_at_once_finds_its_room() {
    let mut fleet = fast(0);
    fleet.confine(1 << 40, Some(SIZE * 3 / 2));
    let guest = add_whole(&mut fleet, Rank::Running);
    let refused = fleet.add_heal();
    fleet.finish();
    assert!(fleet.nodes[refused].healed.clone().unwrap().unwrap_err().contains("cache is full"));

    for number in [guest, refused] {
        *fleet.nodes[number].image.rank.lock().unwrap() = Rank::Idle;
    }
    let next = fleet.add_heal();
    fleet.finish();
    assert_eq!(fleet.nodes[next].healed, Some(Ok(())));
}

#[test]
fn discards_past_the_image_are_free() {
    let mut fleet = fast(0);
    fleet.confine(16 * MIB, None);
    let guest = add_whole(&mut fleet, Rank::Running);
    fleet.make_writable(guest, 100 << 30);
    let before = fleet.file_system.taken();
    let discards = (1..100).map(|at| Op::Zero { offset: at << 30, len: 1 << 30 });
    fleet.nodes[guest].script.extend(discards);
    fleet.finish();
    fleet.assert_no_failure();
    assert_eq!(fleet.file_system.taken(), before);
}

/// A quiet guest and a retained release, amid neighbours that want all the space.
fn live(seed: u64) -> Tally {
    let mut rng = Rng::with_seed(seed);
    let mut fleet = fast(seed);
    let mut tally = Tally::new();
    let size = rng.u64(16..24) * MIB;
    let limit = rng.bool().then(|| rng.u64(7..16) * MIB);
    fleet.confine(size, limit);
    let quiet = add_whole(&mut fleet, Rank::Running);
    let retained = add_whole(&mut fleet, Rank::Retained);
    fleet.make_writable(quiet, 1 << 30);
    let idle = Vec::from_iter((0..rng.u8(..8)).map(|_| add_whole(&mut fleet, Rank::Idle)));

    let staged = Vec::from_iter((0..rng.u8(..8)).map(|_| fleet.add_heal()));
    let readers = Vec::from_iter((0..rng.u8(..4)).map(|_| {
        fleet.add_guest().read((0..BLOCKS).step_by(8), 8);
        fleet.nodes.len() - 1
    }));
    fleet.run_for(Duration::from_millis(rng.u64(..2000)));
    let writer = rng.bool().then(|| fleet.add_disk(Rank::Running));
    if let Some(writer) = writer {
        fleet.make_writable(writer, 1 << 30);
        write(&mut fleet, writer, 2 * size);
    }
    fleet.run_until(|fleet| {
        assert!(fleet.file_system.taken() <= size + MIB / 2, "the file system has overflowed");
        assert!(fleet.file_system.used() <= limit.unwrap_or(size), "the cache is over its limit");
        fleet.nodes.iter().all(|node| node.is_done())
    });

    fleet.origins[0].manner = Manner::Down;
    fleet.nodes[quiet].read((0..BLOCKS).step_by(32), 32);
    write(&mut fleet, quiet, 4 * WRITE);
    fleet.finish();
    for guest in readers.iter().chain([&quiet]) {
        assert_eq!(fleet.nodes[*guest].failures.first(), None);
    }
    assert_eq!(fleet.nodes[retained].image.disk.allocated(), SIZE);
    let mut count = |what, happened: bool| *tally.entry(what).or_default() += u64::from(happened);
    count("idle evicted", idle.iter().any(|&it| fleet.nodes[it].image.allocated() == 0));
    count("staging stopped", staged.iter().any(|&it| fleet.nodes[it].healed != Some(Ok(()))));
    if let Some(writer) = writer {
        count("writer stopped", !fleet.nodes[writer].failures.is_empty());
        assert!(idle.iter().all(|&it| fleet.nodes[it].image.allocated() == 0), "it outranks these");
    }

    // Once the neighbours have gone, a new release heals with nobody's help.
    fleet.origins[0].manner = Manner::Sound;
    fleet.file_system.overlays.lock().unwrap().truncate(1);
    for node in &fleet.nodes[retained + 1..] {
        *node.image.rank.lock().unwrap() = Rank::Idle;
    }
    let last = fleet.add_heal();
    fleet.finish();
    assert_eq!(fleet.nodes[last].healed, Some(Ok(())));
    tally
}

#[test]
fn no_neighbour_costs_a_guest_a_block_or_a_write() {
    crate::run_seeds("0..100", &["idle evicted", "staging stopped", "writer stopped"], live);
}

#[test]
fn readers_under_a_high_limit_leave_room_for_writes() {
    live(1407);
}
