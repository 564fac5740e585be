//! The digests that name an image's parts, and a reader that checks one.

use std::fmt;
use std::io::{self, Read};

use serde::Deserialize;
use sha2::digest::DynDigest;
use sha2::{Sha256, Sha512};

use super::invalid;

/// `sha256:` or `sha512:`, then hexadecimal. So it is safe in a path, a URL and a message.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct BlobDigest(String);

impl TryFrom<String> for BlobDigest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':').map(|(name, hex)| (name, hex.len(), is_hex(hex))) {
            Some(("sha256", 64, true) | ("sha512", 128, true)) => Ok(Self(text)),
            _ => Err("a digest is neither SHA-256 nor SHA-512"),
        }
    }
}

impl fmt::Display for BlobDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Hashes what is read through it, if there is a digest to hold it to.
pub(super) struct DigestReader<'a, R> {
    data: R,
    expected: Option<(&'a BlobDigest, Box<dyn DynDigest>)>,
}

impl<'a, R: Read> DigestReader<'a, R> {
    pub fn new(data: R, expected: Option<&'a BlobDigest>) -> Self {
        let hasher = |digest: &BlobDigest| -> Box<dyn DynDigest> {
            match digest.0.starts_with("sha256:") {
                true => Box::new(Sha256::default()),
                false => Box::new(Sha512::default()),
            }
        };
        Self { data, expected: expected.map(|digest| (digest, hasher(digest))) }
    }

    /// Reads what is left, and then checks.
    pub fn finish(mut self) -> io::Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        let Some((digest, hasher)) = self.expected else { return Ok(()) };
        match digest.0.ends_with(&hex::encode(hasher.finalize())) {
            true => Ok(()),
            false => Err(invalid("it does not match its digest; fetch or build the image again")),
        }
    }
}

impl<R: Read> Read for DigestReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.data.read(buffer)?;
        if let Some((_, hasher)) = &mut self.expected {
            hasher.update(&buffer[..count]);
        }
        Ok(count)
    }
}
