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

/// How long a program has between SIGTERM and SIGKILL, unless the caller says.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const START_LIMIT: Duration = Duration::from_secs(120);
/// More than a guest is given to write out its files and to power off.
const END_LIMIT: Duration = Duration::from_secs(400);

#[derive(Serialize, Deserialize)]
pub enum KeeperRequest {
    Stop { timeout: Duration },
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

    pub fn info(&self) -> Result<VmInfo, Refusal> {
        self.record().map(|record| record.info)
    }

    /// Waits for a VM that is starting.
    pub fn agent(&self) -> Result<Agent, Refusal> {
        let look = || match self.record() {
            Ok(Record { agent: Some(Err(barrier)), .. }) => Some(Err(barrier.about(&self.name))),
            Ok(Record { info, .. }) if info.state == State::Starting => None,
            Ok(Record { agent, .. }) => {
                Some(agent.unwrap_or_else(|| Err(self.failed("it is not running"))))
            }
            Err(why) => Some(Err(why)),
        };
        let late = || self.failed("its agent has not started; the kernel may lack vsock");
        let address = poll(START_LIMIT, look).ok_or_else(late)??;
        let sockets = Folder::open(&self.folder.path(SOCKETS));
        Ok(Agent { address, sockets: sockets.map_err(|why| self.failed(why))? })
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
        let ask = |keeper| protocol::send(keeper, &KeeperRequest::Stop { timeout });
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
