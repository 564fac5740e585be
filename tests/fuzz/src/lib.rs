//! What `./dev fuzz` runs: every parser of ours and the virtio queue, on arbitrary bytes.
//!
//! A target is a group of related parsers, and an input's first byte picks one. Each checks what
//! it accepts against a round trip or a model. Where a signature or a checksum would turn the
//! fuzzer away, the harness supplies it, since whoever writes the bytes can do the same.

mod driver;
mod input;
mod stand_ins;
mod targets;

pub use targets::TARGETS;

pub struct Target {
    pub name: &'static str,
    parsers: &'static [Parser],
}

struct Parser {
    /// Panics on a fault. Returns whether the input was accepted.
    run: fn(&[u8]) -> bool,
    /// Inputs that are accepted.
    seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    /// Panics on a fault. Returns whether the input was accepted.
    pub fn run(&self, data: &[u8]) -> bool {
        data.split_first().is_some_and(|(choice, data)| {
            (self.parsers[usize::from(*choice) % self.parsers.len()].run)(data)
        })
    }

    pub fn seeds(&self) -> Vec<Vec<u8>> {
        let of_parser = |(choice, parser): (u8, &Parser)| {
            (parser.seeds)().into_iter().map(move |seed| [vec![choice], seed].concat())
        };
        (0..).zip(self.parsers).flat_map(of_parser).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A format that changes under a seed would leave the fuzzer stuck at its first check.
    #[test]
    fn every_seed_is_accepted() {
        for target in TARGETS {
            for (number, seed) in target.seeds().iter().enumerate() {
                assert!(target.run(seed), "seed {number} of {}", target.name);
            }
        }
    }

    #[test]
    fn damaged_seeds_do_no_harm() {
        let mut rng = fastrand::Rng::with_seed(1);
        for target in TARGETS {
            let (seeds, mut refused) = (target.seeds(), 0);
            for _ in 0..1000 {
                let mut input = rng.choice(&seeds).unwrap().clone();
                for _ in 0..rng.usize(1..5) {
                    let at = rng.usize(..input.len());
                    input[at] = rng.u8(..);
                }
                input.truncate(rng.usize(..input.len() * 4));
                refused += usize::from(!target.run(&input));
            }
            assert!(refused > 0, "{} accepts anything", target.name);
        }
    }
}
