//! A guest's network without root: a stack on a thread of this process, which turns the guest's packets
//! into calls on ordinary sockets.
//!
//! The monitor sends it frames over a Unix socket. [`link`] is the Ethernet, [`tcp`] and [`datagrams`]
//! hold the flows, and every new flow from the guest passes the [`guard`].

mod addresses;
mod datagrams;
mod guard;
mod link;
mod ports;
mod route;
mod stack;
mod tcp;
#[cfg(test)]
mod tests;

use std::io::{self, PipeWriter};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::thread::JoinHandle;

use ipnet::IpNet;
use rekindle_disk::protocol::Refusal;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

pub use self::addresses::{GUEST_MAC, MTU};
use self::guard::Guard;
pub use self::guard::parse_network;
use self::ports::Published;
pub use self::ports::{PortMapping, Protocol};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Network {
    pub ports: Vec<PortMapping>,
    /// Lets the guest reach public addresses, and the host's name servers.
    pub is_open: bool,
    /// What it may reach besides, if it is open.
    pub allowed: Vec<IpNet>,
}

impl Network {
    pub(crate) fn is_wanted(&self) -> bool {
        self.is_open || !self.ports.is_empty()
    }
}

/// Dropping it closes the ports.
pub struct UserNetwork {
    /// With the ports that the host has chosen.
    pub ports: Vec<PortMapping>,
    pub gateway: Option<Ipv4Addr>,
    pub name_servers: Vec<Ipv4Addr>,
    stop: Option<PipeWriter>,
    thread: Option<JoinHandle<()>>,
}

impl UserNetwork {
    pub const ADDRESS: Ipv4Addr = addresses::GUEST;
    pub const NETMASK: Ipv4Addr = addresses::NETMASK;

    /// Listens at `socket` for one monitor.
    pub fn start(network: &Network, socket: &Path) -> Result<Self, Refusal> {
        let published = network.ports.iter().map(Published::bind).collect::<Result<Vec<_>, _>>()?;
        let resolvers = if network.is_open { host_resolvers() } else { Vec::new() };
        let name_servers = addresses::NAME_SERVERS.into_iter().take(resolvers.len()).collect();
        let guard = Guard { is_open: network.is_open, allowed: network.allowed.clone(), resolvers };
        let ports = published.iter().map(|it| it.mapping).collect();
        let start = || {
            let listener = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
            listener.bind(&SockAddr::unix(socket)?).and_then(|()| listener.listen(1))?;
            let (stopped, stop) = io::pipe()?;
            let run = move || {
                if let Err(why) = stack::run(listener, stopped, published, guard) {
                    tracing::error!("the guest's network has failed: {why}");
                }
            };
            io::Result::Ok((stop, std::thread::Builder::new().name("network".into()).spawn(run)?))
        };
        let started = start().map_err(|why| format!("cannot start the guest's network: {why}"));
        let (stop, thread) = started.map_err(Refusal::failed)?;
        let gateway = network.is_open.then_some(addresses::GATEWAY);
        Ok(Self { ports, gateway, name_servers, stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for UserNetwork {
    fn drop(&mut self) {
        self.stop = None;
        self.thread.take().map(JoinHandle::join);
    }
}

/// As the C library finds them.
fn host_resolvers() -> Vec<SocketAddr> {
    let text = std::fs::read("/etc/resolv.conf").unwrap_or_default();
    let address =
        |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let mut found = Vec::from_iter(String::from_utf8_lossy(&text).lines().filter_map(address));
    if found.is_empty() {
        found.push(Ipv4Addr::LOCALHOST.into());
    }
    found.into_iter().map(|address| SocketAddr::new(address, addresses::DNS_PORT)).collect()
}
