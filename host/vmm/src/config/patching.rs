//! `/rekindle/patching`, without which a VM takes no live patch.

use std::ops::Not;

use rekindle_disk::config::{ImageSpec, Period};
use rekindle_format::ImageRef;
use serde::{Deserialize, Serialize};

/// A patch is small, and a request for one holds a thread.
const DEADLINE: Period = Period::seconds(60);

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PatchingConfig {
    #[serde(default)]
    pub at_boot: Vec<PatchName>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PatchName {
    pub name: ImageRef,
    pub domain: Option<String>,
    pub origins: Option<Vec<String>>,
}

/// The body of `PUT /rekindle/patches/apply`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ApplyBody {
    pub name: ImageRef,
    pub domain: Option<String>,
    pub origins: Option<Vec<String>>,
    /// Keep a service patch even if no process has its build now.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub allow_idle: bool,
    /// A VM that has no use for the request answers `skipped`, with the reason, in place of an error.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub skip_unfit: bool,
}

/// The body of `PUT /rekindle/patches/revert`.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RevertBody {
    pub name: ImageRef,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub skip_unfit: bool,
}

impl ApplyBody {
    pub(crate) fn patch(&self) -> PatchName {
        let Self { name, domain, origins, .. } = self.clone();
        PatchName { name, domain, origins }
    }
}

impl PatchName {
    /// What it leaves out is as for `drive`.
    pub(super) fn spec(&self, drive: Option<&ImageSpec>) -> ImageSpec {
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
