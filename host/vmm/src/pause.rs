//! The barrier at which the vCPUs wait: until the machine is complete, and while it is paused.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use vmm_sys_util::signal::Killable;

use crate::sync::lock;

const KICK_INTERVAL: Duration = Duration::from_millis(1);

pub struct PauseBarrier {
    /// It changes under the lock only.
    is_open: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
    kick_signal: i32,
}

#[derive(Default)]
struct State {
    /// Those that wait here, or have ended.
    idle: usize,
    is_abandoned: bool,
    is_resumed: bool,
    is_held: bool,
    threads: Vec<JoinHandle<()>>,
}

impl PauseBarrier {
    pub fn new(kick_signal: i32) -> Self {
        Self {
            is_open: false.into(),
            state: Mutex::default(),
            changed: Condvar::new(),
            kick_signal,
        }
    }

    /// Each vCPU's, before the barrier first opens.
    pub fn add_thread(&self, thread: JoinHandle<()>) {
        lock(&self.state).threads.push(thread);
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::SeqCst)
    }

    /// The operator's wish.
    pub fn set_resumed(&self, is_resumed: bool) {
        self.change(|state| state.is_resumed = is_resumed);
    }

    /// Keeps the barrier closed whatever the operator wishes.
    pub fn set_held(&self, is_held: bool) {
        self.change(|state| state.is_held = is_held);
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        self.is_open.store(state.is_resumed && !state.is_held, Ordering::SeqCst);
        self.changed.notify_all();
    }

    /// The barrier will never open.
    pub fn abandon(&self) {
        lock(&self.state).is_abandoned = true;
        self.changed.notify_all();
    }

    /// Waits while the barrier is closed. False if it has been abandoned.
    pub fn wait(&self) -> bool {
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

    /// Kicks the vCPUs until they wait at the closed barrier. False if one is late.
    pub fn stop_vcpus(&self, timeout: Duration) -> bool {
        let mut state = lock(&self.state);
        let deadline = Instant::now() + timeout;
        let is_one_out = |state: &mut State| state.idle < state.threads.len();
        while is_one_out(&mut state) && Instant::now() < deadline {
            // A signal that comes just before a vCPU enters the guest is lost, so it is repeated.
            for thread in &state.threads {
                let _ = thread.kill(self.kick_signal);
            }
            let waited = self.changed.wait_timeout_while(state, KICK_INTERVAL, is_one_out);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        !is_one_out(&mut state)
    }
}
