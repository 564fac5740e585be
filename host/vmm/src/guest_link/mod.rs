//! The monitor's end of the guest's module, whose header `guest-kmod/rekindle.h` defines the requests.
//!
//! Nothing that the guest says is believed beyond its own VM: addresses are reached only through its
//! RAM, and each kind of work that it can cause has a bounded queue. A guest without the module costs no
//! thread.

mod requests;
mod watch;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rekindle_devices::virtio::GuestRam;
use rekindle_disk::drive::DriveHandle;
use serde::{Deserialize, Serialize};
use vmm_sys_util::eventfd::EventFd;

use crate::monitor::{Monitor, Phase};
use crate::patching::{Offer, ROLL_CALL_TIMEOUT, Services};
use crate::sync::lock;

const MAX_WAITING_RANGES: usize = 64;

/// What vCPUs and the main thread share. A pause waits for vCPUs, so none begins under its lock.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LinkState {
    pub has_module: bool,
    pub is_patching: bool,
    /// The latest word on memory for patches, until the main thread has acted on it.
    pub offer: Option<Offer>,
    /// The module waits for the patches that were set for boot.
    pub are_patches_due: bool,
    pub services: Services,
    /// The main thread wants to look at them now and then.
    #[serde(skip)]
    pub has_patches: bool,
    #[serde(skip)]
    is_main_called: bool,
    #[serde(skip)]
    staged_version: Option<u64>,
}

/// Queues a call of [`GuestLink::answer_call`] on the main thread. False if the queue is full.
pub type WakeMain = Box<dyn Fn() -> bool + Send + Sync>;

pub struct GuestLink {
    wake_main: WakeMain,
    monitor: Arc<Monitor>,
    daemon_socket: PathBuf,
    /// The one that the guest is told of, as it was at the start.
    drive: Option<(String, DriveHandle)>,
    machine: OnceLock<(Arc<GuestRam>, EventFd)>,
    state: Mutex<LinkState>,
    reported: Condvar,
    ranges: SyncSender<Range<u64>>,
    /// Until the threads start.
    inbox: Mutex<Option<Receiver<Range<u64>>>>,
}

impl GuestLink {
    pub fn new(
        monitor: Arc<Monitor>,
        daemon_socket: PathBuf,
        wake_main: WakeMain,
        drive: Option<(String, DriveHandle)>,
        state: LinkState,
    ) -> Arc<Self> {
        let (ranges, inbox) = mpsc::sync_channel(MAX_WAITING_RANGES);
        Arc::new(Self {
            monitor,
            daemon_socket,
            wake_main,
            drive,
            machine: OnceLock::new(),
            state: state.into(),
            reported: Condvar::new(),
            ranges,
            inbox: Some(inbox).into(),
        })
    }

    pub fn attach(&self, memory: Arc<GuestRam>, interrupt: EventFd) {
        self.machine.get_or_init(|| (memory, interrupt));
    }

    pub fn state(&self) -> MutexGuard<'_, LinkState> {
        lock(&self.state)
    }

    /// Tells the guest that the generation ID or the link has news.
    pub fn notify(&self) {
        // It fails only when the counter is full, and then an interrupt is pending.
        self.machine.get().inspect(|(_, interrupt)| _ = interrupt.write(1));
    }

    /// Waits until the agent has answered the order of that generation, or `timeout` has passed.
    pub fn await_report(&self, generation: u64, timeout: Duration) -> MutexGuard<'_, LinkState> {
        let is_open = |state: &mut LinkState| state.services.is_unanswered(generation);
        let waited = self.reported.wait_timeout_while(self.state(), timeout, is_open);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Waits until the agent has answered the roll call, or counts as gone.
    pub fn await_roll_call(&self) {
        let mut state = self.state();
        let began = Instant::now();
        while state.services.is_calling_roll() && began.elapsed() < 2 * ROLL_CALL_TIMEOUT {
            let waited = self.reported.wait_timeout(state, ROLL_CALL_TIMEOUT / 20);
            drop(waited.unwrap_or_else(PoisonError::into_inner));
            let is_running = self.monitor.phase() == Phase::Running;
            state = self.state();
            state.services.tick(Instant::now(), is_running).then(|| self.notify());
        }
    }

    /// Has the main thread start the watchers, take any offer and look at the patches.
    /// False if it has too much to do.
    pub fn call_main(&self) -> bool {
        if std::mem::replace(&mut self.state().is_main_called, true) {
            return true;
        }
        let is_sent = (self.wake_main)();
        self.state().is_main_called &= is_sent;
        is_sent
    }

    /// It may have been swapped since the start.
    fn drive(&self) -> Option<DriveHandle> {
        let (id, first) = self.drive.as_ref()?;
        let state = self.monitor.state();
        if state.phase.has_started() { state.drives.get(id).cloned() } else { Some(first.clone()) }
    }
}
