//! Carries the guest's UDP and its pings, each flow on a socket of the host.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{
    Icmpv4Message, Icmpv4Packet, Icmpv6Message, Icmpv6Packet, IpProtocol, UDP_HEADER_LEN,
    UdpPacket, UdpRepr,
};
use socket2::{Domain, Protocol, SockAddr, Socket, Type};

use super::addresses::{Flow, GatewayPorts};
use super::link::{Link, Packet};
use super::ports::Published;

/// Beyond this, a new flow takes the place of the one that has been idle longest.
const MAX_FLOWS: usize = 512;
const IDLE: Duration = Duration::from_secs(120);
const ECHO_HEADER_BYTES: usize = 8;
/// A ping's flow has this for the peer's port, and its identifier for the guest's.
const PING: u16 = 0;

struct Route {
    socket: Arc<Socket>,
    /// Who has sent to a published port. Without one, the socket is this flow's own.
    client: Option<SocketAddr>,
    last_used: Instant,
}

#[derive(Default)]
pub struct Datagrams {
    routes: HashMap<Flow, Route>,
    ports: GatewayPorts,
}

impl Datagrams {
    /// `destination` says where a new flow leads. One that leads nowhere is dropped.
    pub fn take(
        &mut self,
        packet: &Packet,
        destination: impl FnOnce(SocketAddr) -> Option<SocketAddr>,
        now: Instant,
    ) -> Option<()> {
        let (guest_port, peer_port, data) = parse(packet)?;
        let guest = (packet.source, guest_port).into();
        let flow = Flow { guest, peer: (packet.destination, peer_port).into() };
        if !self.routes.contains_key(&flow) {
            let socket = connect(destination(flow.peer)?).ok()?.into();
            self.add(flow, Route { socket, client: None, last_used: now });
        }
        let route = self.routes.get_mut(&flow)?;
        route.last_used = now;
        let sent = match route.client {
            Some(client) => route.socket.send_to(data, &SockAddr::from(client)),
            None => route.socket.send(data),
        };
        sent.ok().map(drop)
    }

    fn add(&mut self, flow: Flow, route: Route) {
        self.routes.retain(|_, old| route.last_used < old.last_used + IDLE);
        let oldest = self.routes.iter().min_by_key(|(_, old)| old.last_used).map(|(flow, _)| *flow);
        if let Some(oldest) = oldest.filter(|_| self.routes.len() >= MAX_FLOWS) {
            self.routes.remove(&oldest);
        }
        self.routes.insert(flow, route);
    }

    pub fn watched(&self) -> impl Iterator<Item = (Flow, BorrowedFd<'_>)> {
        let own = self.routes.iter().filter(|(_, route)| route.client.is_none());
        own.map(|(flow, route)| (*flow, route.socket.as_fd()))
    }

    pub fn on_reply(&mut self, flow: Flow, buffer: &mut [u8], link: &mut Link, now: Instant) {
        let Some(route) = self.routes.get_mut(&flow) else { return };
        if let Ok(count) = (&*route.socket).read(buffer) {
            route.last_used = now;
            deliver(flow, &buffer[..count], link);
        }
    }

    pub fn on_published(
        &mut self,
        port: &Published,
        buffer: &mut [u8],
        link: &mut Link,
        now: Instant,
    ) {
        let flags = rustix::net::RecvFlags::empty();
        let Ok((count, _, Some(from))) = rustix::net::recvfrom(&port.socket, &mut *buffer, flags)
        else {
            return;
        };
        let Ok(client) = SocketAddr::try_from(from).map(Some) else { return };
        let is_same = |it: &Route| it.client == client && Arc::ptr_eq(&it.socket, &port.socket);
        let flow = match self.routes.iter_mut().find(|(_, route)| is_same(route)) {
            Some((flow, route)) => {
                route.last_used = now;
                *flow
            }
            None => {
                let flow =
                    self.ports.flow_to(port.mapping.guest, |it| self.routes.contains_key(it));
                self.add(flow, Route { socket: port.socket.clone(), client, last_used: now });
                flow
            }
        };
        deliver(flow, &buffer[..count], link);
    }
}

/// The guest's port, the peer's, and what the host's socket is to send.
fn parse<'a>(packet: &Packet<'a>) -> Option<(u16, u16, &'a [u8])> {
    let request: u8 = match (packet.protocol, packet.source) {
        (IpProtocol::Udp, _) => {
            let udp = UdpPacket::new_checked(packet.payload).ok();
            let udp = udp.filter(|udp| udp.dst_port() != PING)?;
            return Some((udp.src_port(), udp.dst_port(), udp.payload()));
        }
        (IpProtocol::Icmp, IpAddr::V4(_)) => Icmpv4Message::EchoRequest.into(),
        (IpProtocol::Icmpv6, IpAddr::V6(_)) => Icmpv6Message::EchoRequest.into(),
        _ => return None,
    };
    let &[kind, _, _, _, high, low, _, _] = packet.payload.first_chunk()?;
    (kind == request).then(|| (u16::from_be_bytes([high, low]), PING, packet.payload))
}

/// A ping needs the user's group in `net.ipv4.ping_group_range`.
fn connect(address: SocketAddr) -> io::Result<Socket> {
    let ping = if address.is_ipv4() { Protocol::ICMPV4 } else { Protocol::ICMPV6 };
    let protocol = (address.port() == PING).then_some(ping);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), protocol)?;
    socket.connect(&address.into()).map(|()| socket)
}

fn deliver(Flow { guest, peer }: Flow, data: &[u8], link: &mut Link) {
    let (from, to) = (peer.ip(), guest.ip());
    if peer.port() != PING {
        let header = UdpRepr { src_port: peer.port(), dst_port: guest.port() };
        return link.send_ip(from, to, IpProtocol::Udp, UDP_HEADER_LEN + data.len(), |room| {
            let mut packet = UdpPacket::new_unchecked(room);
            let fill = |room: &mut [u8]| room.copy_from_slice(data);
            let sums = ChecksumCapabilities::default();
            header.emit(&mut packet, &from.into(), &to.into(), data.len(), fill, &sums);
        });
    }
    if data.len() < ECHO_HEADER_BYTES {
        return;
    }
    // The host's kernel has put in an identifier of its own.
    let protocol = if to.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 };
    link.send_ip(from, to, protocol, data.len(), |room| {
        room.copy_from_slice(data);
        room[4..6].copy_from_slice(&guest.port().to_be_bytes());
        match (from, to) {
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                Icmpv6Packet::new_unchecked(room).fill_checksum(&from, &to)
            }
            _ => Icmpv4Packet::new_unchecked(room).fill_checksum(),
        }
    });
}
