//! What a container image says to run.

use serde::{Deserialize, Serialize};

use crate::FormatError;

/// Of all its texts, each with a terminator.
const MAX_SIZE: usize = 128 << 10;

/// The program is the first word of `entrypoint` and `command` put together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub entrypoint: Vec<String>,
    /// What a user's own arguments replace.
    pub command: Vec<String>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    /// `USER` or `USER:GROUP`, by name or number. Empty for root.
    pub user: String,
    pub working_dir: String,
}

impl Process {
    pub fn validate(&self) -> Result<(), FormatError> {
        let lists = [&self.entrypoint, &self.command, &self.env];
        let texts = || lists.into_iter().flatten().chain([&self.user, &self.working_dir]);
        let why = if texts().any(|text| text.contains('\0')) {
            "it holds a NUL"
        } else if texts().map(|text| text.len() + 1).sum::<usize>() > MAX_SIZE {
            "it is larger than 128 KiB"
        } else {
            return Ok(());
        };
        Err(FormatError::malformed("command or environment", why))
    }
}
