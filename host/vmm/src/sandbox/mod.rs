//! The sandbox, in two layers that only ever narrow.
//!
//! The main thread enters the first before the process reads a request. Each other thread enters a
//! narrower one for its [`Role`] before it does any work, so none meets a guest without one. An
//! operator's own filters go on top.

mod bpf;
mod calls;
mod custom;
mod files;
mod role;

use std::path::PathBuf;
use std::sync::OnceLock;

pub use custom::CustomFilters;
use rekindle_disk::os::threads::Kind;
pub use role::Role;

use crate::error::{Context, Error};
use crate::log;

#[derive(Clone, Copy)]
pub struct Settings {
    pub seccomp: bool,
    pub landlock: bool,
}

static SETTINGS: OnceLock<(Settings, CustomFilters)> = OnceLock::new();

/// With `paths`, the process can open files only below those.
///
/// The kernel is slow to take a filter, so the threads of `start_early` install theirs while this one
/// does. They must do no work until this has returned.
pub fn enter<T>(
    settings: Settings,
    paths: &[PathBuf],
    custom: CustomFilters,
    start_early: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    SETTINGS.get_or_init(|| (settings, custom));
    // At its first use, rustix looks for the kernel's fast clock by calls that are then forbidden.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    rekindle_disk::os::threads::on_start(|kind| confine(Role::Other(kind)));
    if settings.landlock {
        files::restrict_process(paths).context("cannot apply Landlock")?;
    }
    let started = start_early()?;
    if settings.seccomp {
        calls::filter(Role::Opener, true)
            .context("cannot filter system calls; see --no-seccomp")?;
    }
    Ok(started)
}

/// A thread that cannot be confined ends the process.
pub(crate) fn confine(role: Role) {
    // An opener does the main thread's work, under the main thread's rules.
    let Some((settings, custom)) = SETTINGS.get().filter(|_| !matches!(role, Role::Opener)) else {
        return;
    };
    let custom = match role {
        Role::Api => &custom.api[..],
        Role::Vcpu { .. } => &custom.vcpu,
        // In Firecracker, the VMM thread does their work.
        Role::Other(Kind::Block | Kind::Devices | Kind::Hotplug | Kind::Pmem) => &custom.vmm,
        _ => &[],
    };
    let outcome = settings.landlock.then(files::restrict_thread).unwrap_or(Ok(()));
    let outcome = outcome.and_then(|()| {
        if settings.seccomp { calls::filter(role, !custom.is_empty()) } else { Ok(()) }
    });
    exit_unless_confined(role, outcome.and_then(|()| add_filter(custom)));
}

/// As in Firecracker, the operator's filter spares the steps that start the VM.
pub(crate) fn confine_started_main_thread() {
    if let Some((_, custom)) = SETTINGS.get() {
        exit_unless_confined(Role::Opener, add_filter(&custom.vmm));
    }
}

fn add_filter(program: &[seccompiler::sock_filter]) -> Result<(), Error> {
    if program.is_empty() {
        return Ok(());
    }
    seccompiler::apply_filter(program).context("the kernel refuses the --seccomp-filter")
}

fn exit_unless_confined(role: Role, outcome: Result<(), Error>) {
    if let Err(why) = outcome {
        log::fatal(&format!("cannot confine the thread {role:?}: {why}"));
        std::process::exit(1);
    }
}

#[cfg(test)]
mod tests;
