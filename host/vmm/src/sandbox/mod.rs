//! The sandbox, in two layers that only ever narrow.
//!
//! The process enters the first before it reads a request or starts a thread. Each thread adds a
//! layer for its [`Role`] before it does any work, so none meets a guest without one.

mod bpf;
mod calls;
mod files;
mod role;

use std::path::PathBuf;
use std::sync::OnceLock;

pub use role::Role;

use crate::error::{Context, Error};
use crate::log;

#[derive(Clone, Copy)]
pub struct Settings {
    pub seccomp: bool,
    pub landlock: bool,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// With `paths`, the process can open files only below those.
pub fn enter(settings: Settings, paths: &[PathBuf]) -> Result<(), Error> {
    SETTINGS.get_or_init(|| settings);
    // At its first use, rustix looks for the kernel's fast clock by calls that are then forbidden.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    rekindle_disk::os::threads::on_start(|kind| confine(Role::Other(kind)));
    if settings.landlock {
        files::restrict_process(paths).context("cannot apply Landlock")?;
    }
    if settings.seccomp {
        calls::filter(Role::Opener).context("cannot filter system calls; see --no-seccomp")?;
    }
    Ok(())
}

/// A thread that cannot be confined ends the process.
pub(crate) fn confine(role: Role) {
    // An opener does the main thread's work, under the main thread's rules.
    let Some(settings) = SETTINGS.get().filter(|_| !matches!(role, Role::Opener)) else { return };
    let outcome = settings.landlock.then(files::restrict_thread).unwrap_or(Ok(()));
    let outcome =
        outcome.and_then(|()| if settings.seccomp { calls::filter(role) } else { Ok(()) });
    if let Err(why) = outcome {
        log::fatal(&format!("cannot confine the thread {role:?}: {why}"));
        std::process::exit(1);
    }
}

#[cfg(test)]
mod tests;
