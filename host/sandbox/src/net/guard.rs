//! Decides where a guest may connect to. It judges addresses, at each connection, so no name and no
//! redirect gets around it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::addresses::{DNS_PORT, NAME_SERVERS};

const fn v4(octets: [u8; 4], bits: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), bits)
}

const fn v6(first: u16, second: u16, bits: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0), bits)
}

const NOT_PUBLIC: [Ipv4Net; 11] = [
    v4([0, 0, 0, 0], 8),
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([127, 0, 0, 0], 8),
    // Azure's services for its own machines.
    v4([168, 63, 129, 16], 32),
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    v4([224, 0, 0, 0], 3),
];
const GLOBAL: Ipv6Net = v6(0x2000, 0, 3);
/// These three lead on to an IPv4 address.
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);
const SIX_TO_FOUR: Ipv6Net = v6(0x2002, 0, 16);
const TEREDO: Ipv6Net = v6(0x2001, 0, 32);

pub struct Guard {
    pub is_open: bool,
    pub allowed: Vec<IpNet>,
    pub resolvers: Vec<SocketAddr>,
}

impl Guard {
    /// Where the host connects to for the guest, if anywhere. `is_elsewhere` says that an address
    /// is routed to another machine.
    pub fn destination(
        &self,
        wanted: SocketAddr,
        is_elsewhere: impl Fn(IpAddr) -> bool,
    ) -> Option<SocketAddr> {
        if !self.is_open {
            return None;
        }
        let is_asked = |server: &Ipv4Addr| wanted == (*server, DNS_PORT).into();
        if let Some(number) = NAME_SERVERS.iter().position(is_asked) {
            return self.resolvers.get(number).copied();
        }
        let address = wanted.ip().to_canonical();
        let is_allowed = self.allowed.iter().any(|network| network.contains(&address));
        (is_allowed || is_public(address, &is_elsewhere)).then(|| (address, wanted.port()).into())
    }
}

fn is_public(address: IpAddr, is_elsewhere: &impl Fn(IpAddr) -> bool) -> bool {
    let leads_to_public = |bits: u128| is_public(Ipv4Addr::from(bits as u32).into(), is_elsewhere);
    let is_public = match address {
        IpAddr::V4(it) => !NOT_PUBLIC.iter().any(|network| network.contains(&it)),
        IpAddr::V6(it) if NAT64.contains(&it) => leads_to_public(it.to_bits()),
        IpAddr::V6(it) if SIX_TO_FOUR.contains(&it) => leads_to_public(it.to_bits() >> 80),
        IpAddr::V6(it) => GLOBAL.contains(&it) && !TEREDO.contains(&it),
    };
    is_public && is_elsewhere(address)
}

/// `ADDRESS` or `ADDRESS/BITS`.
pub fn parse_network(text: &str) -> Result<IpNet, String> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    network.map_err(|_| format!("{text:?} is no address or network; write it like 10.1.0.0/16"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reaches(guard: &Guard, address: &str) -> bool {
        let own: [IpAddr; 2] = ["93.184.0.1", "2a00::1"].map(|it| it.parse().unwrap());
        let wanted = SocketAddr::new(address.parse().unwrap(), 80);
        guard.destination(wanted, |it| !own.contains(&it)).is_some()
    }

    #[test]
    fn only_public_addresses_of_other_machines_are_reached() {
        let guard = Guard { is_open: true, allowed: Vec::new(), resolvers: Vec::new() };
        let public = "1.1.1.1 172.32.0.1 100.128.0.1 2a00::2 64:ff9b::1.1.1.1 2002:101:101::1";
        public.split(' ').for_each(|it| assert!(reaches(&guard, it), "{it}"));
        let barred = "0.0.0.0 127.0.0.1 127.9.9.9 10.0.2.2 10.0.2.3 172.31.0.1 192.168.1.1 \
            169.254.169.254 100.100.100.200 168.63.129.16 224.0.0.1 255.255.255.255 93.184.0.1 \
            :: ::1 fe80::1 fc00::1 fd00:ec2::254 fec0::1 ff02::1 2a00::1 ::ffff:127.0.0.1 \
            ::ffff:93.184.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b::93.184.0.1 64:ff9b:1::1 \
            2002:a00:1::1 2001::1";
        barred.split_whitespace().for_each(|it| assert!(!reaches(&guard, it), "{it}"));
    }

    #[test]
    fn the_operator_opens_exactly_what_is_named() {
        let allowed = ["10.1.0.0/16", "2a00::1"].map(|it| parse_network(it).unwrap()).into();
        let resolver = "127.0.0.53:53".parse().unwrap();
        let guard = Guard { is_open: true, allowed, resolvers: vec![resolver] };
        assert!(reaches(&guard, "10.1.2.3") && reaches(&guard, "2a00::1"));
        assert!(!reaches(&guard, "10.2.0.1") && !reaches(&guard, "93.184.0.1"));
        let ask = |guard: &Guard, at: &str| guard.destination(at.parse().unwrap(), |_| true);
        assert_eq!(ask(&guard, "10.0.2.3:53"), Some(resolver));
        assert_eq!(ask(&guard, "10.0.2.4:53").or(ask(&guard, "127.0.0.53:53")), None);
        let closed = Guard { is_open: false, ..guard };
        assert_eq!(ask(&closed, "10.0.2.3:53").or(ask(&closed, "1.1.1.1:80")), None);
    }
}
