//! Eight messages at once, with AVX2.

use std::arch::x86_64::{
    __m256i as Vector, _mm256_add_epi32 as add, _mm256_and_si256 as and, _mm256_or_si256 as or,
    _mm256_xor_si256 as xor, *,
};
// Here the number of instructions is the limit, whatever their order.
use std::convert::identity as settled;

use super::sha256::{self, Chunk};

pub(super) const LANES: usize = 8;

macro_rules! shift {
    ($x:expr, $bits:literal) => {
        _mm256_srli_epi32::<$bits>($x)
    };
}

macro_rules! rotate {
    ($x:expr, $bits:literal) => {
        or(shift!($x, $bits), _mm256_slli_epi32::<{ 32 - $bits }>($x))
    };
}

hash_in_lanes!("avx2");

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn splat(word: u32) -> Vector {
    _mm256_set1_epi32(word.cast_signed())
}

#[inline]
#[target_feature(enable = "avx2")]
fn xor3(x: Vector, y: Vector, z: Vector) -> Vector {
    xor(xor(x, y), z)
}

#[inline]
#[target_feature(enable = "avx2")]
fn choose(x: Vector, y: Vector, z: Vector) -> Vector {
    xor(and(xor(y, z), x), z)
}

#[inline]
#[target_feature(enable = "avx2")]
fn majority(x: Vector, y: Vector, z: Vector) -> Vector {
    xor(and(xor(x, y), xor(y, z)), y)
}

/// Turns a chunk for each lane into a vector for each of their big-endian words.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn words(chunks: [&Chunk; LANES]) -> [Vector; 16] {
    let swap = _mm_set_epi32(0x0c0d_0e0f, 0x0809_0a0b, 0x0405_0607, 0x0001_0203);
    let swap = _mm256_broadcastsi128_si256(swap);
    let mut words = [splat(0); 16];
    unroll!(QUARTER in [0 1 2 3] {
        let mut rows = [splat(0); 4];
        unroll!(I in [0 1 2 3] {
            let [low, high] = [chunks[I], chunks[I + 4]].map(super::sha_ni::quarters);
            rows[I] = _mm256_shuffle_epi8(_mm256_set_m128i(high[QUARTER], low[QUARTER]), swap);
        });
        let [a, b, c, d] = rows;
        let ab = _mm256_unpacklo_epi32(a, b);
        let cd = _mm256_unpacklo_epi32(c, d);
        words[4 * QUARTER] = _mm256_unpacklo_epi64(ab, cd);
        words[4 * QUARTER + 1] = _mm256_unpackhi_epi64(ab, cd);
        let ab = _mm256_unpackhi_epi32(a, b);
        let cd = _mm256_unpackhi_epi32(c, d);
        words[4 * QUARTER + 2] = _mm256_unpacklo_epi64(ab, cd);
        words[4 * QUARTER + 3] = _mm256_unpackhi_epi64(ab, cd);
    });
    words
}
