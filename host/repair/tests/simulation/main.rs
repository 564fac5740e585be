//! A seeded simulation of the whole path: the real reader, overlay, healer and mender, on disks
//! that tear and drop unflushed writes, with origins that lie, stall and cut, and with crashes.
//!
//! `REKINDLE_SEEDS=5000..6000 cargo test -p rekindle-repair --test simulation` runs other seeds.

mod file;
mod guest;
mod host;
mod release;
mod world;

use std::panic::catch_unwind;

use world::{Tally, World};

#[test]
fn no_seed_breaks_a_promise() {
    let seeds = std::env::var("REKINDLE_SEEDS").unwrap_or_else(|_| "0..1000".to_owned());
    let (first, end) = seeds.split_once("..").expect("REKINDLE_SEEDS is FIRST..END");
    let (first, end): (u64, u64) = (first.parse().unwrap(), end.parse().unwrap());
    let mut tally = Tally::default();
    for seed in first..end {
        match catch_unwind(|| World::new(seed).live()) {
            Ok(lived) => {
                lived.into_iter().for_each(|(what, n)| *tally.entry(what).or_default() += n)
            }
            Err(_) => {
                panic!("seed {seed} failed; repeat it with REKINDLE_SEEDS={seed}..{}", seed + 1)
            }
        }
    }
    println!("{tally:#?}");
    if end - first >= 1000 {
        for what in world::MUST_HAPPEN {
            assert!(
                tally.get(what).is_some_and(|&count| count >= 20),
                "too rare to be tested: {what}"
            );
        }
    }
}

#[test]
fn a_seed_always_does_the_same() {
    for seed in 0..20 {
        assert_eq!(World::new(seed).live(), World::new(seed).live());
    }
}
