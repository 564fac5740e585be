//! Finds the host's daemon, or starts a private one inside this process.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_daemon::{Config, Daemon};
use rekindle_disk::drive::COMMAND_TIMEOUT;
use rekindle_disk::os::socket::is_alive;
use rekindle_disk::protocol::{Control, Refusal, client};

use crate::host::HostSettings;

/// A private daemon runs for as long as a clone of its handle, or a sandbox on it, is left.
#[derive(Clone)]
pub struct DaemonHandle {
    socket: PathBuf,
    private: Option<Arc<Daemon>>,
    /// By these, a fork finds or starts one like it.
    pub(crate) settings: HostSettings,
}

impl DaemonHandle {
    /// The running one, unless `settings` bring keys or certificates of their own.
    pub fn of_host(settings: &HostSettings) -> Result<Self, Refusal> {
        let mut config = settings.config()?;
        let daemon = if settings.needs_own_daemon() {
            // It serves only this command, whichever domain that names.
            for domain in config.domains.values_mut().filter(|domain| !domain.public) {
                domain.decrypt_with.extend_from_slice(&settings.decrypt_with);
            }
            Self::start_private(&config)
        } else {
            Self::find_or_start(&config)
        };
        Ok(Self { settings: settings.clone(), ..daemon? })
    }

    /// The one that listens on the configured socket. It trusts only what it was started with.
    pub fn find(config: &Config) -> Option<Self> {
        let socket = config.socket();
        is_alive(&socket).then_some(Self { socket, private: None, settings: on_folder_of(config) })
    }

    /// One that another process keeps running.
    pub(crate) fn at(socket: PathBuf) -> Self {
        Self { socket, private: None, settings: HostSettings::default() }
    }

    pub fn start_private(config: &Config) -> Result<Self, Refusal> {
        let daemon = Daemon::start_private(config)?;
        let socket = daemon.socket().to_owned();
        Ok(Self { socket, private: Some(daemon.into()), settings: on_folder_of(config) })
    }

    pub fn find_or_start(config: &Config) -> Result<Self, Refusal> {
        Self::find(config).map_or_else(|| Self::start_private(config), Ok)
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn is_private(&self) -> bool {
        self.private.is_some()
    }

    pub fn call(&self, request: Control) -> Result<Control, Refusal> {
        client::call(&self.socket, &request, COMMAND_TIMEOUT).map(|(reply, _)| reply)
    }
}

fn on_folder_of(config: &Config) -> HostSettings {
    HostSettings { state_dir: config.state_dir.clone(), ..HostSettings::default() }
}
