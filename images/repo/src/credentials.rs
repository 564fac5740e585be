//! Whose credentials a bucket or a registry is shown: the process's own, or one tenant's.
//!
//! Only the names of files are kept here, so a configuration can be printed. The files are read when
//! a server first asks, and again when it refuses, so a secret can be replaced under a running daemon.

use std::path::{Path, PathBuf};

use serde::Deserialize;

/// One tenant's credentials. What is missing here is never taken from the process: with nothing
/// named, requests are anonymous.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    /// A file like `~/.aws/credentials`.
    pub aws_credentials: Option<PathBuf>,
    /// The section of that file. By default, `default`.
    pub aws_profile: Option<String>,
    /// By default, `us-east-1`.
    pub aws_region: Option<String>,
    /// The URL of an S3-compatible server. By default, Amazon's.
    pub aws_endpoint: Option<String>,
    /// A file like `~/.docker/config.json`. The helper programs that it names are not run, because
    /// they would answer for the process.
    pub docker_config: Option<PathBuf>,
}

impl Credentials {
    /// Makes relative paths start at `folder`.
    pub fn resolve_against(&mut self, folder: &Path) {
        for path in [&mut self.aws_credentials, &mut self.docker_config].into_iter().flatten() {
            *path = folder.join(&path);
        }
    }
}
