//! The host's configuration: one TOML file, which `docs/operating.md` describes.

mod identities;
mod key;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rekindle_disk::config::{
    ByteSize, Period, SOCKET_NAME, default_state_dir, resolve_origin, resolve_path, text_file,
};
use rekindle_repo::Credentials;
use rekindle_trust::Denial;
use serde::{Deserialize, Deserializer};

pub use self::identities::read_identities;
pub use self::key::KeyConfig;

const SMALLEST_CACHE: ByteSize = ByteSize(8 << 20);
const SMALLEST_POOL: ByteSize = ByteSize(2 << 20);
const DEFAULT_EXPIRY_WARNING: Duration = Duration::from_secs(14 * 86_400);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    pub state_dir: Option<PathBuf>,
    /// By default, in the state folder.
    pub socket: Option<PathBuf>,
    /// Each key is its own trust domain. Unlike none, an empty list does not hand the requests that
    /// name no domain to the only named one.
    pub trust: Option<Vec<KeyConfig>>,
    /// For every domain.
    pub deny: Vec<Denial>,
    pub expiry_warning: Option<Period>,
    pub tpm: Option<TpmConfig>,
    pub origins: Vec<String>,
    pub ca_certs: Vec<PathBuf>,
    /// Files of age identities, for the keys of `trust`.
    #[serde(deserialize_with = "one_or_more")]
    pub decrypt_with: Vec<PathBuf>,
    pub cache_limit: Option<ByteSize>,
    pub keep_free: Option<ByteSize>,
    pub overlay_quota: Option<ByteSize>,
    /// Memory for verified blocks. Zero turns the pool off.
    pub pool_limit: Option<ByteSize>,
    /// Bytes per second, for all healers together.
    pub heal_bandwidth: Option<ByteSize>,
    /// How often the channels in use are looked up.
    pub refresh: Option<Period>,
    pub stage_updates: Option<bool>,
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

/// A tenant. It inherits only `deny` from the top level, and none of the daemon's own credentials.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DomainConfig {
    pub trust: Vec<KeyConfig>,
    #[serde(default)]
    pub deny: Vec<Denial>,
    #[serde(default)]
    pub origins: Vec<String>,
    #[serde(default)]
    pub ca_certs: Vec<PathBuf>,
    #[serde(default)]
    pub credentials: Credentials,
    #[serde(default, deserialize_with = "one_or_more")]
    pub decrypt_with: Vec<PathBuf>,
    /// All other domains may use the blocks that it holds.
    #[serde(default)]
    pub public: bool,
}

fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected the path of an age identity, or a list of them")]
    enum Paths {
        One(PathBuf),
        More(Vec<PathBuf>),
    }

    Ok(match Paths::deserialize(deserializer)? {
        Paths::One(path) => vec![path],
        Paths::More(paths) => paths,
    })
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct TpmConfig {
    pub device: String,
    pub index: u32,
    pub secret_file: Option<PathBuf>,
}

impl Default for TpmConfig {
    fn default() -> Self {
        // "RK", among the indexes that the TCG leaves to a TPM's owner.
        Self { device: "/dev/tpmrm0".to_owned(), index: 0x0180_524b, secret_file: None }
    }
}

impl Config {
    /// Read if it exists and no other file is named.
    pub const DEFAULT_PATH: &str = "/etc/rekindle/rekindle.toml";

    /// Paths in the file are relative to its folder.
    pub fn read(path: &Path) -> Result<Self, String> {
        let refuse = |why| format!("cannot use the configuration {path:?}: {why}");
        let mut config = text_file::read(path)
            .and_then(|text| text_file::parse_toml(&text))
            .and_then(Self::validated)
            .map_err(refuse)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let mut keys: Vec<_> = config.trust.iter_mut().flatten().collect();
        let mut paths: Vec<_> =
            config.ca_certs.iter_mut().chain(&mut config.decrypt_with).collect();
        paths.extend(config.tpm.iter_mut().flat_map(|tpm| &mut tpm.secret_file));
        paths.extend(config.state_dir.iter_mut().chain(&mut config.socket));
        let mut origins: Vec<_> = config.origins.iter_mut().collect();
        for domain in config.domains.values_mut() {
            paths.extend(domain.credentials.paths_mut());
            keys.extend(&mut domain.trust);
            paths.extend(domain.ca_certs.iter_mut().chain(&mut domain.decrypt_with));
            origins.extend(&mut domain.origins);
        }
        paths.extend(keys.into_iter().map(|entry| &mut entry.key));
        for path in paths {
            *path = resolve_path(folder, path).map_err(refuse)?;
        }
        for origin in origins {
            *origin = resolve_origin(folder, origin).map_err(refuse)?;
        }
        Ok(config)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(default_state_dir)
    }

    pub fn socket(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(|| self.state_dir().join(SOCKET_NAME))
    }

    pub(crate) fn expiry_warning(&self) -> Duration {
        self.expiry_warning.map_or(DEFAULT_EXPIRY_WARNING, |period| period.0)
    }

    /// The settings that differ in `new`, and that a running daemon cannot change.
    pub(crate) fn needs_restart_for(&self, new: &Self) -> Vec<String> {
        // It takes the struct apart, so that a new setting must join one of the two lists.
        macro_rules! changed {
            ($($fixed:ident),*; $($reloaded:ident),*) => {{
                let Self { $($fixed,)* $($reloaded: _,)* } = new;
                [$((*$fixed != self.$fixed).then(|| stringify!($fixed).to_owned())),*]
            }};
        }
        let changed = changed!(
            state_dir, socket, expiry_warning, tpm, cache_limit, keep_free, overlay_quota,
            pool_limit, heal_bandwidth, refresh, stage_updates, metrics_listen, log_format;
            trust, deny, origins, ca_certs, decrypt_with, domains
        );
        changed.into_iter().flatten().collect()
    }

    fn validated(self) -> Result<Self, String> {
        if self.cache_limit.is_some_and(|limit| limit < SMALLEST_CACHE) {
            return Err(format!("cache_limit must be at least {SMALLEST_CACHE}"));
        }
        if self.pool_limit.is_some_and(|limit| limit.0 != 0 && limit < SMALLEST_POOL) {
            return Err(format!("pool_limit must be 0, or at least {SMALLEST_POOL}"));
        }
        if self.heal_bandwidth == Some(ByteSize(0)) {
            return Err("heal_bandwidth must be above zero".to_owned());
        }
        if self.refresh.is_some_and(|refresh| refresh.0.is_zero()) {
            return Err("refresh must be above zero".to_owned());
        }
        for (name, domain) in &self.domains {
            if domain.public && !domain.decrypt_with.is_empty() {
                return Err(format!(
                    "the domain {name} lends all its blocks, so it cannot have decrypt_with"
                ));
            }
        }
        Ok(self)
    }
}
