//! `/rekindle/patching`, without which a VM takes no live patch.

use rekindle_disk::config::{ImageSpec, Period};
use rekindle_format::ImageRef;
use serde::Deserialize;

use super::{Backing, Config};

/// A patch is small, and a request for one holds a thread.
const DEADLINE: Period = Period::seconds(60);

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PatchingConfig {
    #[serde(default)]
    pub at_boot: Vec<PatchName>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PatchName {
    name: ImageRef,
    domain: Option<String>,
    origins: Option<Vec<String>>,
}

impl PatchName {
    /// What it leaves out is as for the VM's first verified drive.
    pub fn spec(&self, config: &Config) -> ImageSpec {
        let drive = config.drives().find_map(|drive| match &drive.backing {
            Backing::Verified(spec) => Some(spec),
            _ => None,
        });
        ImageSpec {
            domain: self.domain.clone().or_else(|| drive?.domain.clone()),
            origins: self
                .origins
                .clone()
                .or(drive.map(|it| it.origins.clone()))
                .unwrap_or_default(),
            deadline: Some(DEADLINE),
            ..ImageSpec::new(self.name.clone())
        }
    }
}
