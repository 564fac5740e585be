//! The metadata service: a JSON document that the host sets and the guest reads over HTTP.
//!
//! It lives inside a network device, behind a TCP stack of its own, and opens no socket on the host.

mod endpoint;
mod http;
mod store;
#[cfg(test)]
pub(crate) mod tests;

use std::net::Ipv4Addr;

pub use endpoint::Endpoint;
pub use store::{Store, StoreError};

/// The service's Ethernet address, which is Firecracker's.
pub const MAC: [u8; 6] = [0x06, 0x01, 0x23, 0x45, 0x67, 0x01];

crate::counters!(Counters {
    rx_accepted,
    /// Packets for the service's address that are not TCP.
    rx_accepted_unusual,
    rx_count,
    rx_invalid_token,
    rx_no_token,
    tx_bytes,
    tx_count,
    tx_frames,
    connections_created,
    connections_destroyed,
});

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub address: Ipv4Addr,
    /// Version 2 of the protocol.
    pub needs_token: bool,
    /// Answers in plain text even when asked for JSON, as EC2 does.
    pub is_always_text: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let address = Ipv4Addr::new(169, 254, 169, 254);
        Self { address, needs_token: false, is_always_text: false }
    }
}
