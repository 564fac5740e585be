//! Starts and stops the daemon.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_disk::os::socket::Socket;
use rekindle_disk::protocol::{Refusal, Reloaded};
use tokio::runtime::Runtime;

use super::host::{Host, ReadConfig};
use super::listener::Listener;
use super::{dispatch, housekeeping, metrics, reload, status};
use crate::Config;

/// Serves until it is dropped.
pub struct Daemon {
    host: Arc<Host>,
    listener: Listener,
    metrics: Option<SocketAddr>,
    runtime: Option<Runtime>,
}

impl Daemon {
    /// The host's service, on the socket that `config` names. It waits for no origin.
    /// `read_config` gives the configuration as it is at each reload.
    pub fn start(
        config: &Config,
        read_config: impl Fn() -> Result<Config, Refusal> + Send + 'static,
    ) -> Result<Self, Refusal> {
        let mut daemon = Self::listen(config, Box::new(read_config), config.socket(), false)?;
        let host = &daemon.host;
        if let Some(address) = config.metrics_listen {
            let scraped = host.clone();
            let status = Arc::new(move || status::gather(&scraped));
            daemon.metrics = Some(metrics::serve(&host.runtime, address, status)?);
        }
        host.grants.restore(&dispatch::handler(host));
        host.state.cache.enforce();
        host.watchlist.restore();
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
        reload::reload(&self.host)
    }

    pub fn socket(&self) -> &Path {
        self.listener.socket.path()
    }

    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics
    }

    fn listen(
        config: &Config,
        read_config: ReadConfig,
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
        let handle = runtime.handle().clone();
        let host = Arc::new(Host::new(config, read_config, path.clone(), handle, is_private)?);
        host.runtime.spawn(housekeeping::tend_pool(host.workers.page_pool.clone()));
        let socket = Socket::bind(&path).map_err(Refusal::failed)?;
        let listener = Listener::start(&host.runtime, socket, None, dispatch::handler(&host))
            .map_err(cannot_start)?;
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
