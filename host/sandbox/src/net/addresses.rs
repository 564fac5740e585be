//! The addresses on a guest's link. Each guest has a link of its own, so all have the same.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
/// Also where connections to published ports seem to come from.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
/// Each stands for one of the host's.
pub const NAME_SERVERS: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 0, 2, 3), Ipv4Addr::new(10, 0, 2, 4)];
pub const DNS_PORT: u16 = 53;
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 2);
/// A /64, in which the guest chooses its address.
pub const PREFIX_V6: Ipv6Addr = Ipv6Addr::new(0xfd72, 0x656b, 0x696e, 0, 0, 0, 0, 0);
pub const GUEST_MAC: [u8; 6] = [6, 0, 10, 0, 2, 15];
pub const GATEWAY_MAC: [u8; 6] = [6, 0, 10, 0, 2, 2];
/// Large, since the work is for each frame, and so that no datagram is cut into fragments.
pub const MTU: u16 = 65_520;

/// Both ends, as the guest sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub guest: SocketAddr,
    pub peer: SocketAddr,
}

/// Hands out the gateway's ports in turn.
#[derive(Default)]
pub struct GatewayPorts(u16);

impl GatewayPorts {
    /// Far fewer flows than ports can exist, so one is free.
    pub fn flow_to(&mut self, port: u16, is_used: impl Fn(&Flow) -> bool) -> Flow {
        loop {
            self.0 = self.0.wrapping_add(1).max(1024);
            let flow = Flow { guest: (GUEST, port).into(), peer: (GATEWAY, self.0).into() };
            if !is_used(&flow) {
                return flow;
            }
        }
    }
}
