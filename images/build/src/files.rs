//! Bounded reads, and temporary files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Up to `limit` bytes from the start.
pub(crate) fn head(data: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    data.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}

pub(crate) fn read_head(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    head(File::open(path)?, limit)
}

pub(crate) fn temporary(scratch: &Path) -> io::Result<File> {
    tempfile::tempfile_in(scratch)
        .map_err(|why| io::Error::other(format!("cannot write to {scratch:?}: {why}")))
}

/// `path` as it is typed in a command that a message suggests.
pub(crate) fn shell_word(path: &Path) -> String {
    let path = if path.as_os_str().as_encoded_bytes().starts_with(b"-") {
        &Path::new(".").join(path)
    } else {
        path
    };
    let text = path.to_str().filter(|text| !text.contains(char::is_control));
    text.and_then(|text| shlex::try_quote(text).ok()).unwrap_or("FILE".into()).into_owned()
}
