//! What a publisher notes on a release, for people and for platforms.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const MAX_SIZE: usize = 16 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labels(pub BTreeMap<String, String>);

impl Labels {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn check(&self) -> Result<(), &'static str> {
        let is_key =
            |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_graphic() && c != '=');
        let size: usize = self.0.iter().map(|(key, value)| key.len() + value.len() + 2).sum();
        if !self.0.keys().all(|key| is_key(key)) {
            Err("a label's key must be printable ASCII, with no space")
        } else if self.0.values().any(|value| value.contains(char::is_control)) {
            Err("a label's value must hold no control characters")
        } else if size > MAX_SIZE {
            Err("its labels may have 16 KiB in all")
        } else {
            Ok(())
        }
    }
}
