//! What Linux's IMA extends its PCR with, under the template `d-ng`.

use rekindle_format::Digest;

/// Stands for a file that could not be measured, since it was open for writing.
pub(crate) const UNSTABLE: Digest = Digest([0xff; 32]);

/// That of a file with this SHA-256.
pub fn measurement(file: &Digest) -> Digest {
    const ALGORITHM: &[u8] = b"sha256:\0";
    let size = (ALGORITHM.len() + file.0.len()) as u32;
    Digest::of_parts(&[&size.to_le_bytes(), ALGORITHM, &file.0])
}

/// IMA's first, which covers PCRs 0 to 9. Only the last of those has been extended.
pub(crate) fn boot_aggregate(boot_pcr: &Digest) -> Digest {
    measurement(&Digest::of_parts(&[&[0; 9 * 32], &boot_pcr.0]))
}
