//! One message of any length, for processors without the SHA extensions.
//!
//! A chunk's schedule does not depend on the chunks before it. So AVX2 makes eight schedules at
//! once, and only the rounds are left to run one after another.

use std::arch::x86_64::_mm256_add_epi32;

use super::avx2::{self, LANES};
use super::sha256::{self, Chunk, INITIAL, K};
use crate::Digest;

const CHUNK: usize = size_of::<Chunk>();

pub(in crate::hash) struct SingleStream {
    state: [u32; 8],
    /// Starts with the bytes after the last whole chunk.
    rest: Chunk,
    length: u64,
}

impl SingleStream {
    pub(in crate::hash) fn new() -> Option<Self> {
        let has_features = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2");
        has_features.then_some(Self { state: INITIAL, rest: [0; CHUNK], length: 0 })
    }

    pub(in crate::hash) fn update(&mut self, mut bytes: &[u8]) {
        let held = self.length as usize % CHUNK;
        self.length += bytes.len() as u64;
        if held > 0 {
            let head;
            (head, bytes) = bytes.split_at(bytes.len().min(CHUNK - held));
            self.rest[held..][..head.len()].copy_from_slice(head);
            if held + head.len() < CHUNK {
                return;
            }
            self.compress(&[self.rest]);
        }
        let (chunks, rest) = bytes.as_chunks();
        self.compress(chunks);
        self.rest[..rest.len()].copy_from_slice(rest);
    }

    pub(in crate::hash) fn finish(mut self) -> Digest {
        let held = self.length as usize % CHUNK;
        let mut tail = [[0; CHUNK]; 2];
        let tail = &mut tail[..(held + 1 + size_of::<u64>()).div_ceil(CHUNK)];
        tail[0][..held].copy_from_slice(&self.rest[..held]);
        tail[0][held] = 0x80;
        tail[tail.len() - 1][CHUNK - 8..].copy_from_slice(&(self.length * 8).to_be_bytes());
        self.compress(tail);
        sha256::digest(self.state)
    }

    fn compress(&mut self, chunks: &[Chunk]) {
        // SAFETY: `new` has found the features.
        unsafe { compress(&mut self.state, chunks) }
    }
}

#[target_feature(enable = "avx2,bmi1,bmi2")]
fn compress(state: &mut [u32; 8], chunks: &[Chunk]) {
    let mut sums = [[[0; LANES]; 16]; 4];
    for chunks in chunks.chunks(LANES) {
        let mut w = avx2::words(std::array::from_fn(|lane| &chunks[lane.min(chunks.len() - 1)]));
        for (pass, (sums, k)) in sums.iter_mut().zip(K.as_chunks::<16>().0).enumerate() {
            unroll!(T in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
                if pass > 0 {
                    w[T] = avx2::next_word(&w, T);
                }
                sums[T] = avx2::lanes(_mm256_add_epi32(w[T], avx2::splat(k[T])));
            });
        }
        for lane in 0..chunks.len().min(LANES) {
            let mut now = *state;
            for sums in &sums {
                unroll!(T in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
                    now = round(now, sums[T][lane]);
                });
            }
            unroll!(I in [0 1 2 3 4 5 6 7] { state[I] = state[I].wrapping_add(now[I]) });
        }
    }
}

#[inline(always)]
fn round([a, b, c, d, e, f, g, h]: [u32; 8], sum: u32) -> [u32; 8] {
    let sum1 = e.rotate_right(6) ^ e.rotate_right(11) ^ e.rotate_right(25);
    let sum0 = a.rotate_right(2) ^ a.rotate_right(13) ^ a.rotate_right(22);
    let t1 = h.wrapping_add(sum).wrapping_add((e & f) ^ (!e & g)).wrapping_add(sum1);
    let t2 = sum0.wrapping_add(((a ^ b) & (b ^ c)) ^ b);
    [t1.wrapping_add(t2), a, b, c, d.wrapping_add(t1), e, f, g]
}
