//! Which content a disk still lacks, as a Bloom filter that a survey fills. An update in place
//! saves a block before overwriting it only if this cannot rule out that it is needed elsewhere.

use rekindle_format::Digest;

const MAX_BYTES: u64 = 4 << 20;

pub(crate) enum NeededFilter {
    /// No survey has been seen from its start, so anything may be needed.
    Unknown,
    Filling(Vec<u8>),
    Known(Vec<u8>),
}

impl NeededFilter {
    pub(crate) fn start(blocks: u64) -> Self {
        Self::Filling(vec![0; blocks.clamp(1024, MAX_BYTES) as usize])
    }

    pub(crate) fn insert(&mut self, digest: &Digest) {
        if let Self::Filling(filter) | Self::Known(filter) = self {
            for (byte, bit) in bits(filter.len(), digest) {
                filter[byte] |= bit;
            }
        }
    }

    pub(crate) fn finish(&mut self) {
        if let Self::Filling(filter) = self {
            *self = Self::Known(std::mem::take(filter));
        }
    }

    pub(crate) fn may_include(&self, digest: &Digest) -> bool {
        let Self::Known(filter) = self else { return true };
        bits(filter.len(), digest).iter().all(|&(byte, bit)| filter[byte] & bit != 0)
    }
}

fn bits(len: usize, digest: &Digest) -> [(usize, u8); 4] {
    digest.words().map(|word| ((word >> 3) as usize % len, 1 << (word & 7)))
}
