//! What the sandbox itself joins a guest to, as against what the caller has named.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use rekindle_vmm::config::SOCKET_PREFIX;

use crate::folder::Folder;
use crate::net::UserNetwork;
use crate::program::Mailbox;
use crate::volumes::VolumeDisk;

pub const NETWORK_SOCKET: &str = "network";

pub struct OwnDevices<'a> {
    pub sockets: &'a Folder,
    /// With one, the guest runs a program.
    pub mailbox: Option<&'a Mailbox>,
    pub vsock: Option<PathBuf>,
    pub network: Option<&'a UserNetwork>,
    pub disks: &'a [VolumeDisk],
}

impl OwnDevices<'_> {
    /// The `host_dev_name` of the network.
    pub fn wire(&self) -> Option<String> {
        let path = self.sockets.path(NETWORK_SOCKET);
        self.network.map(|_| format!("{SOCKET_PREFIX}{}", path.display()))
    }

    /// What the monitor must inherit.
    pub fn files(&self) -> Vec<Arc<File>> {
        let disks = self.disks.iter().map(|disk| &disk.file);
        let mailbox = self.mailbox.map(|mailbox| &mailbox.file);
        disks.chain(mailbox).chain([&self.sockets.0]).cloned().collect()
    }
}
