//! Starts the threads of drives and devices, so that a program can confine them all in one place.

use std::io;
use std::sync::OnceLock;
use std::thread::{self, JoinHandle};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Serves one drive. The threads that it starts for slow reads inherit its confinement.
    Block,
    Healer,
    /// Serves all devices that have no thread of their own.
    Devices,
    /// Plugs and unplugs memory.
    Hotplug,
    /// Flushes one pmem device.
    Pmem,
}

static ON_START: OnceLock<fn(Kind)> = OnceLock::new();

/// Has each thread that is started from now on call `hook` before its work. Only the first counts.
pub fn on_start(hook: fn(Kind)) {
    ON_START.get_or_init(|| hook);
}

pub fn spawn(kind: Kind, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let name = match kind {
        Kind::Block => "block",
        Kind::Healer => "healer",
        Kind::Devices => "devices",
        Kind::Hotplug => "hotplug",
        Kind::Pmem => "pmem",
    };
    thread::Builder::new().name(name.to_owned()).spawn(move || {
        if let Some(hook) = ON_START.get() {
            hook(kind);
        }
        work();
    })
}

/// How many threads can hash beside the caller's. More than this would wait for memory.
pub(crate) fn spare_cores() -> usize {
    std::thread::available_parallelism().map_or(0, |cores| cores.get().min(8) - 1)
}
