//! Keys from the program that a profile's `credential_process` names.

use std::process::Command;

use object_store::aws::AwsCredential;
use serde::Deserialize;

use super::issued::IssuedKeys;
use crate::credentials::program;

#[derive(Deserialize)]
struct Answer {
    #[serde(rename = "Version")]
    version: u32,
    #[serde(flatten)]
    keys: IssuedKeys,
}

/// `line` is split as a shell would, and no shell sees it. Blocks.
pub(super) fn keys(line: &str) -> Result<AwsCredential, String> {
    let words = shlex::split(line).unwrap_or_default();
    let (name, arguments) = words.split_first().ok_or("its command has an open quote")?;
    // Its arguments may be secret.
    let output = program::run(Command::new(name).args(arguments), "");
    let output = output.map_err(|why| format!("{name:?} failed: {why}"))?;
    match serde_json::from_slice(&output.bytes) {
        _ if !output.is_success => Err(format!("{name:?} failed; run it to see why")),
        Ok(Answer { version: 1, keys }) => Ok(keys.into()),
        _ => Err(format!("{name:?} did not print keys as JSON of Version 1")),
    }
}
