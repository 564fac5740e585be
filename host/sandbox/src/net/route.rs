//! Asks the kernel where an address leads. Unlike a list of the interfaces' addresses, this is always
//! current, and covers whole ranges that the host takes for its own.

use std::io;
use std::net::IpAddr;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// Of `struct nlmsghdr` and of `struct rtmsg`.
const HEADER_BYTES: usize = 16;
const ROUTE_BYTES: usize = 12;
const ROUTE_TYPE_AT: usize = HEADER_BYTES + 7;

/// False for an address of this host, for one with no route, and if the kernel cannot be asked.
pub fn is_elsewhere(address: IpAddr) -> bool {
    route_type(address).is_ok_and(|kind| kind == Some(libc::RTN_UNICAST))
}

fn route_type(address: IpAddr) -> io::Result<Option<u8>> {
    let (family, octets) = match address {
        IpAddr::V4(it) => (libc::AF_INET, it.octets().to_vec()),
        IpAddr::V6(it) => (libc::AF_INET6, it.octets().to_vec()),
    };
    let attribute_bytes = 4 + octets.len();
    let mut route = [0; ROUTE_BYTES];
    route[..2].copy_from_slice(&[family as u8, 8 * octets.len() as u8]);
    let request = [
        &((HEADER_BYTES + ROUTE_BYTES + attribute_bytes) as u32).to_ne_bytes()[..],
        &libc::RTM_GETROUTE.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &route,
        &(attribute_bytes as u16).to_ne_bytes(),
        &libc::RTA_DST.to_ne_bytes(),
        &octets,
    ];
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let kernel = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    net::send(&kernel, &request.concat(), SendFlags::empty())?;
    // The kernel has answered before `send` returns.
    let mut reply = [0; HEADER_BYTES + ROUTE_BYTES];
    net::recv(&kernel, &mut reply, RecvFlags::empty())?;
    Ok((reply[4..6] == libc::RTM_NEWROUTE.to_ne_bytes()).then_some(reply[ROUTE_TYPE_AT]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_of_loopback_is_this_host() {
        assert_eq!(route_type([127, 1, 2, 3].into()).unwrap(), Some(libc::RTN_LOCAL));
    }
}
