//! Key files. A secret one is never readable by others.

use std::io;
use std::path::{Path, PathBuf};

use rekindle_format::SecretKey;
use serde::Serialize;

use super::key_finder::DER_MARKER;
use crate::files::{read_head, shell_word};
use crate::{BuildError, OutputFile};

const MAX_KEY_FILE: u64 = 64 << 10;

#[derive(Clone, Debug, Serialize)]
pub struct KeygenReport {
    pub secret_path: PathBuf,
    pub public_path: PathBuf,
    /// In hexadecimal, as signatures name it.
    pub public_key: String,
}

/// Writes a new secret key to `path`, and its public half to `path` with `.pub` appended.
pub fn keygen(path: &Path, overwrite: bool) -> Result<KeygenReport, BuildError> {
    let mut public_path = path.to_owned();
    public_path.as_mut_os_string().push(".pub");
    let secret_file = OutputFile::new(path, None, overwrite)?;
    let public_file = OutputFile::new(&public_path, None, overwrite)?;

    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(|why| BuildError::Output {
        path: path.to_owned(),
        cause: io::Error::other(why.to_string()),
    })?;
    let key = SecretKey::from_seed(seed);
    OutputFile::write_all(&[
        (&secret_file, key.to_pem().as_bytes(), 0o600),
        (&public_file, key.public().to_pem().as_bytes(), 0o644),
    ])?;
    Ok(KeygenReport {
        secret_path: path.to_owned(),
        public_path,
        public_key: key.public().to_string(),
    })
}

/// `path` may be a pipe, so that a key from a secret store need not touch a disk.
pub fn read_secret_key(path: &Path) -> Result<SecretKey, BuildError> {
    let refuse = |why: String| BuildError::KeyRead { path: path.to_owned(), why };
    let bytes = read_head(path, MAX_KEY_FILE)
        .map_err(|why| refuse(format!("{why}; name a file that `rekindle keygen` wrote")))?;
    SecretKey::from_pem(&bytes).map_err(|why| {
        let has = |mark: &[u8]| memchr::memmem::find(&bytes, mark).is_some();
        let converter = |flags| format!("--key <(openssl pkey {flags} {})", shell_word(path));
        refuse(if has(b"BEGIN ENCRYPTED PRIVATE KEY") {
            format!("it is encrypted; in bash, pass it as: {}", converter("-in"))
        } else if has(DER_MARKER) {
            format!("it is in DER, not PEM; in bash, pass it as: {}", converter("-inform DER -in"))
        } else {
            why.to_string()
        })
    })
}
