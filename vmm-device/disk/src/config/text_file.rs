//! Small files that people write, read as their editors save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use serde::de::DeserializeOwned;

const MAX_SIZE: u64 = 1 << 20;

/// The text, without a byte order mark. A FIFO that nobody writes to is an empty file.
pub fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let open = || {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::open(path, flags, Mode::empty())?;
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        Ok(File::from(file))
    };
    open()
        .and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes))
        .map_err(|why| why.to_string())?;
    if bytes.len() as u64 > MAX_SIZE {
        return Err("it is larger than 1 MiB".to_owned());
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err("it is not text in UTF-8 or UTF-16; save it as UTF-8".to_owned()),
    }
}

/// An error names the line.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    toml::from_str(text).map_err(|error| {
        let message = error.message().replace(char::is_control, " ");
        match error.span().filter(|span| span.end > 0).and_then(|span| text.get(..span.start)) {
            Some(before) => format!("line {}: {message}", before.split('\n').count()),
            None => message,
        }
    })
}
