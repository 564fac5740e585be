//! SHA-256 at the speed of the processor at hand.
//!
//! One message is a chain of rounds that leaves most of a core idle, so blocks are hashed several
//! at once. No list of features tells which way is the fastest, so each is timed once per process.

mod method;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

use sha2::{Digest as _, Sha256};

pub use self::method::HashMethod;
use self::method::MAX_LANES;
use crate::{BLOCK_SIZE, Block, Digest, is_zero};

/// Takes the digest of bytes that come in parts.
pub struct Hasher(Backend);

enum Backend {
    /// With the SHA extensions, if there are any.
    Sha2(Sha256),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::SingleStream),
}

impl Default for Hasher {
    fn default() -> Self {
        #[cfg(target_arch = "x86_64")]
        if !is_x86_feature_detected!("sha")
            && let Some(single) = x86::SingleStream::new()
        {
            return Self(Backend::Avx2(single));
        }
        Self(Backend::Sha2(Sha256::new()))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            Backend::Sha2(hasher) => hasher.update(bytes),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(hasher) => hasher.update(bytes),
        }
    }

    pub fn finish(self) -> Digest {
        match self.0 {
            Backend::Sha2(hasher) => Digest(hasher.finalize().into()),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(hasher) => hasher.finish(),
        }
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::of_parts(&[bytes])
    }

    /// The digest of `parts` laid end to end.
    pub fn of_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = Hasher::default();
        parts.iter().for_each(|part| hasher.update(part));
        hasher.finish()
    }

    /// Like [`Digest::of`], but quick for a block of zeros.
    pub fn of_block(block: &Block) -> Self {
        if is_zero(block) { Self::ZERO_BLOCK } else { Self::of(block) }
    }
}

impl HashMethod {
    const SINGLE: Self = Self {
        name: "single",
        lanes: 1,
        run: |blocks, digests| digests[0] = Digest::of(blocks[0]),
    };

    pub fn all() -> Vec<Self> {
        let mut methods = vec![Self::SINGLE];
        #[cfg(target_arch = "x86_64")]
        methods.extend(x86::methods());
        methods
    }
}

/// For each number of blocks, the method that is done with them first. One that disagrees with the
/// library is left out, since no one machine can test them all.
static FASTEST: LazyLock<[HashMethod; MAX_LANES + 1]> = LazyLock::new(|| {
    let samples: [Block; 2] =
        [251, 241].map(|period| std::array::from_fn(|at| (at % period) as u8));
    let digests = samples.each_ref().map(|block| Digest(Sha256::digest(block).into()));
    let sample = |lane: usize| lane.count_ones() as usize % 2;
    let blocks: [_; MAX_LANES] = std::array::from_fn(|lane| &samples[sample(lane)]);
    let expected: [_; MAX_LANES] = std::array::from_fn(|lane| digests[sample(lane)]);
    let time = |way: HashMethod| Some((way, way.time(&blocks, &expected)?));
    let timed: Vec<_> = HashMethod::all().into_iter().filter_map(time).collect();
    std::array::from_fn(|blocks| {
        let fastest =
            timed.iter().min_by_key(|(way, time)| *time * blocks.div_ceil(way.lanes) as u32);
        fastest.map_or(HashMethod::SINGLE, |(way, _)| *way)
    })
});

/// Puts the digest of each block at its position in `digests`. Blocks of zeros cost little.
pub fn hash_blocks<'a>(
    blocks: impl IntoIterator<Item = (usize, &'a Block)>,
    digests: &mut [Digest],
) {
    let mut blocks = blocks.into_iter();
    loop {
        let mut batch = [&[0; BLOCK_SIZE]; MAX_LANES];
        let mut positions = [0; MAX_LANES];
        let mut count = 0;
        while count < MAX_LANES
            && let Some((position, block)) = blocks.next()
        {
            if is_zero(block) {
                digests[position] = Digest::ZERO_BLOCK;
            } else {
                (batch[count], positions[count]) = (block, position);
                count += 1;
            }
        }
        let mut found = [Digest::ZERO_BLOCK; MAX_LANES];
        let method = if count > 1 { &FASTEST[count] } else { &HashMethod::SINGLE };
        method.hash(&batch[..count], &mut found[..count]);
        positions.iter().zip(&found[..count]).for_each(|(&at, &digest)| digests[at] = digest);
        if count < MAX_LANES {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(count: usize) -> Vec<Block> {
        let mut blocks = vec![[0; BLOCK_SIZE]; count];
        fastrand::Rng::with_seed(1).fill(blocks.as_flattened_mut());
        blocks
    }

    fn portable(bytes: &[u8]) -> Digest {
        Digest(Sha256::digest(bytes).into())
    }

    #[test]
    fn the_zero_shortcut_agrees_with_hashing() {
        let mut block = [0; BLOCK_SIZE];
        assert_eq!(Digest::of(&block), Digest::ZERO_BLOCK);
        block[BLOCK_SIZE - 1] = 1;
        assert_eq!(Digest::of_block(&block), Digest::of(&block));
    }

    #[test]
    fn every_method_agrees_with_the_library_for_any_number_of_blocks() {
        let blocks = noise(2 * MAX_LANES + 1);
        let expected: Vec<_> = blocks.iter().map(|block| portable(block)).collect();
        for method in HashMethod::all() {
            for count in 0..=blocks.len() {
                let mut digests = vec![Digest::ZERO_BLOCK; count];
                method.hash(&Vec::from_iter(&blocks[..count]), &mut digests);
                assert_eq!(digests, expected[..count], "{}", method.name);
            }
        }
    }

    #[test]
    fn a_method_that_is_wrong_gets_no_time() {
        let block = &noise(1)[0];
        let wrong = HashMethod { run: |_, _| (), ..HashMethod::SINGLE };
        let has_time = |method: HashMethod| method.time(&[block], &[portable(block)]).is_some();
        assert_eq!([HashMethod::SINGLE, wrong].map(has_time), [true, false]);
    }

    #[test]
    fn digests_go_to_their_positions_among_zeros_and_gaps() {
        let mut blocks = noise(70);
        blocks.iter_mut().step_by(3).for_each(|block| block.fill(0));
        let untouched = Digest([7; 32]);
        for count in 0..=blocks.len() {
            let is_asked = |at: usize| at < count && at % 5 != 4;
            let mut digests = vec![untouched; blocks.len()];
            hash_blocks(blocks.iter().enumerate().filter(|(at, _)| is_asked(*at)), &mut digests);
            for (at, block) in blocks.iter().enumerate() {
                assert_eq!(digests[at], if is_asked(at) { portable(block) } else { untouched });
            }
        }
    }

    #[test]
    fn a_stream_may_have_any_length_and_be_cut_anywhere() {
        let blocks = noise(2);
        let mut rng = fastrand::Rng::with_seed(2);
        for length in (0..1200).chain([BLOCK_SIZE, 2 * BLOCK_SIZE]) {
            let bytes = &blocks.as_flattened()[..length];
            let mut hashers = vec![Hasher::default()];
            #[cfg(target_arch = "x86_64")]
            hashers.extend(x86::SingleStream::new().map(|single| Hasher(Backend::Avx2(single))));
            for mut hasher in hashers {
                bytes.chunks(rng.usize(1..=length + 1)).for_each(|part| hasher.update(part));
                assert_eq!(hasher.finish(), portable(bytes), "{length} bytes");
            }
        }
    }
}
