//! Sixteen messages at once, with AVX-512, which has rotations and logic of three inputs.

use std::arch::asm;
use std::arch::x86_64::{__m512i as Vector, _mm512_add_epi32 as add, *};

use super::sha256::{self, Chunk};

pub(super) const LANES: usize = 16;

macro_rules! shift {
    ($x:expr, $bits:literal) => {
        _mm512_srli_epi32::<$bits>($x)
    };
}

macro_rules! rotate {
    ($x:expr, $bits:literal) => {
        _mm512_ror_epi32::<$bits>($x)
    };
}

hash_in_lanes!("avx512f,avx512bw");

#[inline]
#[target_feature(enable = "avx512f")]
fn splat(word: u32) -> Vector {
    _mm512_set1_epi32(word.cast_signed())
}

/// Keeps the compiler from regrouping the sum that gave `x`. On Zen 5 its order takes a third longer.
#[inline]
#[target_feature(enable = "avx512f")]
fn settled(mut x: Vector) -> Vector {
    // SAFETY: There is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) x, options(pure, nomem, nostack, preserves_flags)) };
    x
}

#[inline]
#[target_feature(enable = "avx512f")]
fn xor3(x: Vector, y: Vector, z: Vector) -> Vector {
    _mm512_ternarylogic_epi32::<0x96>(x, y, z)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn choose(x: Vector, y: Vector, z: Vector) -> Vector {
    _mm512_ternarylogic_epi32::<0xca>(x, y, z)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn majority(x: Vector, y: Vector, z: Vector) -> Vector {
    _mm512_ternarylogic_epi32::<0xe8>(x, y, z)
}

/// Turns a chunk for each lane into a vector for each of their big-endian words.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn words(chunks: [&Chunk; LANES]) -> [Vector; 16] {
    let swap = _mm512_set4_epi32(0x0c0d_0e0f, 0x0809_0a0b, 0x0405_0607, 0x0001_0203);
    // Quarter `q` of `groups[g][i]` becomes word `4q + i` of the lanes `4g..4g + 4`.
    let mut groups = [[splat(0); 4]; 4];
    unroll!(G in [0 1 2 3] {
        let mut rows = [splat(0); 4];
        unroll!(I in [0 1 2 3] {
            // SAFETY: The sizes are equal, and any bits are valid in both.
            let row = unsafe { std::mem::transmute::<Chunk, Vector>(*chunks[4 * G + I]) };
            rows[I] = _mm512_shuffle_epi8(row, swap);
        });
        let [a, b, c, d] = rows;
        let ab = _mm512_unpacklo_epi32(a, b);
        let cd = _mm512_unpacklo_epi32(c, d);
        groups[G][0] = _mm512_unpacklo_epi64(ab, cd);
        groups[G][1] = _mm512_unpackhi_epi64(ab, cd);
        let ab = _mm512_unpackhi_epi32(a, b);
        let cd = _mm512_unpackhi_epi32(c, d);
        groups[G][2] = _mm512_unpacklo_epi64(ab, cd);
        groups[G][3] = _mm512_unpackhi_epi64(ab, cd);
    });
    let mut words = [splat(0); 16];
    unroll!(I in [0 1 2 3] {
        let [a, b, c, d] = [groups[0][I], groups[1][I], groups[2][I], groups[3][I]];
        let ab = _mm512_shuffle_i32x4::<0x44>(a, b);
        let cd = _mm512_shuffle_i32x4::<0x44>(c, d);
        words[I] = _mm512_shuffle_i32x4::<0x88>(ab, cd);
        words[4 + I] = _mm512_shuffle_i32x4::<0xdd>(ab, cd);
        let ab = _mm512_shuffle_i32x4::<0xee>(a, b);
        let cd = _mm512_shuffle_i32x4::<0xee>(c, d);
        words[8 + I] = _mm512_shuffle_i32x4::<0x88>(ab, cd);
        words[12 + I] = _mm512_shuffle_i32x4::<0xdd>(ab, cd);
    });
    words
}
