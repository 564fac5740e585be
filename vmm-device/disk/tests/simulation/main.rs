//! A seeded simulation of the whole path: the real reader, overlay, healer and repairer, on disks
//! that tear and drop unflushed writes, with origins that lie, stall and cut, and with crashes.
//! [`fleet`] runs many disks that share a link and a cache.
//!
//! `REKINDLE_SEEDS=5000..6000 cargo test -p rekindle-repair --test simulation` runs other seeds.

mod file;
mod fleet;
mod guest;
mod host;
mod release;
mod wire;
mod world;

use std::panic::catch_unwind;

use world::{Tally, World};

/// Runs `live` for each seed, and checks that all of `must_happen` is common enough to be tested.
fn run_seeds(default: &str, must_happen: &[&str], live: fn(u64) -> Tally) {
    let seeds = std::env::var("REKINDLE_SEEDS").unwrap_or_else(|_| default.to_owned());
    let (first, end) = seeds.split_once("..").expect("REKINDLE_SEEDS is FIRST..END");
    let mut tally = Tally::default();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let Ok(lived) = catch_unwind(|| live(seed)) else {
            panic!("seed {seed} failed; repeat it with REKINDLE_SEEDS={seed}..{}", seed + 1)
        };
        lived.into_iter().for_each(|(what, n)| *tally.entry(what).or_default() += n);
    }
    println!("{tally:#?}");
    for what in must_happen.iter().filter(|_| seeds == default) {
        assert!(tally.get(what).is_some_and(|&count| count >= 20), "too rare to be tested: {what}");
    }
}

#[test]
fn no_seed_breaks_a_promise() {
    run_seeds("0..1000", &world::MUST_HAPPEN, |seed| World::new(seed).live());
}

#[test]
fn a_seed_always_does_the_same() {
    for seed in 0..20 {
        assert_eq!(World::new(seed).live(), World::new(seed).live());
    }
}
