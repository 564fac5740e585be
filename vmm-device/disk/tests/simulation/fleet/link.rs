//! The policy for the link. Times here are simulated, so they are exact.

use std::time::Duration;

use rekindle_disk::congestion::Budget;
use rekindle_disk::space::Rank;

use super::network::{Manner, Origin};
use super::*;
use crate::world::Tally;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn six_guests_on_a_slow_link_waste_nothing() {
    for has_healers in [false, true] {
        let mut fleet = Fleet::new(0, 128 * KIB, 50);
        for _ in 0..6 {
            let now = fleet.now;
            let guest = fleet.add_guest();
            guest.depth = 8;
            guest.read((0..BLOCKS).step_by(32), 32);
            if has_healers {
                guest.start_healer(now, None);
            }
        }
        let took = fleet.finish();
        fleet.assert_no_failure();
        assert!(fleet.origins[0].sent < 6 * SIZE * 102 / 100, "{}", fleet.origins[0].sent);
        assert!(took < 102 * SECOND, "the link was idle: {took:?}");
    }
}

#[test]
fn many_heals_on_one_link_keep_all_that_is_sent_and_none_gives_up() {
    for rate in [1220 * KIB, 64 * KIB] {
        let mut fleet = Fleet::new(0, rate, 50);
        (0..24).for_each(|_| _ = fleet.add_heal());
        let took = fleet.finish();
        fleet.assert_no_failure();
        assert!(fleet.origins[0].sent < 24 * SIZE * 102 / 100, "{}", fleet.origins[0].sent);
        assert!(took.as_secs() < 24 * SIZE / rate * 11 / 10, "the link was idle: {took:?}");
    }
}

#[test]
fn a_far_and_fast_link_is_filled() {
    let mut fleet = Fleet::new(0, 100 * MIB, 100);
    (0..24).for_each(|_| _ = fleet.add_heal());
    let took = fleet.finish();
    assert!(took < 2 * SECOND, "{took:?}");
}

#[test]
fn a_guest_goes_ahead_of_the_healers_and_they_still_finish() {
    let mut fleet = Fleet::new(0, 32 * KIB, 50);
    fleet.add_guest();
    (0..4).for_each(|_| _ = fleet.add_heal());
    fleet.run_for(30 * SECOND);
    fleet.nodes[0].read((0..100).map(|at| at * 37 % BLOCKS), 1);
    let took = fleet.run_until(|fleet| fleet.nodes[0].is_guest_done());
    // Alone it would take 17 s, and with a fifth of the link over a minute.
    assert!(took < 24 * SECOND, "{took:?}");
    assert!(fleet.nodes[0].longest_wait < 3 * SECOND, "{:?}", fleet.nodes[0].longest_wait);

    // This guest never lets the link rest: what it has read is damaged again.
    fleet.nodes[0].depth = 16;
    fleet.run_until(|fleet| {
        if fleet.nodes[0].script.is_empty() {
            fleet.nodes[0].image.disk.zero(0, SIZE).unwrap();
            fleet.nodes[0].read((0..BLOCKS).map(|at| at * 37 % BLOCKS), 1);
        }
        fleet.nodes[1..].iter().all(|node| node.is_done())
    });
    fleet.assert_no_failure();
}

#[test]
fn healing_ends_under_a_low_budget_and_keeps_to_it() {
    let mut fleet = Fleet::new(0, 100 * MIB, 50);
    fleet.budget = Budget::new(Some(4 * KIB));
    (0..24).for_each(|_| _ = fleet.add_heal());
    fleet.run_for(600 * SECOND);
    fleet.assert_no_failure();
    let sent = fleet.origins[0].sent;
    assert!((590 * 4 * KIB..600 * 4 * KIB + 24 * 9 * KIB).contains(&sent), "{sent}");
}

#[test]
fn a_link_that_cuts_each_reply_within_a_block_gets_there() {
    let mut fleet = Fleet::new(0, MIB, 10);
    fleet.origins[0].manner = Manner::Cutting(1400);
    fleet.add_guest().read([0, 300], 1);
    fleet.finish();
    fleet.assert_no_failure();
    assert!(fleet.origins[0].sent < 8 * 4 * KIB, "{}", fleet.origins[0].sent);
}

#[test]
fn an_origin_that_drips_gives_way_to_the_next_or_meets_the_deadline() {
    for rate in [10, 1000, 8000] {
        let mut fleet = Fleet::new(0, rate, 10);
        fleet.origins.push(Origin::new(MIB, Duration::from_millis(50)));
        fleet.add_guest().read((0..BLOCKS).step_by(32), 32);
        let took = fleet.finish();
        fleet.assert_no_failure();
        assert!(took < 12 * SECOND, "{took:?} at {rate}");
    }

    let mut fleet = Fleet::new(0, 10, 10);
    let heal = fleet.add_heal();
    let guest = fleet.add_disk(Rank::Running);
    fleet.nodes[guest].start_guest(None, 5 * SECOND);
    fleet.nodes[guest].read([0], 1);
    assert!(fleet.finish() < COMMAND_DEADLINE + SECOND);
    assert!(fleet.nodes[guest].failures[0].contains("gave up after 5s"));
    assert!(fleet.nodes[heal].healed.clone().unwrap().unwrap_err().contains("gave up after 30s"));
}

