//! Reads JSON so that each refusal names its field.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Context, Error, ensure};

const MAX_FILE_MIB: u64 = 16;

/// `path` may be a pipe.
pub fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    let mut json = Vec::new();
    let limit = MAX_FILE_MIB << 20;
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut json))
        .context(format!("cannot read {}", path.display()))?;
    ensure!(json.len() as u64 <= limit, "{} is over {MAX_FILE_MIB} MiB", path.display());
    Ok(json)
}

/// Takes an object only, although serde would read a list as its fields in order.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    ensure!(json.trim_ascii_start().starts_with(b"{"), "invalid JSON: expected an object");
    parse_any(json)
}

pub fn parse_any<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    let mut reader = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut reader).context("invalid JSON")?;
    reader.end().context("invalid JSON")?;
    Ok(value)
}
