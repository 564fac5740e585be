//! SHA-256 with a message in each 32-bit lane of a vector, for any width.

/// Repeats `body` with `name` as each of the constants, so that arrays can stay in registers.
macro_rules! unroll {
    ($name:ident in [$($value:literal)*] $body:block) => {
        $({
            const $name: usize = $value;
            $body
        })*
    };
}

/// Defines `hash` and `next_word` from the calling module's `Vector`, `LANES`, and operations.
macro_rules! hash_in_lanes {
    ($features:literal) => {
        /// The message schedule's word `t`, from the 16 before it, each at its index modulo 16.
        #[inline]
        #[target_feature(enable = $features)]
        pub(super) fn next_word(w: &[Vector; 16], t: usize) -> Vector {
            let x = w[(t + 1) % 16];
            let y = w[(t + 14) % 16];
            let sigma0 = xor3(rotate!(x, 7), rotate!(x, 18), shift!(x, 3));
            let sigma1 = xor3(rotate!(y, 17), rotate!(y, 19), shift!(y, 10));
            add(add(w[t % 16], sigma0), add(w[(t + 9) % 16], sigma1))
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn round([a, b, c, d, e, f, g, h]: [Vector; 8], word: Vector, k: u32) -> [Vector; 8] {
            let sum1 = xor3(rotate!(e, 6), rotate!(e, 11), rotate!(e, 25));
            // Each round waits for the last one's `e`, so what depends on it is added last.
            let early = settled(add(h, add(word, splat(k))));
            let t1 = settled(add(settled(add(early, choose(e, f, g))), sum1));
            let t2 = add(xor3(rotate!(a, 2), rotate!(a, 13), rotate!(a, 22)), majority(a, b, c));
            [add(t1, t2), a, b, c, add(d, t1), e, f, g]
        }

        /// Takes from one block to `LANES`.
        #[target_feature(enable = $features)]
        pub(super) fn hash(blocks: &[&crate::Block], digests: &mut [crate::Digest]) {
            let blocks = sha256::fill_lanes::<LANES>(blocks);
            let mut state = [splat(0); 8];
            unroll!(I in [0 1 2 3 4 5 6 7] { state[I] = splat(sha256::INITIAL[I]) });
            for at in 0..=sha256::CHUNKS {
                let mut w = words(sha256::chunks(blocks, at));
                let mut now = state;
                unroll!(T in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
                    now = round(now, w[T], sha256::K[T]);
                });
                for k in &sha256::K.as_chunks::<16>().0[1..] {
                    unroll!(T in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
                        w[T] = next_word(&w, T);
                        now = round(now, w[T], k[T]);
                    });
                }
                unroll!(I in [0 1 2 3 4 5 6 7] { state[I] = add(state[I], now[I]) });
            }
            let state = state.map(lanes);
            for (lane, digest) in digests.iter_mut().enumerate() {
                *digest = sha256::digest(state.map(|word| word[lane]));
            }
        }

        #[inline]
        pub(super) fn lanes(vector: Vector) -> [u32; LANES] {
            // SAFETY: The sizes are equal, and any bits are valid in both.
            unsafe { std::mem::transmute(vector) }
        }
    };
}
