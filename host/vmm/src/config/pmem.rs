//! `/pmem/{id}`: a host file that the guest maps as memory.

use std::path::PathBuf;

use rekindle_devices::limiter::Limits;
use serde::{Deserialize, Serialize};

use super::drive::is_descriptor;
use crate::error::{Error, ensure};

/// As in Firecracker, its file is opened only when the device is made.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PmemConfig {
    pub id: String,
    pub path_on_host: PathBuf,
    #[serde(default)]
    pub root_device: bool,
    #[serde(default)]
    pub read_only: bool,
    pub rate_limiter: Option<Limits>,
}

impl PmemConfig {
    pub(super) fn check(mut self) -> Result<Self, Error> {
        // The guest reads a mapping without the monitor, which so has no chance to hash it.
        ensure!(
            !is_descriptor(&self.path_on_host),
            "pmem {} names a signed image, and pmem cannot be verified; attach it as a drive",
            self.id
        );
        self.rate_limiter = Limits::merge(None, self.rate_limiter);
        Ok(self)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PmemPatch {
    pub id: String,
    pub rate_limiter: Option<Limits>,
}
