//! Ed25519 keys, in PKCS#8 and SPKI PEM as `openssl` writes them.

use derive_more::Display;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{
    DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey, KeypairBytes,
    PublicKeyBytes,
};
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};

use crate::FormatError;

pub type Signature = [u8; 64];

const KEYGEN: &str = "make a pair with `rekindle keygen signing-key`";
/// A mark by which to know another tool's key, and what to call that.
const FOREIGN_KEYS: [(&str, &str); 13] = [
    ("BEGIN OPENSSH", "an SSH key"),
    ("SSH2 ", "an SSH key"),
    ("PuTTY-User-Key", "an SSH key"),
    ("ssh-ed25519 ", "an SSH key"),
    ("ssh-rsa ", "an SSH key"),
    ("SIGSTORE PRIVATE KEY", "a cosign key"),
    ("COSIGN PRIVATE KEY", "a cosign key"),
    ("BEGIN PGP", "a PGP key"),
    ("AGE-SECRET-KEY-", "an age key"),
    ("untrusted comment:", "a minisign or signify key"),
    ("BEGIN RSA", "an RSA key"),
    ("BEGIN EC ", "an ECDSA key"),
    ("BEGIN CERTIFICATE", "a certificate"),
];

pub struct SecretKey(SigningKey);

impl SecretKey {
    /// `seed` must be secret and uniformly random.
    pub fn from_seed(seed: [u8; 32]) -> Self {
        Self(SigningKey::from_bytes(&seed))
    }

    pub fn from_pem(bytes: &[u8]) -> Result<Self, FormatError> {
        let what = "secret key";
        SigningKey::from_pkcs8_pem(&pem_section(bytes, "PRIVATE KEY", what)?)
            .map(Self)
            .map_err(|_| not_ed25519(what))
    }

    pub fn to_pem(&self) -> String {
        // OpenSSL 3.0 cannot read the variant that also holds the public key.
        let pair = KeypairBytes { secret_key: self.0.to_bytes(), public_key: None };
        pair.to_pkcs8_pem(LineEnding::LF).expect("32 bytes always encode").to_string()
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    pub fn sign(&self, message: &[u8]) -> Signature {
        self.0.sign(message).to_bytes()
    }
}

/// Shown in hexadecimal. A precision shortens it: `{:.16}`.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{}", hex::encode(_0))]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    pub fn from_pem(bytes: &[u8]) -> Result<Self, FormatError> {
        let what = "public key";
        VerifyingKey::from_public_key_pem(&pem_section(bytes, "PUBLIC KEY", what)?)
            .map(|key| Self(key.to_bytes()))
            .map_err(|_| not_ed25519(what))
    }

    pub fn to_pem(&self) -> String {
        PublicKeyBytes(self.0).to_public_key_pem(LineEnding::LF).expect("32 bytes always encode")
    }

    pub fn to_bytes(&self) -> [u8; 32] {
        self.0
    }

    pub(crate) fn from_hex(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self)
    }

    pub fn verifies(&self, message: &[u8], signature: &Signature) -> bool {
        VerifyingKey::from_bytes(&self.0)
            .and_then(|key| key.verify_strict(message, &signature.into()))
            .is_ok()
    }
}

fn not_ed25519(what: &'static str) -> FormatError {
    FormatError::malformed(what, format!("it is damaged, or is not an Ed25519 key; {KEYGEN}"))
}

/// The one section with this label, in strict form, whatever an editor did to its white space.
fn pem_section(bytes: &[u8], label: &str, what: &'static str) -> Result<String, FormatError> {
    let text = String::from_utf8_lossy(bytes);
    let begin = format!("-----BEGIN {label}-----");
    let end = format!("-----END {label}-----");
    let Some((body, rest)) = text.split_once(&begin).and_then(|(_, rest)| rest.split_once(&end))
    else {
        let foreign = FOREIGN_KEYS.iter().find(|(mark, _)| text.contains(mark));
        let why = if let Some((_, name)) = foreign {
            format!("it is {name}, and releases are signed with Ed25519 keys in PEM; {KEYGEN}")
        } else if text.contains("BEGIN ENCRYPTED PRIVATE KEY") {
            "it is an encrypted secret key".to_owned()
        } else if text.contains("BEGIN PRIVATE KEY") && label != "PRIVATE KEY" {
            "this is a secret key; name the .pub file beside it".to_owned()
        } else if text.contains("BEGIN PUBLIC KEY") && label != "PUBLIC KEY" {
            "this is a public key; name the file without .pub".to_owned()
        } else {
            format!(
                "it has no complete \"{label}\" section in UTF-8 PEM; copy it again, or {KEYGEN}"
            )
        };
        return Err(FormatError::malformed(what, why));
    };
    if rest.contains(&begin) {
        return Err(FormatError::malformed(what, "it holds several keys; use a file for each"));
    }
    let body: Vec<char> = body.chars().filter(|c| !c.is_whitespace()).collect();
    let lines: Vec<String> = body.chunks(64).map(String::from_iter).collect();
    Ok(format!("{begin}\n{}\n{end}\n", lines.join("\n")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_read_as_editors_save_them() {
        let key = SecretKey::from_seed([7; 32]);
        let edits: [fn(String) -> String; 4] = [
            |pem| pem,
            |pem| pem.replace('\n', " \r\n"),
            |pem| format!("\u{feff}# the build key\n\n{pem}\n\n"),
            |pem| pem.replace('\n', "\n    "),
        ];
        for edit in edits {
            let secret = SecretKey::from_pem(edit(key.to_pem()).as_bytes()).unwrap();
            assert_eq!(secret.public(), key.public());
            let public = PublicKey::from_pem(edit(key.public().to_pem()).as_bytes());
            assert_eq!(public, Ok(key.public()));
        }
    }

    #[test]
    fn the_wrong_half_of_a_pair_is_named() {
        let key = SecretKey::from_seed([7; 32]);
        let refusal = PublicKey::from_pem(key.to_pem().as_bytes()).unwrap_err();
        assert!(refusal.to_string().contains("this is a secret key"));
        let refusal = SecretKey::from_pem(key.public().to_pem().as_bytes()).err().unwrap();
        assert!(refusal.to_string().contains("this is a public key"));
    }
}
