//! The host's configuration: one TOML file, which `docs/operating.md` describes.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use rekindle_proto::{
    ByteSize, Period, SOCKET_NAME, absolute_origin, default_state_dir, text_file,
};
use rekindle_repo::Credentials;
use serde::Deserialize;

const SMALLEST_CACHE: ByteSize = ByteSize(8 << 20);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    pub state_dir: Option<PathBuf>,
    /// By default, in the state folder.
    pub socket: Option<PathBuf>,
    /// Files of public keys, each its own trust domain.
    pub trust: Vec<PathBuf>,
    pub origins: Vec<String>,
    pub ca_certs: Vec<PathBuf>,
    pub cache_limit: Option<ByteSize>,
    pub keep_free: Option<ByteSize>,
    pub overlay_quota: Option<ByteSize>,
    /// Bytes per second, for all healers together.
    pub heal_bandwidth: Option<ByteSize>,
    /// How often the channels in use are looked up.
    pub refresh: Option<Period>,
    pub metrics_listen: Option<SocketAddr>,
    pub log_format: LogFormat,
    pub domains: BTreeMap<String, DomainConfig>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// A tenant. It inherits nothing from the top level, nor from the daemon's own credentials.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct DomainConfig {
    pub trust: Vec<PathBuf>,
    pub origins: Vec<String>,
    pub ca_certs: Vec<PathBuf>,
    pub credentials: Credentials,
}

impl Config {
    /// Read if it exists and no other file is named.
    pub const DEFAULT_PATH: &str = "/etc/rekindle/rekindle.toml";

    /// Paths in the file are relative to its folder.
    pub fn read(path: &Path) -> Result<Self, String> {
        let mut config = text_file::read(path)
            .and_then(|text| text_file::parse_toml(&text))
            .and_then(Self::validated)
            .map_err(|why| format!("cannot use the configuration {path:?}: {why}"))?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let mut paths: Vec<_> = config.trust.iter_mut().chain(&mut config.ca_certs).collect();
        paths.extend(config.state_dir.iter_mut().chain(&mut config.socket));
        let mut origins: Vec<_> = config.origins.iter_mut().collect();
        for domain in config.domains.values_mut() {
            domain.credentials.resolve_against(folder);
            paths.extend(domain.trust.iter_mut().chain(&mut domain.ca_certs));
            origins.extend(&mut domain.origins);
        }
        paths.into_iter().for_each(|path| *path = folder.join(&path));
        origins.into_iter().for_each(|origin| *origin = absolute_origin(folder, origin));
        Ok(config)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(default_state_dir)
    }

    pub fn socket(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(|| self.state_dir().join(SOCKET_NAME))
    }

    fn validated(self) -> Result<Self, String> {
        if self.cache_limit.is_some_and(|limit| limit < SMALLEST_CACHE) {
            return Err(format!("cache_limit must be at least {SMALLEST_CACHE}"));
        }
        if self.heal_bandwidth == Some(ByteSize(0)) {
            return Err("heal_bandwidth must be above zero".to_owned());
        }
        if self.refresh.is_some_and(|refresh| refresh.0.is_zero()) {
            return Err("refresh must be above zero".to_owned());
        }
        Ok(self)
    }
}
