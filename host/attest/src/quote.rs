//! A TPM's signed statement of its PCRs, by ECDSA on P-256 with SHA-256.

use std::collections::BTreeMap;

use pem_rfc7468::LineEnding;
use rekindle_format::Digest;
use rekindle_trust::{SignedPcrs, pad_scalar};
use ring::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::bytes::Reader;
use crate::tpm::wire::{ECDSA, SHA256, selection};

/// A restricted key signs nothing else that starts so.
const GENERATED_QUOTE: &[u8] = b"\xffTCG\x80\x18";
const CLOCK_AND_FIRMWARE_BYTES: usize = 25;
/// What makes a point on P-256 a `SubjectPublicKeyInfo`.
const KEY_PREFIX: &[u8] =
    b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    /// An uncompressed point.
    #[serde(with = "crate::bytes")]
    pub key: Vec<u8>,
    /// A `TPMS_ATTEST`.
    #[serde(with = "crate::bytes")]
    pub message: Vec<u8>,
    /// A `TPMT_SIGNATURE`.
    #[serde(with = "crate::bytes")]
    pub signature: Vec<u8>,
}

/// What a quote says, if its signature holds.
pub(crate) struct Statement<'a> {
    pub nonce: &'a [u8],
    pcrs: &'a [u8],
}

impl From<SignedPcrs> for Quote {
    fn from(SignedPcrs { key, message, signature, .. }: SignedPcrs) -> Self {
        Self { key, message, signature }
    }
}

impl Quote {
    /// The SHA-256 of the key in DER, by which a policy names it.
    pub fn fingerprint(&self) -> Digest {
        Digest::of_parts(&[KEY_PREFIX, &self.key])
    }

    pub(crate) fn key_pem(&self) -> String {
        let der = [KEY_PREFIX, &self.key].concat();
        pem_rfc7468::encode_string("PUBLIC KEY", LineEnding::LF, &der).expect("the label is valid")
    }

    pub(crate) fn open(&self) -> Option<Statement<'_>> {
        let mut signature = Reader(&self.signature);
        (signature.u16()? == ECDSA && signature.u16()? == SHA256).then_some(())?;
        let numbers = [signature.short()?, signature.short()?].map(pad_scalar);
        let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, &self.key);
        key.verify(&self.message, &numbers.concat()).ok().filter(|()| signature.0.is_empty())?;

        let mut message = Reader(self.message.strip_prefix(GENERATED_QUOTE)?);
        let _signer = message.short()?;
        let nonce = message.short()?;
        message.take(CLOCK_AND_FIRMWARE_BYTES)?;
        Some(Statement { nonce, pcrs: message.0 })
    }
}

impl Statement<'_> {
    /// Whether it is about exactly these PCRs, with these values.
    pub fn shows(&self, pcrs: &BTreeMap<u8, Digest>) -> bool {
        let digest = Digest::of(&Vec::from_iter(pcrs.values().flat_map(|value| value.0)));
        let expected = selection(pcrs.keys().copied());
        expected.is_some_and(|it| self.pcrs == [it, crate::bytes::short(&digest.0)].concat())
    }
}
