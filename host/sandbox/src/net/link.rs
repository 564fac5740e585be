//! The guest's Ethernet. It answers for every neighbour that the guest asks for, and passes IP packets on.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv6Addr};

use rekindle_devices::net::HEADER_BYTES;
use smoltcp::phy::{self, Checksum, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame,
    EthernetProtocol, EthernetRepr, Icmpv6Packet, Icmpv6Repr, IpProtocol, IpRepr, Ipv4Packet,
    Ipv6Packet, NdiscNeighborFlags, NdiscPrefixInfoFlags, NdiscPrefixInformation, NdiscRepr,
    NdiscRouterFlags,
};
use socket2::Socket;

use super::addresses::{GATEWAY_MAC, GATEWAY_V6, GUEST, GUEST_MAC, MTU, PREFIX_V6};

const MAX_QUEUED_FRAMES: usize = 64;
const PAYLOAD_AT: usize = HEADER_BYTES + ETHERNET_HEADER_LEN;
const GATEWAY: EthernetAddress = EthernetAddress(GATEWAY_MAC);
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// Neighbour discovery accepts no other.
const HOP_LIMIT: u8 = 255;
const ROUTER_LIFETIME: Duration = Duration::from_secs(9000);

/// An IP packet that is no fragment.
pub struct Packet<'a> {
    pub whole: &'a [u8],
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpProtocol,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn parse(whole: &'a [u8]) -> Option<Self> {
        let (source, destination, protocol, payload) = match whole.first()? >> 4 {
            4 => {
                let ip = Ipv4Packet::new_checked(whole).ok();
                let ip = ip.filter(|ip| !ip.more_frags() && ip.frag_offset() == 0)?;
                (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
            }
            6 => {
                let ip = Ipv6Packet::new_checked(whole).ok()?;
                (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
            }
            _ => return None,
        };
        Some(Self { whole, source, destination, protocol, payload })
    }
}

pub struct Link {
    /// It does not block.
    pub wire: Socket,
    guest: EthernetAddress,
    /// Frames that the wire has had no room for.
    queued: VecDeque<Vec<u8>>,
    has_router: bool,
}

impl Link {
    pub fn new(wire: Socket, has_router: bool) -> Self {
        Self { wire, guest: EthernetAddress(GUEST_MAC), queued: VecDeque::new(), has_router }
    }

    pub fn is_blocked(&self) -> bool {
        !self.queued.is_empty()
    }

    pub fn flush(&mut self) {
        while let Some(frame) = self.queued.front() {
            match self.wire.send(frame) {
                Err(why) if why.kind() == ErrorKind::WouldBlock => return,
                _ => self.queued.pop_front(),
            };
        }
    }

    /// The length of the next frame, or 0 once the monitor has gone.
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.wire).read(buffer)
    }

    /// The packet in `frame`, unless it is only about the link.
    pub fn take<'a>(&mut self, frame: &'a [u8]) -> Option<Packet<'a>> {
        let frame = EthernetFrame::new_checked(frame.get(HEADER_BYTES..)?).ok()?;
        self.guest = frame.src_addr();
        let packet = match frame.ethertype() {
            EthernetProtocol::Arp => return self.answer_arp(frame.payload()).and(None),
            EthernetProtocol::Ipv4 | EthernetProtocol::Ipv6 => Packet::parse(frame.payload())?,
            _ => return None,
        };
        self.answer_discovery(&packet).is_none().then_some(packet)
    }

    fn answer_arp(&mut self, payload: &[u8]) -> Option<()> {
        let ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            target_protocol_addr,
            ..
        } = ArpRepr::parse(&ArpPacket::new_checked(payload).ok()?).ok()?
        else {
            return None;
        };
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: GATEWAY,
            source_protocol_addr: Some(target_protocol_addr).filter(|it| *it != GUEST)?,
            target_hardware_addr: source_hardware_addr,
            target_protocol_addr: source_protocol_addr,
        };
        self.send(reply.buffer_len(), |room| {
            reply.emit(&mut ArpPacket::new_unchecked(room));
            EthernetProtocol::Arp
        });
        Some(())
    }

    fn answer_discovery(&mut self, packet: &Packet) -> Option<()> {
        let (IpAddr::V6(asker), IpProtocol::Icmpv6) = (packet.source, packet.protocol) else {
            return None;
        };
        match NdiscRepr::parse(&Icmpv6Packet::new_checked(packet.payload).ok()?).ok()? {
            NdiscRepr::RouterSolicit { .. } => self.advertise(),
            NdiscRepr::NeighborSolicit { target_addr: GATEWAY_V6, .. } => {
                let flags = NdiscNeighborFlags::all();
                let lladdr = Some(GATEWAY.into());
                let answer = NdiscRepr::NeighborAdvert { flags, target_addr: GATEWAY_V6, lladdr };
                self.send_discovery(asker, answer);
            }
            _ => {}
        }
        Some(())
    }

    /// Gives the guest an IPv6 address and a route, for longer than an hour.
    pub fn advertise(&mut self) {
        let prefix = NdiscPrefixInformation {
            prefix_len: 64,
            flags: NdiscPrefixInfoFlags::ADDRCONF,
            valid_lifetime: ROUTER_LIFETIME,
            preferred_lifetime: ROUTER_LIFETIME,
            prefix: PREFIX_V6,
        };
        let advertisement = NdiscRepr::RouterAdvert {
            hop_limit: 64,
            flags: NdiscRouterFlags::empty(),
            router_lifetime: ROUTER_LIFETIME,
            reachable_time: Duration::ZERO,
            retrans_time: Duration::ZERO,
            lladdr: Some(GATEWAY.into()),
            mtu: None,
            prefix_info: Some(prefix),
        };
        if self.has_router {
            self.send_discovery(ALL_NODES, advertisement);
        }
    }

    fn send_discovery(&mut self, to: Ipv6Addr, message: NdiscRepr) {
        let message = Icmpv6Repr::Ndisc(message);
        let length = message.buffer_len();
        self.send_ip(GATEWAY_V6.into(), to.into(), IpProtocol::Icmpv6, length, |room| {
            let mut packet = Icmpv6Packet::new_unchecked(room);
            message.emit(&GATEWAY_V6, &to, &mut packet, &ChecksumCapabilities::default());
        });
    }

    /// The addresses are of one family. What is too long for the link is dropped.
    pub fn send_ip(
        &mut self,
        source: IpAddr,
        destination: IpAddr,
        protocol: IpProtocol,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let header = IpRepr::new(source.into(), destination.into(), protocol, length, HOP_LIMIT);
        if header.buffer_len() <= usize::from(MTU) {
            phy::TxToken::consume(self, header.buffer_len(), |room| {
                header.emit(&mut *room, &ChecksumCapabilities::default());
                fill(&mut room[header.header_len()..]);
            });
        }
    }

    fn send(&mut self, length: usize, fill: impl FnOnce(&mut [u8]) -> EthernetProtocol) {
        let mut frame = vec![0; PAYLOAD_AT + length];
        let ethertype = fill(&mut frame[PAYLOAD_AT..]);
        let header = EthernetRepr { src_addr: GATEWAY, dst_addr: self.guest, ethertype };
        header.emit(&mut EthernetFrame::new_unchecked(&mut frame[HEADER_BYTES..]));
        if self.queued.len() < MAX_QUEUED_FRAMES {
            self.queued.push_back(frame);
            self.flush();
        }
    }
}

impl phy::TxToken for &mut Link {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut result = None;
        self.send(length, |room| {
            result = Some(fill(room));
            if room[0] >> 4 == 4 { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 }
        });
        result.expect("`send` fills every frame")
    }
}

/// `smoltcp`'s view of the link, with at most one packet that has arrived.
pub struct Device<'a> {
    pub link: &'a mut Link,
    pub arrived: Option<&'a [u8]>,
}

pub struct Arrived<'a>(&'a [u8]);

impl phy::RxToken for Arrived<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::Device for Device<'_> {
    type RxToken<'a>
        = Arrived<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Link
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Arrived<'_>, &mut Link)> {
        Some((Arrived(self.arrived.take()?), self.link))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Link> {
        (!self.link.is_blocked()).then_some(self.link)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        // A guest leaves this checksum to its device.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}
