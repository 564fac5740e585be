//! The thread that is a monitor's parent. It spawns it, bounds its shutdown and reaps it, so a VM
//! depends on none of the caller's threads.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::sync::{Arc, OnceLock, mpsc};

use rekindle_agent::Outcome;
use rekindle_disk::protocol::Refusal;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::exit::{Exit, ProgramExit};
use crate::installation::MONITOR;
use crate::program::Mailbox;
use crate::shutdown;

pub struct Supervisor {
    /// Unlike a process id, this cannot come to mean another process.
    pidfd: Arc<OwnedFd>,
    pub exit: Arc<OnceLock<Result<Exit, Refusal>>>,
}

impl Supervisor {
    /// `console` is the monitor's standard output.
    pub fn spawn(
        command: Command,
        mailbox: Option<Mailbox>,
        console: OwnedFd,
    ) -> Result<Self, Refusal> {
        let (spawned, pidfd) = mpsc::sync_channel(1);
        let exit = Arc::new(OnceLock::new());
        let ended = exit.clone();
        let supervise = move || match spawn_with_pidfd(command) {
            Ok((child, pidfd)) => {
                let _ = spawned.send(Ok(pidfd.clone()));
                let _ = ended.set(wait(child, &pidfd, mailbox, console).map_err(failed));
            }
            Err(why) => _ = spawned.send(Err(why)),
        };
        std::thread::Builder::new()
            .name("supervisor".to_owned())
            .spawn(supervise)
            .map_err(failed)?;
        let pidfd = pidfd.recv().map_err(io::Error::other).flatten().map_err(failed)?;
        Ok(Self { pidfd, exit })
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if the monitor has ended.
        let _ = pidfd_send_signal(&self.pidfd, signal);
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.exit.wait();
    }
}

fn spawn_with_pidfd(mut command: Command) -> io::Result<(Child, Arc<OwnedFd>)> {
    let mut child = command.spawn()?;
    let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
    let pidfd = pidfd.inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))?;
    Ok((child, pidfd.into()))
}

fn wait(
    mut child: Child,
    pidfd: &OwnedFd,
    mailbox: Option<Mailbox>,
    console: OwnedFd,
) -> io::Result<Exit> {
    let was_killed =
        mailbox.as_ref().is_some_and(|it| !shutdown::ends_in_time(pidfd, it, &console));
    if was_killed {
        tracing::warn!("the guest has not powered off after its program ended; ending the VM");
        // The monitor may be what hangs. Flushed writes survive this, and the console has no buffer.
        child.kill()?;
    }
    let status = child.wait()?;
    if !status.success() && !was_killed {
        let status = status.code().or(status.signal().map(|signal| 128 + signal));
        return Ok(Exit::Monitor(status.unwrap_or(1) as u8));
    }
    Ok(match mailbox.map(|mailbox| mailbox.outcome()) {
        None => Exit::PoweredOff,
        Some(None) => Exit::ProgramLost,
        Some(Some(Outcome { status, error, is_flushing })) => {
            Exit::Program(ProgramExit { status, error, is_flushed: !is_flushing, was_killed })
        }
    })
}

fn failed(why: io::Error) -> Refusal {
    Refusal::failed(format!("cannot run {MONITOR}, which belongs beside rekindle: {why}"))
}
