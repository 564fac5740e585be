//! The file that carries a manifest or a channel: a magic line, a line of JSON, and a line for
//! each detached signature over those two. One file makes a publish atomic and a fetch one request.

use std::marker::PhantomData;

use hex::FromHex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Digest, FormatError, PublicKey, SecretKey, Signature};

pub const MAX_SIGNED_SIZE: usize = 256 << 10;
const MAX_SIGNATURES: usize = 16;
const ALGORITHM: &str = "ed25519";

pub trait Document: Serialize + DeserializeOwned {
    /// Part of the signed magic line, so that one kind cannot pass for another.
    const KIND: &str;
    const NEWEST_FORMAT: u32 = 1;

    /// The oldest that can express it, so that as many readers as possible can use it.
    fn format(&self) -> u32 {
        1
    }

    fn validate(&self) -> Result<(), FormatError>;
}

/// A file whose outline has been parsed. Its JSON is parsed only once a signature has matched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signed<T> {
    text: String,
    signed_len: usize,
    signatures: Vec<(PublicKey, Signature)>,
    document: PhantomData<T>,
}

impl<T: Document> Signed<T> {
    pub fn sign(document: &T, key: &SecretKey) -> Result<Self, FormatError> {
        let unsigned = Self::unsigned(document)?;
        unsigned.with_signature(key.public(), key.sign(unsigned.message()))
    }

    /// Not a valid file until it has a signature.
    pub fn unsigned(document: &T) -> Result<Self, FormatError> {
        document.validate()?;
        let json = serde_json::to_string(document).map_err(Self::malformed)?;
        let text = format!("rekindle-{} {}\n{json}\n", T::KIND, document.format());
        Ok(Self { signed_len: text.len(), text, signatures: Vec::new(), document: PhantomData })
    }

    /// The new line comes last, because a host files a release under the first key that it trusts.
    pub fn with_signature(
        &self,
        key: PublicKey,
        signature: Signature,
    ) -> Result<Self, FormatError> {
        let text = self.text.trim_end_matches('\n');
        let signature = hex::encode(signature);
        Self::parse(format!("{text}\n{ALGORITHM} {key} {signature}\n").as_bytes())
    }

    /// With the signatures that only `other` has, as many as fit. `None` if that adds none.
    pub fn with_signatures_of(&self, other: &Self) -> Option<Self> {
        let own = self.signers();
        let added = other.signatures.iter().filter(|(key, signature)| {
            !own.contains(key) && key.verifies(self.message(), signature)
        });
        added.fold(None, |so_far: Option<Self>, &(key, signature)| {
            so_far.as_ref().unwrap_or(self).with_signature(key, signature).ok().or(so_far)
        })
    }

