//! The host's ports that lead into a guest.

use std::fmt::{self, Display};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use rekindle_disk::protocol::Refusal;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

const BACKLOG: i32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortMapping {
    /// With port 0, the host chooses one.
    pub host: SocketAddr,
    pub guest: u16,
    pub protocol: Protocol,
}

impl FromStr for PortMapping {
    type Err = String;

    /// `[[ADDRESS:]HOST:]GUEST[/tcp|/udp]`
    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (ports, protocol) = match text.trim().split_once('/') {
                None => (text.trim(), Protocol::Tcp),
                Some((ports, name)) if name.eq_ignore_ascii_case("tcp") => (ports, Protocol::Tcp),
                Some((ports, name)) if name.eq_ignore_ascii_case("udp") => (ports, Protocol::Udp),
                Some(_) => return None,
            };
            let mut parts = ports.rsplitn(3, ':');
            let guest = parts.next()?.parse().ok().filter(|port| *port != 0)?;
            let port = parts.next().filter(|it| !it.is_empty()).map_or(Ok(0), str::parse).ok()?;
            let address: IpAddr = match parts.next() {
                None | Some("localhost") => Ipv4Addr::LOCALHOST.into(),
                Some(address) => address.trim_matches(['[', ']']).parse().ok()?,
            };
            Some(Self { host: (address, port).into(), guest, protocol })
        };
        parse().ok_or_else(|| {
            format!(
                "{text:?} is no port mapping; write it like 8080:80, 0.0.0.0:8080:80 or 53:53/udp"
            )
        })
    }
}

impl Display for PortMapping {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = if self.protocol == Protocol::Tcp { "tcp" } else { "udp" };
        write!(formatter, "{}->{}/{protocol}", self.host, self.guest)
    }
}

pub struct Published {
    pub mapping: PortMapping,
    /// It does not block.
    pub socket: Arc<Socket>,
}

impl Published {
    pub fn bind(mapping: &PortMapping) -> Result<Self, Refusal> {
        let bind = || {
            let is_tcp = mapping.protocol == Protocol::Tcp;
            let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
            let socket = Socket::new(Domain::for_address(mapping.host), kind.nonblocking(), None)?;
            // With UDP, this would let two VMs have one port.
            socket.set_reuse_address(is_tcp)?;
            if mapping.host.is_ipv6() {
                socket.set_only_v6(true)?;
            }
            socket.bind(&mapping.host.into())?;
            if is_tcp {
                socket.listen(BACKLOG)?;
            }
            let host = socket.local_addr()?.as_socket().unwrap_or(mapping.host);
            io::Result::Ok(Self {
                mapping: PortMapping { host, ..*mapping },
                socket: socket.into(),
            })
        };
        bind().map_err(|why| Refusal::failed(format!("cannot listen on {}: {why}", mapping.host)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_on_loopback_unless_an_address_is_given() {
        for (text, meant) in [
            ("8080:80", "127.0.0.1:8080->80/tcp"),
            ("80", "127.0.0.1:0->80/tcp"),
            ("0.0.0.0:53:5353/UDP", "0.0.0.0:53->5353/udp"),
            ("[::1]:8080:80/tcp", "[::1]:8080->80/tcp"),
            ("10.0.0.1::80", "10.0.0.1:0->80/tcp"),
        ] {
            assert_eq!(text.parse::<PortMapping>().unwrap().to_string(), meant);
        }
        for text in ["", "80:0", "70000:80", "a:80", ":80:80", "80:80/sctp", "80-90:80-90"] {
            assert!(text.parse::<PortMapping>().is_err(), "{text}");
        }
    }
}
