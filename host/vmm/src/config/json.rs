//! Reads JSON so that each refusal names its field.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Context, Error, ensure};

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    let mut reader = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut reader).context("invalid JSON")?;
    reader.end().context("invalid JSON")?;
    Ok(value)
}

/// The fields of an object that its type does not name.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct OtherFields(BTreeMap<String, Value>);

impl OtherFields {
    /// Refuses them all, except that Firecracker's `unsupported` ones may be null or an empty
    /// list, which is how its clients say that they want none.
    pub fn refuse(&self, unsupported: &[&str]) -> Result<(), Error> {
        for (name, value) in &self.0 {
            ensure!(unsupported.contains(&name.as_str()), "unknown field `{name}`");
            let unused = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
            ensure!(unused, "`{name}` is not supported");
        }
        Ok(())
    }
}
