//! The sealed part of a manifest: an age file, for X25519 recipients.

use std::fmt;
use std::io::{self, Read, Write};
use std::str::FromStr;

use age::{DecryptError, Decryptor, Encryptor, x25519};
use base64::prelude::{BASE64_STANDARD, Engine};
use rekindle_format::{FormatError, Manifest};

const SECRET_PREFIX: &str = "AGE-SECRET-KEY-";

/// Why a release cannot be decrypted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error(
        "it is encrypted, and no key was given; name an age identity with --decrypt-with, or with \
         `decrypt_with` in the configuration"
    )]
    NoKey,
    #[error(
        "it is encrypted, and the key is the wrong one: it was not published for {0}; use another \
         identity, or have it published with that recipient"
    )]
    WrongKey(String),
    #[error(transparent)]
    Format(#[from] FormatError),
}

#[derive(Clone, Debug)]
pub struct Recipient(x25519::Recipient);

impl FromStr for Recipient {
    type Err = &'static str;

    /// The error does not quote `text`, which may be a secret key.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.to_ascii_uppercase().contains(SECRET_PREFIX) {
            return Err("it is a secret key; `age-keygen -y FILE` prints its recipient");
        }
        let why = "it is not an X25519 recipient of age, such as `age-keygen -y FILE` prints";
        text.trim().parse().map(Self).map_err(|_| why)
    }
}

impl fmt::Display for Recipient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The manifest to sign. `manifest` has its secrets.
pub fn seal(manifest: &Manifest, recipients: &[Recipient]) -> Result<Manifest, FormatError> {
    let encrypt = |plain: &[u8]| {
        let encryptor = Encryptor::with_recipients(recipients.iter().map(|it| &it.0 as _));
        let mut writer = encryptor.map_err(io::Error::other)?.wrap_output(Vec::new())?;
        writer.write_all(plain)?;
        writer.finish().map(|file| BASE64_STANDARD.encode(file))
    };
    manifest.seal(|plain| encrypt(plain).map_err(|why| FormatError::malformed("recipient", why)))
}

#[derive(Clone, Default)]
pub struct Identities(Vec<x25519::Identity>);

impl fmt::Debug for Identities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Identities({})", self.recipients())
    }
}

impl Identities {
    /// Adds those of a file as `age-keygen` writes it.
    pub fn add(&mut self, file: &str) -> Result<(), String> {
        let advice = "make one with `age-keygen -o FILE`";
        let lines = file.trim_start_matches('\u{feff}').lines().map(str::trim);
        let before = self.0.len();
        for (number, line) in (1..).zip(lines) {
            if line.starts_with("age1") {
                return Err("it holds a recipient; name the file with the secret key".to_owned());
            } else if !line.is_empty() && !line.starts_with('#') {
                let refuse =
                    |_| format!("line {number} is not an X25519 identity of age; {advice}");
                self.0.push(line.parse().map_err(refuse)?);
            }
        }
        if self.0.len() > before { Ok(()) } else { Err(format!("it holds no identity; {advice}")) }
    }

    /// The whole manifest. One that is not sealed is returned as it is.
    pub fn unseal(&self, manifest: &Manifest) -> Result<Manifest, KeyError> {
        let Some(sealed) = manifest.sealed.as_ref().filter(|_| manifest.is_sealed()) else {
            return Ok(manifest.clone());
        };
        if self.0.is_empty() {
            return Err(KeyError::NoKey);
        }
        let damaged = || FormatError::malformed("release", "its encrypted part is no age file");
        let file = BASE64_STANDARD.decode(sealed).map_err(|_| damaged())?;
        let decryptor = Decryptor::new_buffered(&file[..]).map_err(|_| damaged())?;
        let mut reader = match decryptor.decrypt(self.0.iter().map(|it| it as _)) {
            Err(DecryptError::NoMatchingKeys) => return Err(KeyError::WrongKey(self.recipients())),
            reader => reader.map_err(|_| damaged())?,
        };
        let mut plain = Vec::new();
        reader.read_to_end(&mut plain).map_err(|_| damaged())?;
        Ok(manifest.unseal(&plain)?)
    }

    /// Enough of each to tell which it is.
    fn recipients(&self) -> String {
        let short = |it: &x25519::Identity| format!("{:.16}...", it.to_public().to_string());
        Vec::from_iter(self.0.iter().take(4).map(short)).join(" or ")
    }
}
