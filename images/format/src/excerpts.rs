//! Chooses what goes into a dictionary: the excerpts of the samples whose phrases most other samples
//! share. It is the greedy cover of Liao, Petri, Moffat and Wirth (2016), as zstd's trainer is. But
//! a phrase counts once for each block, which finds its own repeats, and only one phrase in eight
//! counts at all, so that eight times the samples take half the time.

use crate::{BLOCK_SIZE, Block};

const EXCERPT_SIZE: usize = 1024;
/// Excerpts start at multiples of this.
const STEP: usize = 64;
const PHRASE_SIZE: u32 = 7;
const TABLE_BITS: u32 = 21;
/// A phrase counts if so many more bits of its hash are zeros.
const THINNING_BITS: u32 = 3;
/// Each excerpt is the best of at least so many samples.
const LEAST_CHOICE: usize = 4;
/// Each is visited twice, and visits are numbered in 16 bits.
const MAX_SAMPLES: usize = 1 << 14;

#[derive(Clone, Copy, Default)]
struct Tally {
    blocks: u16,
    last_visit: u16,
}

struct Phrases {
    tallies: Vec<Tally>,
    visit: u16,
    /// The position and hash of each phrase in the bytes at hand.
    found: Vec<(usize, usize)>,
}

/// At most `size` bytes. The most useful come last, where they are the cheapest to refer to.
pub(crate) fn choose(samples: &[Block], size: usize) -> Vec<u8> {
    let samples = &samples[..samples.len().min(MAX_SAMPLES)];
    let tallies = vec![Tally::default(); 1 << TABLE_BITS];
    let mut phrases = Phrases { tallies, visit: 0, found: vec![(0, 0); BLOCK_SIZE] };
    for sample in samples {
        phrases.each_distinct(sample, |_, tally| tally.blocks += 1);
    }
    let excerpt_size = EXCERPT_SIZE.min(size) / STEP * STEP;
    let Some(count @ 1..) = size.checked_div(excerpt_size) else { return Vec::new() };
    let mut excerpts = Vec::new();
    for choice in samples.chunks(LEAST_CHOICE.max(samples.len().div_ceil(count))) {
        let rated = choice.iter().filter_map(|sample| phrases.best_excerpt(sample, excerpt_size));
        if let Some((1.., excerpt)) = rated.max_by_key(|(worth, _)| *worth) {
            phrases.cover(excerpt);
            excerpts.push(excerpt);
        }
    }
    excerpts.reverse();
    excerpts.concat()
}

impl Phrases {
    /// With its worth: how often other samples have those of its phrases that are not covered yet.
    fn best_excerpt<'a>(&mut self, sample: &'a Block, size: usize) -> Option<(u32, &'a [u8])> {
        let mut worths = [0; BLOCK_SIZE / STEP];
        self.each_distinct(sample, |at, tally| {
            worths[at / STEP] += u32::from(tally.blocks.saturating_sub(1));
        });
        let sums = worths.windows(size / STEP).map(|window| window.iter().sum::<u32>());
        let (step, worth) = sums.enumerate().max_by_key(|(_, worth)| *worth)?;
        Some((worth, &sample[step * STEP..][..size]))
    }

    fn cover(&mut self, excerpt: &[u8]) {
        let count = self.find(excerpt);
        self.found[..count].iter().for_each(|&(_, hash)| self.tallies[hash].blocks = 0);
    }

    fn each_distinct(&mut self, sample: &Block, mut visit: impl FnMut(usize, &mut Tally)) {
        self.visit += 1;
        let count = self.find(sample);
        for &(at, hash) in &self.found[..count] {
            let tally = &mut self.tallies[hash];
            if std::mem::replace(&mut tally.last_visit, self.visit) != self.visit {
                visit(at, tally);
            }
        }
    }

    /// Fills the start of `found`, with no branch that the processor could not foresee.
    fn find(&mut self, bytes: &[u8]) -> usize {
        let mut count = 0;
        for (at, word) in bytes.array_windows().enumerate() {
            let phrase = u64::from_le_bytes(*word) << (u64::BITS - 8 * PHRASE_SIZE);
            let hash = phrase.wrapping_mul(0x9e37_79b9_7f4a_7c15)
                >> (u64::BITS - TABLE_BITS - THINNING_BITS);
            self.found[count] = (at, hash as usize);
            count += usize::from(hash >> TABLE_BITS == 0);
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(seed: u64) -> Block {
        let mut block = [0; BLOCK_SIZE];
        fastrand::Rng::with_seed(seed).fill(&mut block);
        block
    }

    #[test]
    fn what_samples_share_is_taken_once_and_what_one_repeats_is_not() {
        let mut samples = Vec::from_iter((0..16).map(noise));
        let shared = [100, 101].map(|seed| noise(seed)[..EXCERPT_SIZE].to_vec());
        for (number, sample) in samples.iter_mut().enumerate() {
            match number % 8 {
                0..4 => sample[STEP * number..][..EXCERPT_SIZE].copy_from_slice(&shared[0]),
                4..6 => sample[STEP..][..EXCERPT_SIZE].copy_from_slice(&shared[1]),
                _ => *sample = std::array::from_fn(|at| sample[at % 300]),
            }
        }
        assert!(choose(&samples, 2 * EXCERPT_SIZE) == [&shared[1][..], &shared[0]].concat());
    }

    #[test]
    fn any_samples_and_size_give_no_more_than_that_size() {
        let samples = [noise(1), noise(1), [0; BLOCK_SIZE], [7; BLOCK_SIZE], noise(2)];
        for count in 0..=samples.len() {
            for size in [0, 1, STEP, 1000, EXCERPT_SIZE + 1, 1 << 20] {
                let chosen = choose(&samples[..count], size);
                assert!(chosen.len() <= size);
                assert_eq!(chosen.is_empty(), count < 2 || size < STEP, "{count} and {size}");
            }
        }
    }
}
