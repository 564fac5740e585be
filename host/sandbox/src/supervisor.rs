//! The thread that is a monitor's parent. It spawns it, bounds its shutdown and reaps it, so a VM
//! depends on none of the caller's threads.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use rekindle_agent::job::Outcome;
use rekindle_agent::protocol::Ended;
use rekindle_disk::protocol::Refusal;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::exit::{Exit, ProgramExit};
use crate::installation::MONITOR;
use crate::output::Sink;
use crate::program::Mailbox;
use crate::shutdown;

/// Between two looks. It grows with the time that has been waited.
const PAUSE: RangeInclusive<Duration> = Duration::from_millis(2)..=Duration::from_millis(200);

pub struct Supervisor {
    /// Unlike a process id, this cannot come to mean another process.
    pidfd: Arc<OwnedFd>,
    pub exit: Arc<OnceLock<Result<Exit, Refusal>>>,
}

impl Supervisor {
    /// It calls `finish` after the monitor has ended, and before it says so.
    pub fn spawn(
        command: Command,
        mailbox: Option<Arc<Mailbox>>,
        sink: Arc<Sink>,
        finish: impl FnOnce() + Send + 'static,
    ) -> Result<Self, Refusal> {
        let (spawned, pidfd) = mpsc::sync_channel(1);
        let exit = Arc::new(OnceLock::new());
        let ended = exit.clone();
        let supervise = move || match spawn_with_pidfd(command) {
            Ok((child, pidfd)) => {
                let _ = spawned.send(Ok(pidfd.clone()));
                let exit = wait(child, &pidfd, mailbox.as_deref(), &sink);
                finish();
                let _ = ended.set(exit.map_err(failed));
            }
            Err(why) => {
                finish();
                let _ = spawned.send(Err(why));
            }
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

    pub fn is_running(&self) -> bool {
        !shutdown::has_ended(&self.pidfd, Duration::ZERO)
    }

    /// Waits for `is_done`, or for the monitor's end. False if `limit` comes first.
    pub fn wait_until(&self, limit: Duration, is_done: impl Fn() -> bool) -> bool {
        let began = Instant::now();
        let pause = || (began.elapsed() / 50).clamp(*PAUSE.start(), *PAUSE.end());
        while !is_done() && !shutdown::has_ended(&self.pidfd, pause()) {
            if began.elapsed() >= limit {
                return false;
            }
        }
        true
    }
}

impl Drop for Supervisor {
    /// It does not wait for the output's reader, who may be the caller.
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.wait_until(Duration::MAX, || false);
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
    mailbox: Option<&Mailbox>,
    sink: &Sink,
) -> io::Result<Exit> {
    let was_killed = mailbox.is_some_and(|it| !shutdown::ends_in_time(pidfd, it, sink));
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
        Some(Some(Outcome { ended: Ended { status, error }, is_flushing })) => {
            let error = error.map(|line| line.to_string());
            Exit::Program(ProgramExit { status, error, is_flushed: !is_flushing, was_killed })
        }
    })
}

fn failed(why: io::Error) -> Refusal {
    Refusal::failed(format!("cannot run {MONITOR}, which belongs beside rekindle: {why}"))
}
