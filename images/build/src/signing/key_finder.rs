//! Finds the secret half of the signing key in data that is about to be published.
//!
//! It goes by content, so a link, a copy or a key within a larger file is found alike. It needs only
//! the public half, and so also serves a signing command.

use base64::prelude::{BASE64_STANDARD, Engine};
use memchr::memmem::Finder;
use rekindle_format::{PublicKey, SecretKey};

/// In PKCS#8, what comes before the seed: Ed25519's identifier, and two headers.
pub(super) const DER_MARKER: &[u8] = b"\x2b\x65\x70\x04\x22\x04\x20";
/// The same in PEM, as far as it does not depend on the seed.
const PEM_MARKER: &[u8] = b"K2VwBCIE";
/// The marker and the seed, in Base64.
const PEM_LENGTH: usize = 52;

pub(crate) struct KeyFinder {
    key: PublicKey,
    der: Finder<'static>,
    pem: Finder<'static>,
}

impl KeyFinder {
    /// The most bytes that a key is spread over, with white space.
    pub const SPAN: usize = 256;

    pub fn new(key: PublicKey) -> Self {
        Self { key, der: Finder::new(DER_MARKER), pem: Finder::new(PEM_MARKER) }
    }

    /// The offset of a copy of the key.
    pub fn find(&self, bytes: &[u8]) -> Option<usize> {
        let is_pem = |text: &[u8]| {
            let symbols = text.iter().take(Self::SPAN).filter(|it| !it.is_ascii_whitespace());
            let der = BASE64_STANDARD.decode(Vec::from_iter(symbols.take(PEM_LENGTH).copied()));
            der.is_ok_and(|der| self.is_der(&der))
        };
        (self.der.find_iter(bytes).find(|&at| self.is_der(&bytes[at..])))
            .or_else(|| self.pem.find_iter(bytes).find(|&at| is_pem(&bytes[at..])))
    }

    fn is_der(&self, bytes: &[u8]) -> bool {
        let seed = bytes.strip_prefix(DER_MARKER).and_then(<[u8]>::first_chunk);
        seed.is_some_and(|seed| SecretKey::from_seed(*seed).public() == self.key)
    }
}
