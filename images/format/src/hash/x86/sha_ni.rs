//! Two messages at once with the SHA extensions: one's rounds run while the other's wait.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::sha256::{self, CHUNKS, Chunk, INITIAL, K};
use crate::{Block, Digest};

pub(super) const LANES: usize = 2;

#[inline]
pub(super) fn quarters(chunk: &Chunk) -> [__m128i; 4] {
    // SAFETY: The sizes are equal, and any bits are valid in both.
    unsafe { transmute(*chunk) }
}

#[inline]
fn vector(words: [u32; 4]) -> __m128i {
    // SAFETY: As above.
    unsafe { transmute(words) }
}

/// Takes one block or two.
#[target_feature(enable = "sha,sse4.1")]
pub(super) fn hash(blocks: &[&Block], digests: &mut [Digest]) {
    let blocks = sha256::fill_lanes::<LANES>(blocks);
    let swap = vector([0x0001_0203, 0x0405_0607, 0x0809_0a0b, 0x0c0d_0e0f]);
    let [a, b, c, d, e, f, g, h] = INITIAL;
    // The instructions keep the state in these two halves.
    let mut state = [[vector([f, e, b, a]), vector([h, g, d, c])]; LANES];
    for at in 0..=CHUNKS {
        let mut w = sha256::chunks(blocks, at).map(quarters);
        let mut now = state;
        unroll!(T in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
            let k = vector(K.as_chunks().0[T]);
            unroll!(LANE in [0 1] {
                let w = &mut w[LANE];
                let [abef, cdgh] = &mut now[LANE];
                w[T % 4] = if const { T < 4 } {
                    _mm_shuffle_epi8(w[T % 4], swap)
                } else {
                    let early = _mm_sha256msg1_epu32(w[T % 4], w[(T + 1) % 4]);
                    let middle = _mm_alignr_epi8::<4>(w[(T + 3) % 4], w[(T + 2) % 4]);
                    _mm_sha256msg2_epu32(_mm_add_epi32(early, middle), w[(T + 3) % 4])
                };
                let sums = _mm_add_epi32(w[T % 4], k);
                *cdgh = _mm_sha256rnds2_epu32(*cdgh, *abef, sums);
                *abef = _mm_sha256rnds2_epu32(*abef, *cdgh, _mm_shuffle_epi32::<0x0e>(sums));
            });
        });
        for (half, now) in state.as_flattened_mut().iter_mut().zip(now.as_flattened()) {
            *half = _mm_add_epi32(*half, *now);
        }
    }
    for (digest, state) in digests.iter_mut().zip(state) {
        // SAFETY: The sizes are equal, and any bits are valid in both.
        let [f, e, b, a, h, g, d, c] = unsafe { transmute::<[__m128i; 2], [u32; 8]>(state) };
        *digest = sha256::digest([a, b, c, d, e, f, g, h]);
    }
}
