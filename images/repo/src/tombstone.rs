//! What a repository remembers of deleted releases and channels. Hosts remember their numbers, and
//! refuse any that do not rise, so a name that is published again goes on where it left off.

use rekindle_format::{FormatError, ImageName, MAX_VERSION, layout};
use serde::{Deserialize, Serialize};

use crate::Repository;
use crate::error::Result;

/// Each number is the highest among those deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tombstone {
    pub version: u64,
    pub min_version: u64,
    pub sequence: u64,
    /// Whether `version` was.
    pub encrypted: bool,
}

impl Tombstone {
    pub(crate) fn merge(self, other: Self) -> Self {
        let later = if other.version > self.version { other } else { self };
        Self {
            min_version: self.min_version.max(other.min_version),
            sequence: self.sequence.max(other.sequence),
            ..later
        }
    }

    pub(crate) fn encode(&self) -> String {
        let json = serde_json::to_string(self).expect("it holds only numbers");
        format!("{}{json}\n", layout::TOMBSTONE_HEADER)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let json = bytes.strip_prefix(layout::TOMBSTONE_HEADER.as_bytes())?;
        let found: Self = serde_json::from_slice(json).ok()?;
        (found.version.max(found.sequence) <= MAX_VERSION).then_some(found)
    }
}

impl Repository {
    pub fn tombstone(&self, name: &ImageName) -> Result<Option<Tombstone>> {
        let path = layout::tombstone(name);
        let Some(bytes) = self.store.read(&path)? else { return Ok(None) };
        let cause = || FormatError::malformed("record of deletions", "it is not understood");
        Tombstone::decode(&bytes).map(Some).ok_or_else(|| self.damaged(&path, cause()))
    }
}
