//! Blocks, and the SHA-256 digests that name them.

use std::str::FromStr;

use derive_more::{Debug, Display};
use serde::{Deserialize, Serialize};

use crate::FormatError;

pub const BLOCK_SIZE: usize = 4096;
/// [`BLOCK_SIZE`], for arithmetic on file offsets.
pub const BLOCK_BYTES: u64 = BLOCK_SIZE as u64;

pub type Block = [u8; BLOCK_SIZE];

/// Whether every byte is zero.
pub fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: Block = [0; BLOCK_SIZE];
    bytes.chunks(BLOCK_SIZE).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// Shown in hexadecimal. A precision shortens it: `{:.12}`.
#[derive(
    Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[display("{}", hex::encode(_0))]
#[debug("{}", hex::encode(_0))]
#[serde(try_from = "String", into = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The digest of a block of zeros.
    pub const ZERO_BLOCK: Self = Self([
        0xad, 0x7f, 0xac, 0xb2, 0x58, 0x6f, 0xc6, 0xe9, 0x66, 0xc0, 0x04, 0xd7, 0xd1, 0xd1, 0x6b,
        0x02, 0x4f, 0x58, 0x05, 0xff, 0x7c, 0xb4, 0x7c, 0x7a, 0x85, 0xda, 0xbd, 0x8b, 0x48, 0x89,
        0x2c, 0xa7,
    ]);

    /// The digest as four evenly distributed numbers, for hash tables.
    pub fn words(&self) -> [u64; 4] {
        let (words, _) = self.0.as_chunks();
        std::array::from_fn(|at| u64::from_le_bytes(words[at]))
    }
}

impl FromStr for Digest {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        hex::FromHex::from_hex(text).map(Self).map_err(|why| FormatError::malformed("digest", why))
    }
}

crate::names::string_conversions!(Digest);
