//! What a VM's folder says of it.

use std::fs;
use std::io;
use std::time::{SystemTime, UNIX_EPOCH};

use rekindle_disk::os::socket::is_alive;
use rekindle_disk::protocol::Refusal;
use serde::{Deserialize, Serialize};

use crate::agent::AgentAddress;
use crate::folder::Folder;
use crate::name::Name;
use crate::net::PortMapping;
use crate::provenance::Provenance;

const RECORD: &str = "vm.json";
pub const KEEPER_SOCKET: &str = "keeper";
pub const SOCKETS: &str = "sockets";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Starting,
    Running,
    /// Its program has ended, or its guest has powered off.
    Exited,
    /// It was told to stop.
    Stopped,
    /// Its guest has crashed, its monitor or its keeper was killed, or the host has restarted.
    Dead,
}

impl State {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Starting | Self::Running)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VmInfo {
    pub name: Name,
    pub image: String,
    pub command: Vec<String>,
    pub state: State,
    /// What `run` would have exited with.
    pub exit_status: Option<u8>,
    /// The keeper's process, while there is one.
    pub pid: Option<u32>,
    pub ports: Vec<PortMapping>,
    /// In seconds since 1970.
    pub started_at: u64,
    pub ended_at: Option<u64>,
}

impl VmInfo {
    pub(super) fn end(&mut self, state: State, exit_status: Option<u8>) {
        self.state = state;
        self.exit_status = exit_status;
        self.pid = None;
        self.ports.clear();
        self.ended_at = Some(now());
    }
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub info: VmInfo,
    /// From when the monitor runs until the end.
    pub agent: Option<Result<AgentAddress, Refusal>>,
    /// Likewise.
    #[serde(default)]
    pub provenance: Option<Result<Provenance, Refusal>>,
}

impl Record {
    /// One whose keeper has gone without a word comes back as dead, with `true`.
    pub fn read(folder: &Folder) -> io::Result<(Self, bool)> {
        // First, since a keeper writes its last record before it leaves.
        let has_keeper = is_alive(&folder.path(KEEPER_SOCKET));
        let mut record: Self = serde_json::from_slice(&fs::read(folder.path(RECORD))?)?;
        let is_abandoned = !has_keeper && !record.info.state.is_over();
        if is_abandoned {
            record.info.end(State::Dead, None);
            record.agent = None;
            record.provenance = None;
        }
        Ok((record, is_abandoned))
    }

    /// It is not synced: after a power loss the VM is gone, whatever this says.
    pub fn write(&self, folder: &Folder) -> io::Result<()> {
        let new = folder.path("vm.new");
        fs::write(&new, serde_json::to_vec(self)?)?;
        fs::rename(new, folder.path(RECORD))
    }
}
