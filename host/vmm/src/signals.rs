//! Signals end the monitor with Firecracker's exit statuses, and the log says which one it was.
//!
//! Those that come from outside go to one thread, which also writes the metrics each minute. A fault's
//! handler asks that thread for the last line of metrics, and does not rely on getting it.
#![expect(unsafe_code)]

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use libc::{SIGBUS, SIGHUP, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTERM, SIGXCPU, SIGXFSZ, c_int};
use vmm_sys_util::signal::{block_signal, create_sigset, register_signal_handler, unblock_signal};

use crate::error::{Context, Error};
use crate::monitor::Monitor;
use crate::sandbox::Role;
use crate::threads;
use crate::{log, terminal};

const METRICS_INTERVAL: Duration = Duration::from_secs(60);
const FROM_OUTSIDE: [c_int; 4] = [SIGHUP, SIGPIPE, SIGTERM, SIGXCPU];
const FAULTS: [c_int; 5] = [SIGSYS, SIGBUS, SIGSEGV, SIGXFSZ, SIGILL];

/// The faulting thread may hold a lock that the metrics need.
const LAST_METRICS_TIMEOUT: Duration = Duration::from_millis(500);

/// Zero until that thread waits for signals.
static WATCHER_ID: AtomicI32 = AtomicI32::new(0);
static FAULT: AtomicI32 = AtomicI32::new(0);

/// Its name in the metrics, and the exit status.
fn describe(signal: c_int) -> (&'static str, c_int) {
    match signal {
        SIGSYS => ("sigsys", 148),
        SIGBUS => ("sigbus", 149),
        SIGSEGV => ("sigsegv", 150),
        SIGXFSZ => ("sigxfsz", 151),
        SIGXCPU => ("sigxcpu", 154),
        SIGHUP => ("sighup", 156),
        SIGILL => ("sigill", 157),
        _ => ("sigterm", 128 + SIGTERM),
    }
}

/// Call before there is a second thread, since each inherits which signals are blocked.
pub fn catch() -> Result<(), Error> {
    for signal in FROM_OUTSIDE {
        // It fails only if it is blocked already.
        let _ = block_signal(signal);
    }
    let handle = |signal| register_signal_handler(signal, on_fault);
    FAULTS.into_iter().try_for_each(handle).context("cannot handle signals")
}

/// It neither allocates nor locks.
extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    /// In `siginfo_t`: three integers, padding and an address come before the call's number.
    const CALL_AT: usize = 6;
    let (name, status) = describe(signal);
    let mut line = io::Cursor::new([0; 96]);
    let _ = write!(line, "rekindle-vmm ends on {name}");
    if signal == SIGSYS {
        // SAFETY: The kernel hands a handler 128 initialized bytes.
        let call = unsafe { info.cast::<c_int>().add(CALL_AT).read() };
        let _ = write!(line, ": the sandbox forbids system call {call}");
    }
    let _ = writeln!(line);
    FAULT.store(signal, SeqCst);
    // SAFETY: All are allowed in a handler, and the first reads only what `line` holds.
    unsafe {
        libc::write(log::raw_fd(), line.get_ref().as_ptr().cast(), line.position() as usize);
        if libc::syscall(libc::SYS_tgkill, libc::getpid(), WATCHER_ID.load(SeqCst), SIGHUP) == 0 {
            std::thread::sleep(LAST_METRICS_TIMEOUT);
        }
        libc::_exit(status);
    }
}

pub fn watch(monitor: Arc<Monitor>) -> Result<(), Error> {
    let set = create_sigset(&FROM_OUTSIDE).context("cannot handle signals")?;
    let work = move || loop {
        WATCHER_ID.store(nix::unistd::gettid().as_raw(), SeqCst);
        match wait(&set, Instant::now() + METRICS_INTERVAL) {
            Some(SIGPIPE) => monitor.metrics.count("signals", "sigpipe"),
            Some(signal) => end(&monitor, signal),
            None if monitor.phase().has_started() => monitor.metrics.write(),
            None => {}
        }
    };
    threads::spawn(Role::Signals, work).map(drop)
}

fn wait(set: &libc::sigset_t, until: Instant) -> Option<c_int> {
    loop {
        let left = until.checked_duration_since(Instant::now())?;
        let left =
            libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() };
        // SAFETY: It reads `set` and `left`, which outlive the call, and writes nothing.
        if let signal @ 1.. = unsafe { libc::sigtimedwait(set, std::ptr::null_mut(), &left) } {
            return Some(signal);
        }
    }
}

/// At once, whatever the other threads wait for. The drives need no clean-up.
fn end(monitor: &Monitor, signal: c_int) -> ! {
    let fault = Some(FAULT.load(SeqCst)).filter(|&fault| fault != 0);
    let signal = fault.unwrap_or(signal);
    let (name, status) = describe(signal);
    if fault.is_none() {
        tracing::info!("rekindle-vmm ends on {name}");
    }
    match signal {
        SIGSYS => monitor.metrics.count("seccomp", "num_faults"),
        _ => monitor.metrics.count("signals", name),
    }
    monitor.metrics.write();
    terminal::restore();
    let _ = unblock_signal(signal);
    // SAFETY: Neither involves memory.
    unsafe {
        // Firecracker dies of this one. The first process of a namespace cannot, and goes on.
        if signal == SIGTERM {
            libc::raise(signal);
        }
        libc::_exit(status)
    }
}
