//! SHA-256 (FIPS 180-4) with x86-64's vector units.
//!
//! `unsafe` does three things here: it calls a function once the features that it is compiled for
//! have been detected, it reads vectors as arrays of the same size, and it holds an empty `asm!`.

#![expect(unsafe_code)]

#[macro_use]
mod lanes;
mod avx2;
mod avx512;
mod sha256;
mod sha_ni;
mod single;

pub(super) use self::single::SingleStream;
use super::method::HashMethod;

pub(super) fn methods() -> impl Iterator<Item = HashMethod> {
    let has_sha = is_x86_feature_detected!("sha") && is_x86_feature_detected!("sse4.1");
    let has_avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
    [
        has_sha.then_some(HashMethod {
            name: "sha-ni",
            lanes: sha_ni::LANES,
            // SAFETY: This exists only if the features are there.
            run: |blocks, digests| unsafe { sha_ni::hash(blocks, digests) },
        }),
        is_x86_feature_detected!("avx2").then_some(HashMethod {
            name: "avx2",
            lanes: avx2::LANES,
            // SAFETY: As above.
            run: |blocks, digests| unsafe { avx2::hash(blocks, digests) },
        }),
        has_avx512.then_some(HashMethod {
            name: "avx512",
            lanes: avx512::LANES,
            // SAFETY: As above.
            run: |blocks, digests| unsafe { avx512::hash(blocks, digests) },
        }),
    ]
    .into_iter()
    .flatten()
}
