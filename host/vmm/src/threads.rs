//! Starts the monitor's threads, so that what must hold for each of them has one place.

use std::thread::{self, JoinHandle};

use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use crate::error::{Context, Error};
use crate::sandbox::{self, Role};

/// The thread enters its sandbox before it does `work`.
pub fn spawn(role: Role, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let name = match role {
        // Firecracker's clients find these threads by name, to pin them.
        Role::Api => "fc_api".to_owned(),
        Role::Vcpu { index, .. } => format!("fc_vcpu {index}"),
        Role::Other(kind) => format!("{kind:?}").to_lowercase(),
        other => format!("{other:?}").to_lowercase(),
    };
    let failure = format!("cannot start the thread '{name}'");
    let confined = move || {
        sandbox::confine(role);
        work();
    };
    thread::Builder::new().name(name).spawn(confined).context(failure)
}

/// A signal that does nothing but interrupt the system call of the thread that gets it.
pub fn kick_signal() -> Result<i32, Error> {
    extern "C" fn nothing(_: i32, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
    let signal = SIGRTMIN() + 1;
    register_signal_handler(signal, nothing).context("cannot handle signals")?;
    Ok(signal)
}

/// A VM that has lost a thread would hang, so a panic ends the process in every build profile.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}
