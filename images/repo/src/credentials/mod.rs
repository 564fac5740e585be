//! Whose credentials a bucket or a registry is shown: the process's own, or one tenant's.
//!
//! Only the names of files are kept here, so a configuration can be printed. The files are read when
//! a server first asks, and again when it refuses, so a secret can be replaced under a running daemon.

pub(crate) mod aws;
mod docker;
mod program;

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use self::docker::{RegistryLogin, registry_login};

const MAX_FILE_SIZE: u64 = 1 << 20;

/// One tenant's credentials. What is missing here is never taken from the process: with nothing
/// named, requests are anonymous.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    /// A file like `~/.aws/credentials`. Its profiles may hold keys, and assume roles with them.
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
    /// The files that are named.
    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.aws_credentials, &mut self.docker_config].into_iter().flatten()
    }
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn in_home(path: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(path))
}

/// A file in its usual place may be absent; one that a tenant's configuration names may not.
fn read(path: &Path, is_optional: bool) -> Result<Option<String>, String> {
    let mut bytes = Vec::new();
    match crate::os::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
    {
        Err(error) if is_optional && error.kind() == ErrorKind::NotFound => Ok(None),
        Err(why) => Err(format!("cannot read {path:?}: {why}")),
        Ok(size) if size as u64 > MAX_FILE_SIZE => Err(format!("{path:?} is larger than 1 MiB")),
        Ok(_) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())),
    }
}
