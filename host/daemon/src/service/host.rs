//! The parts of a running daemon, wired together.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rekindle_disk::Throttle;
use rekindle_disk::congestion::Budget;
use rekindle_disk::os::Memory;
use rekindle_disk::page_pool::PagePool;
use rekindle_disk::protocol::{Grant, OpenRequest, Refusal, Totals};
use rekindle_format::Selector;
use tokio::runtime::Handle;

use super::grants::Grants;
use crate::Config;
use crate::admission::{Admitter, Lookup, Release};
use crate::background::{Retention, Staging, Watchlist};
use crate::state::State;
use crate::worker::Workers;

/// Gives the configuration as it is now.
pub(crate) type ReadConfig = Box<dyn Fn() -> Result<Config, Refusal> + Send>;

pub(crate) struct Host {
    /// As it was at the start.
    pub(crate) config: Config,
    pub(crate) read_config: Mutex<ReadConfig>,
    /// Its own, for what it does as a client of itself.
    pub(crate) socket: PathBuf,
    pub(crate) runtime: Handle,
    pub(crate) state: Arc<State>,
    pub(crate) admitter: Arc<Admitter>,
    pub(crate) workers: Workers,
    pub(crate) staging: Arc<Staging>,
    pub(crate) watchlist: Arc<Watchlist>,
    pub(crate) retention: Retention,
    pub(crate) grants: Grants,
    pub(crate) totals: Mutex<Totals>,
    pub(crate) refusal_lines: Mutex<Throttle>,
}

impl Host {
    pub(crate) fn new(
        config: &Config,
        read_config: ReadConfig,
        socket: PathBuf,
        runtime: Handle,
        is_private: bool,
    ) -> Result<Self, Refusal> {
        let admitter = Arc::new(Admitter::new(config, runtime.clone(), is_private)?);
        let state = admitter.state.clone();
        let staging = Staging::new(admitter.clone(), socket.clone());
        let budget = Budget::new(config.heal_bandwidth.map(|rate| rate.0));
        let page_pool = PagePool::new(config.pool_limit.map(|limit| limit.0), Memory::measure);
        Ok(Self {
            config: config.clone(),
            read_config: Mutex::new(read_config),
            workers: Workers::new(runtime.clone(), budget, state.clone(), page_pool),
            watchlist: Watchlist::new(config, admitter.clone(), staging.clone()),
            retention: Retention::new(admitter.clone(), staging.clone()),
            grants: Grants::new(state.clone(), runtime.clone()),
            totals: Mutex::default(),
            refusal_lines: Mutex::default(),
            socket,
            runtime,
            state,
            admitter,
            staging,
        })
    }

    /// Admits a client's request, and watches the channel that it names.
    pub(crate) fn admit(
        &self,
        request: &OpenRequest,
        grant: Option<&Grant>,
    ) -> Result<(Lookup, Release), Refusal> {
        let request = self.admitter.restrict(request, grant)?;
        let (lookup, release) = self.admitter.admit(&request)?;
        if let Selector::Channel(channel) = &request.image.selector
            && !self.admitter.is_private
            && request.purpose.writes_disk()
        {
            release.state.note_origins(&lookup.name, channel, &lookup.own_origins(&request));
            self.watchlist.note(&request, channel);
        }
        Ok((lookup, release))
    }
}
