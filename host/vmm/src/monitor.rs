//! The VM as every thread sees it: its phase, its configuration and its metrics.
//!
//! The one lock is never held across I/O. Whatever opens a file or waits for another thread is a
//! job for the main loop.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use rekindle_devices::mmds::Store;
use rekindle_disk::drive::DriveHandle;
use rekindle_disk::protocol::DriveStatus;
use serde_json::Value;

use crate::config::Config;
use crate::error::{Context, Error, ensure};
use crate::metrics::Metrics;
use crate::start_record::StartRecord;
use crate::sync::lock;

/// How a request went, with the answer if it has one.
pub type Outcome = Result<Option<Value>, Error>;
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Configuring,
    Starting,
    Running,
    Paused,
}

impl Phase {
    pub fn has_started(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }

    pub(crate) fn ensure_configuring(self) -> Result<(), Error> {
        ensure!(self != Self::Starting, "not possible while the microVM starts");
        ensure!(self == Self::Configuring, "not possible once the microVM runs");
        Ok(())
    }

    pub(crate) fn ensure_started(self) -> Result<(), Error> {
        ensure!(self.has_started(), "not possible until the microVM runs");
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub phase: Phase,
    pub config: Arc<Config>,
    /// The verified drives, once the VM runs.
    pub drives: BTreeMap<String, DriveHandle>,
    pub record: Option<Arc<StartRecord>>,
    /// A published snapshot's memory, if it is fetched on demand.
    pub memory: Option<DriveHandle>,
    /// Why the VM stands still, whatever its phase.
    pub missing_page: Option<String>,
}

pub struct Monitor {
    pub id: String,
    pub metrics: Metrics,
    pub metadata: Arc<Store>,
    state: Mutex<State>,
}

impl Monitor {
    pub(crate) fn new(id: String, metadata_limit: usize) -> Result<Self, Error> {
        let metadata = Store::new(metadata_limit).context("cannot get random numbers")?.into();
        Ok(Self { id, metrics: Metrics::default(), metadata, state: Mutex::default() })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn phase(&self) -> Phase {
        self.state().phase
    }

    /// For the main thread only, since dropping the last reference removes the vsock's socket.
    pub(crate) fn config(&self) -> Arc<Config> {
        self.state().config.clone()
    }

    /// Whole or not at all. Only the main thread calls this, so no change is lost.
    pub(crate) fn reconfigure(
        &self,
        change: impl FnOnce(&mut Config) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // It is dropped last, so that its files are closed outside the lock.
        let old = self.config();
        let mut new = Config::clone(&old);
        change(&mut new)?;
        new.check()?;
        self.state().config = Arc::new(new);
        Ok(())
    }

    pub(crate) fn drive_status(&self, id: &str) -> Result<DriveStatus, Error> {
        let state = self.state();
        state.config.drive(id)?;
        state.phase.ensure_started()?;
        let status = state.drives.get(id).map(DriveHandle::status);
        status.context(format_args!("drive {id} is not verified"))
    }

    pub(crate) fn start_record(&self) -> Result<Arc<StartRecord>, Error> {
        let record = self.state().record.clone();
        record.context("there is no start record until the microVM runs")
    }
}
