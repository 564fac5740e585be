//! Starts and stops the daemon.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_disk::os::socket::Socket;
use rekindle_disk::protocol::{Refusal, Reloaded};
use tokio::runtime::Runtime;

use crate::host::Host;
use crate::listener::Listener;
use crate::reload::{Reread, Settings};
use crate::{Config, housekeeping, metrics};

/// Serves until it is dropped.
pub struct Daemon {
    host: Arc<Host>,
    listener: Listener,
    metrics: Option<SocketAddr>,
    runtime: Option<Runtime>,
}

impl Daemon {
    /// The host's service, on the socket that `config` names. It waits for no origin.
    /// `reread` gives the configuration as it is at each reload.
    pub fn start(
        config: &Config,
        reread: impl Fn() -> Result<Config, Refusal> + Send + 'static,
    ) -> Result<Self, Refusal> {
        let mut daemon = Self::listen(config, Box::new(reread), config.socket(), false)?;
        let host = &daemon.host;
        daemon.metrics =
            config.metrics_listen.map(|address| metrics::serve(host, address)).transpose()?;
        host.grants.restore(host);
        host.state.cache.enforce();
        host.watchlist.restore(host);
        host.runtime.spawn(housekeeping::run(host.clone()));
        Ok(daemon)
    }

    /// One command's own daemon, on a socket that leaves nothing behind.
    pub fn start_private(config: &Config) -> Result<Self, Refusal> {
        let name = format!("@rekindle-{}-{:016x}", std::process::id(), fastrand::u64(..));
        let same = config.clone();
        Self::listen(config, Box::new(move || Ok(same.clone())), name.into(), true)
    }

    /// It logs how that went.
    pub fn reload(&self) -> Result<Reloaded, Refusal> {
        self.host.reload()
    }

    pub fn socket(&self) -> &Path {
        self.listener.socket.path()
    }

    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics
    }

    fn listen(
        config: &Config,
        reread: Reread,
        path: PathBuf,
        is_private: bool,
    ) -> Result<Self, Refusal> {
        let cannot_start = |why| Refusal::failed(format!("cannot start the daemon: {why}"));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(if is_private { 1 } else { cores.min(4) })
            .thread_name("origins")
            .enable_all()
            .build()
            .map_err(cannot_start)?;
        let settings = Settings { at_start: config.clone(), reread };
        let host =
            Arc::new(Host::new(settings, path.clone(), runtime.handle().clone(), is_private)?);
        let socket = Socket::bind(&path).map_err(Refusal::failed)?;
        let listener = Listener::start(&host, socket, None).map_err(cannot_start)?;
        Ok(Self { host, listener, metrics: None, runtime: Some(runtime) })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.host.workers.pool.stop();
        // A read of a folder that hangs must not keep the process alive.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
