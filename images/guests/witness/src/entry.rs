//! Serves the host's `exec` and `cp`, where the policy allows them.
//!
//! It is a process of its own, so it has none of the witness's privileges with the guard, and IMA
//! measures what it starts like anything else.

use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use rekindle_agent::protocol::ProcessSpec;
use rekindle_agent::server::{self, Server};
use rustix::fs::{Mode, OFlags, openat};

/// The `@` has systemd spare it when it leaves an initrd.
pub const NAME: &str = "@rekindle-agent";
const RETRY: Duration = Duration::from_millis(500);

pub fn start() -> io::Result<()> {
    Command::new("/proc/self/exe").arg0(NAME).stdout(Stdio::null()).spawn().map(drop)
}

pub fn run() -> io::Result<()> {
    let processes = File::open("/proc")?;
    // Init's root changes when it leaves the initrd.
    let follow_init = || {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        rustix::process::fchdir(openat(&processes, "1/root", flags, Mode::empty())?)?;
        Ok(rustix::process::chroot(".")?)
    };
    // The driver may be a module, which is loaded later.
    let listener = loop {
        match server::listen() {
            Ok(listener) => break listener,
            Err(_) => thread::sleep(RETRY),
        }
    };
    let server = Server::new(ProcessSpec::default(), true);
    thread::scope(|scope| {
        scope.spawn(|| std::iter::repeat_with(|| server.processes.reap()).for_each(drop));
        server.serve(&listener, follow_init)
    })
}