#[test]
fn a_short_refusal_fails_no_read_and_is_not_hammered() {
    for manner in [Manner::Refusing, Manner::Portal, Manner::Down] {
        for guests in [1, 6, 24] {
            let mut fleet = Fleet::new(0, 100 * MIB, 1);
            (0..guests).for_each(|_| fleet.add_guest().read((0..BLOCKS).step_by(128), 1));
            fleet.finish();
            fleet.run_for(5 * SECOND);
            fleet.origins[0].manner = manner;
            fleet.origins[0].requests = 0;
            for guest in &mut fleet.nodes {
                guest.depth = 64;
                guest.read((1..BLOCKS).step_by(4), 1);
                guest.start_healer(fleet.now, None);
            }
            fleet.run_for(3 * SECOND);
            let requests = fleet.origins[0].requests;
            assert!(requests < 150, "{requests} requests from {guests} under {manner:?}");
            fleet.origins[0].manner = Manner::Sound;
            let took = fleet.run_until(|fleet| fleet.nodes.iter().all(|it| it.is_guest_done()));
            assert!(took < 6 * SECOND, "{took:?} for {guests} after {manner:?}");
            assert!(fleet.nodes.iter().all(|guest| guest.failures.is_empty()));
        }
    }
}

#[test]
fn a_lasting_refusal_fails_the_read_long_before_its_deadline() {
    let mut fleet = Fleet::new(0, MIB, 1);
    fleet.origins[0].manner = Manner::Refusing;
    fleet.add_guest().read([0, 0, 0], 1);
    let took = fleet.finish();
    assert!((15..20).contains(&took.as_secs()), "{took:?}");
    assert_eq!(fleet.nodes[0].failures.len(), 3);
    assert!(fleet.origins[0].requests < 20);
}

/// The link's rate changes, and the origin has spells of every manner.
fn live(seed: u64) -> Tally {
    let mut rng = Rng::with_seed(seed);
    let rate = |rng: &mut Rng| (32 * KIB) << rng.u8(..10);
    let mut fleet = Fleet::new(seed, rate(&mut rng), rng.u64(..300));
    if rng.bool() {
        fleet.origins.push(Origin::new(rate(&mut rng), Duration::from_millis(rng.u64(..300))));
    }
    fleet.budget = Budget::new(rng.bool().then(|| rate(&mut rng)));
    for _ in 0..rng.usize(1..6) {
        let now = fleet.now;
        let guest = fleet.add_guest();
        guest.depth = rng.usize(1..32);
        let each = rng.u64(1..32);
        guest.read(Vec::from_iter((0..40).map(|_| rng.u64(..BLOCKS - each))), each);
        if rng.bool() {
            guest.start_healer(now, None);
        }
    }
    let mut tally = Tally::new();
    while !fleet.nodes.iter().all(|node| node.is_guest_done()) {
        let (what, manner) = match rng.u8(..6) {
            0 => ("down", Manner::Down),
            1 => ("refusing", Manner::Refusing),
            2 => ("portal", Manner::Portal),
            3 => ("cutting", Manner::Cutting(rng.u64(1..40 * KIB))),
            _ => ("sound", Manner::Sound),
        };
        *tally.entry(what).or_default() += 1;
        fleet.origins[0].manner = manner;
        fleet.run_for(rng.u32(1..4) * SECOND);
        fleet.origins[0].manner = Manner::Sound;
        fleet.origins[0].rate = rate(&mut rng);
        fleet.run_for(rng.u32(8..20) * SECOND);
    }
    fleet.finish();
    let now = fleet.now;
    fleet.run_for(10 * SECOND);
    fleet.nodes.iter_mut().for_each(|node| node.start_healer(now, None));
    fleet.finish();
    fleet.assert_no_failure();
    let sent: u64 = fleet.origins.iter().map(|origin| origin.sent).sum();
    assert!(sent < fleet.nodes.len() as u64 * SIZE * 115 / 100, "{sent} bytes were sent");
    tally
}

#[test]
fn no_weather_fails_a_guest_or_wastes_the_link() {
    crate::run_seeds("0..200", &["down", "refusing", "portal", "cutting"], live);
}

#[test]
fn two_short_refusals_of_a_block_that_is_long_in_the_queue_do_not_add_up() {
    live(1081);
}
