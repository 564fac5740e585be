//! Which host a command means: a configuration file, and the settings that replace some of its own.

use std::io;
use std::path::{Path, PathBuf, absolute};

use rekindle_daemon::Config;
use rekindle_disk::config::absolute_origin;
use rekindle_disk::protocol::Refusal;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostSettings {
    pub origins: Vec<String>,
    pub trust: Vec<PathBuf>,
    pub ca_certs: Vec<PathBuf>,
    pub decrypt_with: Vec<PathBuf>,
    pub state_dir: Option<PathBuf>,
    /// By default, [`Config::DEFAULT_PATH`] if that exists.
    pub config: Option<PathBuf>,
}

impl HostSettings {
    pub fn config(&self) -> Result<Config, Refusal> {
        let default = Some(Path::new(Config::DEFAULT_PATH)).filter(|path| path.exists());
        let file = self.config.as_deref().or(default).map(Config::read);
        let mut config = file.transpose().map_err(Refusal::failed)?.unwrap_or_default();
        if self.state_dir.is_some() {
            // The configured socket belongs to a daemon on the configured folder.
            config.socket.take_if(|_| config.state_dir != self.state_dir);
            config.state_dir = self.state_dir.clone();
        }
        if !self.origins.is_empty() {
            config.origins = absolute_origins(&self.origins);
        }
        if !self.trust.is_empty() {
            config.trust = Some(self.trust.iter().cloned().map(Into::into).collect());
        }
        if !self.ca_certs.is_empty() {
            config.ca_certs.clone_from(&self.ca_certs);
        }
        if !self.decrypt_with.is_empty() {
            config.decrypt_with.clone_from(&self.decrypt_with);
        }
        Ok(config)
    }

    /// A running daemon trusts only what it was started with, so other trust needs another daemon.
    pub(crate) fn needs_own_daemon(&self) -> bool {
        !(self.trust.is_empty() && self.ca_certs.is_empty() && self.decrypt_with.is_empty())
    }

    /// The files of the age identities that serve `domain`.
    pub(crate) fn identities(&self, domain: Option<&str>) -> Vec<PathBuf> {
        let Ok(mut config) = self.config() else { return self.decrypt_with.clone() };
        match domain.and_then(|name| config.domains.remove(name)) {
            Some(tenant) => [tenant.decrypt_with, self.decrypt_with.clone()].concat(),
            None => config.decrypt_with,
        }
    }

    /// The same, for a process in any folder.
    pub(crate) fn absolute(&self) -> io::Result<Self> {
        let mut all = Self { origins: absolute_origins(&self.origins), ..self.clone() };
        let lists = [&mut all.trust, &mut all.ca_certs, &mut all.decrypt_with];
        for path in lists.into_iter().flatten().chain(&mut all.state_dir).chain(&mut all.config) {
            *path = absolute(&*path)?;
        }
        Ok(all)
    }
}

pub fn absolute_origins(origins: &[String]) -> Vec<String> {
    origins.iter().map(|origin| absolute_origin(Path::new(""), origin)).collect()
}
