//! Finds the host's daemon, or starts a private one inside this process.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_daemon::{Config, Daemon};
use rekindle_disk::drive::COMMAND_TIMEOUT;
use rekindle_disk::os::socket::is_alive;
use rekindle_disk::protocol::{Control, Refusal, client};

/// A private daemon runs for as long as a clone of its handle, or a sandbox on it, is left.
#[derive(Clone)]
pub struct DaemonHandle {
    socket: PathBuf,
    private: Option<Arc<Daemon>>,
}

impl DaemonHandle {
    /// The one that listens on the configured socket. It trusts only what it was started with.
    pub fn find(config: &Config) -> Option<Self> {
        let socket = config.socket();
        is_alive(&socket).then_some(Self { socket, private: None })
    }

    pub fn start_private(config: &Config) -> Result<Self, Refusal> {
        let daemon = Daemon::start_private(config)?;
        Ok(Self { socket: daemon.socket().to_owned(), private: Some(daemon.into()) })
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
