//! Key files. A key is never overwritten, appears whole, and is never readable by others.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rekindle_format::SecretKey;
use serde::Serialize;

use crate::BuildError;

const MAX_KEY_FILE: u64 = 64 << 10;

#[derive(Clone, Debug, Serialize)]
pub struct KeygenReport {
    pub secret_path: PathBuf,
    pub public_path: PathBuf,
    /// In hexadecimal, as signatures name it.
    pub public_key: String,
}

/// Writes a new secret key to `path`, and its public half to `path` with `.pub` appended.
pub fn keygen(path: &Path) -> Result<KeygenReport, BuildError> {
    let mut public_path = path.to_owned();
    public_path.as_mut_os_string().push(".pub");
    if let Some(taken) = [path, &public_path].iter().find(|path| path.symlink_metadata().is_ok()) {
        return Err(BuildError::KeyExists(taken.to_path_buf()));
    }
    let refusal = |path: &Path, cause: io::Error| match cause.kind() {
        ErrorKind::AlreadyExists => BuildError::KeyExists(path.to_owned()),
        _ => BuildError::KeyWrite { path: path.to_owned(), cause },
    };

    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(|why| refusal(path, io::Error::other(why.to_string())))?;
    let key = SecretKey::from_seed(seed);
    create(path, &key.to_pem(), 0o600).map_err(|cause| refusal(path, cause))?;
    if let Err(cause) = create(&public_path, &key.public().to_pem(), 0o644) {
        // Half a pair would only be in the way of the next attempt.
        let _ = fs::remove_file(path);
        return Err(refusal(&public_path, cause));
    }
    Ok(KeygenReport {
        secret_path: path.to_owned(),
        public_path,
        public_key: key.public().to_string(),
    })
}

/// `path` may be a pipe, so that a key from a secret store need not touch a disk.
pub fn read_secret_key(path: &Path) -> Result<SecretKey, BuildError> {
    let refuse = |why: String| BuildError::KeyRead { path: path.to_owned(), why };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_KEY_FILE).read_to_end(&mut bytes))
        .map_err(|why| refuse(format!("{why}; name a file that `rekindle keygen` wrote")))?;
    SecretKey::from_pem(&bytes).map_err(|why| refuse(why.to_string()))
}

fn create(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().ok_or(ErrorKind::IsADirectory)?;
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder)
        // The error would name the temporary file, which means nothing to the user.
        .map_err(|error| error.kind())?;
    file.as_file_mut().write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(&path)?;
    File::open(folder)?.sync_all()
}
