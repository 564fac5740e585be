//! Hands guest RAM's page faults to another process, by Firecracker's handshake.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rekindle_devices::virtio::GuestRam;
use serde::Deserialize;
use serde_json::json;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::Userfault;
use super::memory_file::Region;
use crate::config::{HugePages, MachineConfig};
use crate::error::{Context, Error};

/// Both stay open: a server learns the monitor's process from the socket, and its end from that too.
pub struct PageServer {
    _faults: Userfault,
    _socket: UnixStream,
}

pub fn connect(
    path: &Path,
    memory: &GuestRam,
    machine: &MachineConfig,
) -> Result<PageServer, Error> {
    let faults = Userfault::register(memory, true).context("cannot use userfaultfd")?;
    let page_size = if machine.huge_pages == HugePages::TwoMib { 2 << 20 } else { 4096 };
    let describe = |&Region { host_address, size, offset, .. }| {
        // The older field counts bytes too, whatever its name says.
        json!({
            "base_host_virt_addr": host_address, "size": size, "offset": offset,
            "page_size": page_size, "page_size_kib": page_size,
        })
    };
    let message = json!(Vec::from_iter(faults.regions().iter().map(describe))).to_string();
    let send = || -> io::Result<UnixStream> {
        let socket = rekindle_disk::os::socket::connect(path)?;
        socket.send_with_fd(message.as_bytes(), faults.as_fd().as_raw_fd())?;
        Ok(socket)
    };
    let socket = send().context(format!("cannot reach the page server at {}", path.display()))?;
    Ok(PageServer { _faults: faults, _socket: socket })
}

/// The server's end of the handshake.
pub fn adopt(monitor: &UnixStream) -> io::Result<Userfault> {
    #[derive(Deserialize)]
    struct Described {
        base_host_virt_addr: u64,
        size: u64,
        offset: u64,
    }

    let mut message = [0; 4096];
    let (length, faults) = monitor.recv_with_fd(&mut message)?;
    let described: Vec<Described> = serde_json::from_slice(&message[..length])?;
    let regions = described.into_iter().map(|Described { base_host_virt_addr, size, offset }| {
        Region { offset, size, guest_address: 0, host_address: base_host_virt_addr }
    });
    Ok(Userfault::adopt(faults.ok_or(io::ErrorKind::InvalidData)?.into(), regions.collect()))
}
