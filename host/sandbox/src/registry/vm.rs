//! A VM that some other process keeps.

use std::io;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use rekindle_agent::protocol;
use rekindle_disk::os::socket::is_alive;
use rekindle_disk::protocol::Refusal;
use serde::{Deserialize, Serialize};

use super::log::{self, LogQuery};
use super::record::{KEEPER_SOCKET, Record, SOCKETS, State, VmInfo};
use crate::agent::Agent;
use crate::folder::Folder;
use crate::name::Name;
use crate::output::Stream;
use crate::provenance::Provenance;

/// How long a program has between SIGTERM and SIGKILL, unless the caller says.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const START_LIMIT: Duration = Duration::from_secs(120);
/// More than a guest is given to write out its files and to power off.
const END_LIMIT: Duration = Duration::from_secs(400);

#[derive(Serialize, Deserialize)]
pub enum KeeperRequest {
    Stop {
        timeout: Duration,
    },
    /// At once, and without a word to the guest.
    End,
}

/// It stays this very VM, even if another takes its name.
pub struct Vm {
    pub(super) name: Name,
    pub(super) folder: Folder,
}

impl Vm {
    fn failed(&self, why: impl ToString) -> Refusal {
        Refusal::failed(why).about(&self.name)
    }

    fn record(&self) -> Result<Record, Refusal> {
        Record::read(&self.folder).map(|(record, _)| record).map_err(|why| match why.kind() {
            io::ErrorKind::NotFound => self.failed("it has ended"),
            _ => self.failed(format!("cannot read its record: {why}")),
        })
    }

    fn has_keeper(&self) -> bool {
        is_alive(&self.folder.path(KEEPER_SOCKET))
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn info(&self) -> Result<VmInfo, Refusal> {
        self.record().map(|record| record.info)
    }

    /// Waits for a VM that is starting.
    pub fn agent(&self) -> Result<Agent, Refusal> {
        let (address, sockets) = self.once_running(|record| record.agent)?;
        Ok(Agent { address, sockets })
    }

    /// Likewise. It comes with the VM's folder of sockets.
    pub(crate) fn provenance(&self) -> Result<(Provenance, Folder), Refusal> {
        self.once_running(|record| record.provenance)
    }

    fn once_running<T>(
        &self,
        part: fn(Record) -> Option<Result<T, Refusal>>,
    ) -> Result<(T, Folder), Refusal> {
        let look = || match self.record().map(|record| (record.info.state, part(record))) {
            Ok((_, Some(Err(barrier)))) => Some(Err(barrier.about(&self.name))),
            Ok((State::Starting, _)) => None,
            Ok((_, part)) => Some(part.unwrap_or_else(|| Err(self.failed("it is not running")))),
            Err(why) => Some(Err(why)),
        };
        let late = || self.failed("its agent has not started; the kernel may lack vsock");
        let found = poll(START_LIMIT, look).ok_or_else(late)??;
        let sockets = Folder::open(&self.folder.path(SOCKETS));
        Ok((found, sockets.map_err(|why| self.failed(why))?))
    }

    /// With `follow`, it goes on while the VM runs and `is_wanted`.
    pub fn logs(
        &self,
        query: LogQuery,
        is_wanted: impl Fn() -> bool,
        output: impl FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        log::read(&self.folder, query, || is_wanted() && self.has_keeper(), output)
    }

    /// As [`crate::Sandbox::stop`], but it returns when the VM has let go of all that it had. One that
    /// has ended already counts as stopped from now on.
    pub fn stop(&self, timeout: Duration) -> Result<(), Refusal> {
        self.ask_to_end(&KeeperRequest::Stop { timeout }, timeout)
    }

    pub(crate) fn end(&self) -> Result<(), Refusal> {
        self.ask_to_end(&KeeperRequest::End, Duration::ZERO)
    }

    fn ask_to_end(&self, request: &KeeperRequest, timeout: Duration) -> Result<(), Refusal> {
        let ask = |keeper| protocol::send(keeper, request);
        let was_asked = UnixStream::connect(self.folder.path(KEEPER_SOCKET)).and_then(ask).is_ok();
        let stuck =
            || self.failed("its keeper does not end; it may be stopped, or its output blocked");
        poll(timeout.saturating_add(END_LIMIT), || (!self.has_keeper()).then_some(()))
            .ok_or_else(stuck)?;
        let Ok(mut record) = self.record() else { return Ok(()) };
        if was_asked && record.info.state == State::Dead {
            return Err(
                self.failed("it did not shut down, so writes that it had not flushed are lost")
            );
        }
        record.info.state = State::Stopped;
        // It may have been removed meanwhile.
        let _ = record.write(&self.folder);
        Ok(())
    }
}

fn poll<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        match look() {
            None if began.elapsed() < limit => thread::sleep(Duration::from_millis(10)),
            found => return found,
        }
    }
}
