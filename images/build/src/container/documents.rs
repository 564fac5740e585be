//! What matters to us of the JSON documents in an image, by OCI's and by Docker's conventions.
//! Their writers use `null` freely, hence the options.

use std::collections::BTreeMap;
use std::fmt;

use rekindle_format::Process;
use serde::Deserialize;

use super::digests::BlobDigest;

/// An index has `manifests`. An image's manifest has `config` and `layers`.
#[derive(Deserialize)]
pub(super) struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub(super) struct Descriptor {
    pub digest: BlobDigest,
    pub size: u64,
    pub platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub fn names(&self) -> Vec<&str> {
        let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
        keys.iter().filter_map(|key| Some(self.annotations.as_ref()?.get(*key)?.as_str())).collect()
    }
}

#[derive(Deserialize)]
pub(super) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    pub fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }

    /// Whether it needs instructions that some hosts lack.
    pub fn is_demanding(&self) -> bool {
        !matches!(self.variant.as_deref(), None | Some("" | "v1"))
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.20}/{:.20}", self.os, self.architecture)
    }
}

/// An element of the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct DockerSaveManifest {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub(super) struct Config {
    #[serde(flatten)]
    pub platform: Platform,
    pub config: Option<RunConfig>,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub(super) struct RootFs {
    /// The digests of the layers, without their compression.
    pub diff_ids: Option<Vec<BlobDigest>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct RunConfig {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
}

impl From<RunConfig> for Process {
    fn from(config: RunConfig) -> Self {
        Self {
            entrypoint: config.entrypoint.unwrap_or_default(),
            command: config.cmd.unwrap_or_default(),
            env: config.env.unwrap_or_default(),
            user: config.user.unwrap_or_default(),
            working_dir: config.working_dir.unwrap_or_default(),
        }
    }
}
