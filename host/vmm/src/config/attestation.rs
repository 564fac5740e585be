//! `/rekindle/attestation`, which gives a VM a TPM.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct AttestationConfig {
    /// That of a `rekindle attester`, which is first used at the start.
    pub socket: PathBuf,
    #[serde(default)]
    pub on_violation: OnViolation,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OnViolation {
    #[default]
    Report,
    Pause,
    Stop,
}
