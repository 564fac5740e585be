//! Where the vCPUs wait: until the machine is complete, and while it is paused.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::threads::lock;

#[derive(Default)]
pub struct Gate {
    /// It changes under the lock only.
    is_open: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Those that wait here, or have ended.
    idle: usize,
    is_abandoned: bool,
}

impl Gate {
    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::SeqCst)
    }

    pub fn set_open(&self, is_open: bool) {
        let _state = lock(&self.state);
        self.is_open.store(is_open, Ordering::SeqCst);
        self.changed.notify_all();
    }

    /// The gate will never open.
    pub fn abandon(&self) {
        lock(&self.state).is_abandoned = true;
        self.changed.notify_all();
    }

    /// Waits while the gate is closed. False if it has been abandoned.
    pub fn pass(&self) -> bool {
        let mut state = lock(&self.state);
        state.idle += 1;
        self.changed.notify_all();
        let waited = self.changed.wait_while(state, |state| !self.is_open() && !state.is_abandoned);
        state = waited.unwrap_or_else(PoisonError::into_inner);
        state.idle -= 1;
        !state.is_abandoned
    }

    /// The caller will not run its vCPU again.
    pub fn leave(&self) {
        lock(&self.state).idle += 1;
        self.changed.notify_all();
    }

    /// Whether `count` vCPUs are idle within `patience`.
    pub fn await_idle(&self, count: usize, patience: Duration) -> bool {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.state), patience, |state| state.idle < count);
        waited.unwrap_or_else(PoisonError::into_inner).0.idle == count
    }
}