    /// The keys whose signatures match.
    pub fn signers(&self) -> Vec<PublicKey> {
        let matches = |(key, signature): &&(PublicKey, _)| key.verifies(self.message(), signature);
        self.signatures.iter().filter(matches).map(|(key, _)| *key).collect()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, FormatError> {
        if bytes.len() > MAX_SIGNED_SIZE {
            return Err(Self::malformed("it is larger than 256 KiB"));
        }
        let text = str::from_utf8(bytes).map_err(|_| Self::malformed("it is not text"))?;
        let (magic, rest) = text.split_once('\n').unwrap_or((text, ""));
        match magic.strip_prefix(&format!("rekindle-{} ", T::KIND)) {
            Some(version) if (1..=T::NEWEST_FORMAT).any(|known| known.to_string() == version) => {}
            Some(version) if version.parse::<u32>().is_ok() => {
                let feature = format!("format version {version}");
                return Err(FormatError::Unsupported { what: T::KIND, feature });
            }
            _ => return Err(Self::malformed("it does not start with Rekindle's magic line")),
        }
        let (_, lines) = rest.split_once('\n').ok_or_else(|| Self::malformed("it is cut short"))?;
        if !(1..=MAX_SIGNATURES).contains(&lines.lines().count()) {
            return Err(Self::malformed("it must have from 1 to 16 signatures"));
        }
        let signatures = lines
            .lines()
            .filter_map(|line| line.strip_prefix(ALGORITHM)?.strip_prefix(' '))
            .map(|fields| {
                let (key, signature) = fields.split_once(' ')?;
                Some((PublicKey::from_hex(key)?, Signature::from_hex(signature).ok()?))
            })
            .collect::<Option<_>>()
            .ok_or_else(|| Self::malformed("a signature line is damaged"))?;
        let signed_len = text.len() - lines.len();
        Ok(Self { text: text.to_owned(), signed_len, signatures, document: PhantomData })
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.text.as_bytes()
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Names the document, whoever signed it.
    pub fn id(&self) -> Digest {
        Digest::of(self.message())
    }

    /// The document, and the first key that signed it and is `trusted`.
    pub fn verify(
        &self,
        trusted: impl Fn(&PublicKey) -> bool,
    ) -> Result<(T, PublicKey), FormatError> {
        let mut candidates = self.signatures.iter().filter(|(key, _)| trusted(key)).peekable();
        if candidates.peek().is_none() {
            let keys: Vec<_> =
                self.signatures.iter().map(|(key, _)| format!("{key:.16}")).collect();
            let signers = match keys[..] {
                [] => "no Ed25519 key".to_owned(),
                _ => format!("key {}", keys.join(", ")),
            };
            return Err(FormatError::Untrusted { what: T::KIND, signers });
        }
        let (signer, _) = candidates
            .find(|(key, signature)| key.verifies(self.message(), signature))
            .ok_or(FormatError::BadSignature(T::KIND))?;
        Ok((self.document()?, *signer))
    }

    fn document(&self) -> Result<T, FormatError> {
        #[derive(Deserialize)]
        struct Requirements {
            #[serde(default)]
            requires: Vec<String>,
        }

        let json = self.text.split('\n').nth(1).unwrap_or_default();
        let Requirements { requires } = serde_json::from_str(json).map_err(Self::malformed)?;
        if let Some(feature) = requires.first() {
            let feature = format!("the feature \"{:.64}\"", feature.escape_default().to_string());
            return Err(FormatError::Unsupported { what: T::KIND, feature });
        }
        let document: T = serde_json::from_str(json).map_err(Self::malformed)?;
        document.validate()?;
        Ok(document)
    }

    /// What each signature is over.
    pub fn message(&self) -> &[u8] {
        &self.as_bytes()[..self.signed_len]
    }

    fn malformed(why: impl ToString) -> FormatError {
        FormatError::malformed(T::KIND, why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Channel, Manifest};

    const BODY: &str = r#""name":"os","version":2,"min_version":1,"streams":{},"packs":[]"#;

    fn key(seed: u8) -> SecretKey {
        SecretKey::from_seed([seed; 32])
    }

    fn file(signed: &str, signers: &[u8]) -> String {
        signers.iter().map(|&seed| key(seed)).fold(signed.to_owned(), |text, key| {
            let signature = hex::encode(key.sign(signed.as_bytes()));
            format!("{text}ed25519 {} {signature}\n", key.public())
        })
    }

    fn open(text: &str, trusted: u8) -> Result<Manifest, FormatError> {
        let signed = Signed::<Manifest>::parse(text.as_bytes())?;
        Ok(signed.verify(|signer| *signer == key(trusted).public())?.0)
    }

    #[test]
    fn any_one_trusted_signature_is_enough() {
        let text = file(&format!("rekindle-release 1\n{{{BODY}}}\n"), &[1, 2]) + "future 00 00\n";
        assert_eq!(open(&text, 2).unwrap().version, 2);
        assert!(matches!(open(&text, 3), Err(FormatError::Untrusted { .. })));
    }

    #[test]
    fn only_signatures_of_the_same_document_are_taken_over() {
        let signed = |extra: &str, signers: &[u8]| {
            let text = file(&format!("rekindle-release 1\n{{{extra}{BODY}}}\n"), signers);
            Signed::<Manifest>::parse(text.trim_end().as_bytes()).unwrap()
        };
        let own = signed("", &[1]);
        let merged = own.with_signatures_of(&signed("", &[2, 1, 3])).unwrap();
        assert_eq!(merged.signers(), [1, 2, 3].map(|seed| key(seed).public()));
        assert_eq!((merged.id(), merged.with_signatures_of(&own)), (own.id(), None));
        assert_eq!(own.with_signatures_of(&signed(r#""other":1,"#, &[2])), None);
    }

    #[test]
    fn no_changed_byte_is_accepted() {
        let text = file(&format!("rekindle-release 1\n{{{BODY}}}\n"), &[1]);
        for at in 0..text.len() {
            let mut bytes = text.clone().into_bytes();
            bytes[at] ^= 1;
            assert!(open(str::from_utf8(&bytes).unwrap(), 1).is_err(), "byte {at}");
        }
    }

    #[test]
    fn new_fields_are_ignored_unless_they_are_required() {
        let with =
            |extra| open(&file(&format!("rekindle-release 1\n{{{extra},{BODY}}}\n"), &[1]), 1);
        assert!(with(r#""colour":{"of":"sky"}"#).is_ok());
        let refusal = with(r#""requires":["teleport"]"#).unwrap_err().to_string();
        assert!(refusal.contains("newer Rekindle") && refusal.contains("teleport"), "{refusal}");
    }

    #[test]
    fn other_kinds_and_versions_are_refused() {
        let release = file(&format!("rekindle-release 1\n{{{BODY}}}\n"), &[1]);
        assert!(Signed::<Channel>::parse(release.as_bytes()).is_err());
        let refusal = open(&release.replacen(" 1\n", " 3\n", 1), 1).unwrap_err().to_string();
        assert!(refusal.contains("format version 3"), "{refusal}");
    }
}
