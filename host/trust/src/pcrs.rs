//! The host's own measurements, as its TPM reads and signs them.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_format::Digest;

use crate::AnchorError;

pub const PCR_COUNT: u8 = 24;

pub struct SignedPcrs {
    /// An uncompressed point on P-256. It is the same for the TPM's life.
    pub key: Vec<u8>,
    /// A `TPMS_ATTEST`.
    pub message: Vec<u8>,
    /// A `TPMT_SIGNATURE`.
    pub signature: Vec<u8>,
    pub values: BTreeMap<u8, Digest>,
}

/// Of the SHA-256 bank. Each call may block.
pub(crate) trait Pcrs: Send + Sync {
    fn read(&self, pcrs: &BTreeSet<u8>) -> Result<BTreeMap<u8, Digest>, AnchorError>;

    fn quote(&self, pcrs: &BTreeSet<u8>, nonce: &Digest) -> Result<SignedPcrs, AnchorError>;
}

/// A TPM may leave out the leading zeros of a number on P-256.
pub fn pad_scalar(number: &[u8]) -> Vec<u8> {
    [&[0; 32][number.len().min(32)..], number].concat()
}
