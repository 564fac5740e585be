//! The host's configuration: one TOML file, to which flags may add.

use std::path::{Path, PathBuf};

use rekindle_format::PublicKey;
use rekindle_proto::{SOCKET_NAME, absolute_origin, default_state_dir, text_file};
use rekindle_trust::Domain;
use serde::Deserialize;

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
}

impl Config {
    /// Read if it exists and no other file is named.
    pub const DEFAULT_PATH: &str = "/etc/rekindle/rekindle.toml";

    /// Paths in the file are relative to its folder.
    pub fn read(path: &Path) -> Result<Self, String> {
        let mut config: Self = text_file::read(path)
            .and_then(|text| text_file::parse_toml(&text))
            .map_err(|why| format!("cannot use the configuration {path:?}: {why}"))?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let paths = config.trust.iter_mut().chain(&mut config.ca_certs);
        for path in paths.chain(&mut config.state_dir).chain(&mut config.socket) {
            *path = folder.join(&path);
        }
        for origin in &mut config.origins {
            *origin = absolute_origin(folder, origin);
        }
        Ok(config)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(default_state_dir)
    }

    pub fn socket(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(|| self.state_dir().join(SOCKET_NAME))
    }

    pub(crate) fn domains(&self) -> Result<Vec<Domain>, String> {
        if self.trust.is_empty() {
            let advice = "name a public key with --trust, or with `trust` in the configuration";
            return Err(format!("no key is trusted; {advice}"));
        }
        self.trust.iter().map(|path| read_key(path).map(Domain::of_key)).collect()
    }
}

fn read_key(path: &Path) -> Result<PublicKey, String> {
    text_file::read(path)
        .and_then(|text| PublicKey::from_pem(text.as_bytes()).map_err(|why| why.to_string()))
        .map_err(|why| format!("cannot use the key {path:?}: {why}"))
}
