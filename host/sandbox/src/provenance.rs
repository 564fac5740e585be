//! What another process must know of a VM to checkpoint or fork it.

use std::path::PathBuf;

use rekindle_disk::config::ImageSpec;
use rekindle_format::{Ancestor, Process};
use serde::{Deserialize, Serialize};

use crate::host::HostSettings;
use crate::net::Network;

/// In the VM's folder of sockets, unless the caller has named another.
pub const API_SOCKET: &str = "api";

/// Its paths are absolute.
#[derive(Clone, Serialize, Deserialize)]
pub struct Provenance {
    pub api_socket: Option<PathBuf>,
    /// The VM's folder of sockets, as the monitor names it.
    pub monitors_folder: PathBuf,
    pub daemon_socket: PathBuf,
    pub host: HostSettings,
    /// With its version and its domain.
    pub image: ImageSpec,
    pub read_only: bool,
    /// `image`, if that is a snapshot.
    pub resumed_from: Option<Ancestor>,
    /// What `image` says to run.
    pub process: Option<Process>,
    pub command: Vec<String>,
    pub drives: Vec<PathBuf>,
    pub network: Network,
    /// Why it takes a checkpoint, and no fork.
    pub fork_obstacle: Option<String>,
}
