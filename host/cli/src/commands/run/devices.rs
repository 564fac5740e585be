//! The guest's further drives and its network.

use std::net::Ipv4Addr;

use clap::Args;
use serde_json::{Value, json};

#[derive(Args)]
#[command(next_help_heading = "Devices")]
pub struct Devices {
    /// A further drive, from /dev/vdb on: a file, a device or a .rekindle file; may be repeated
    #[arg(long = "drive", value_name = "PATH[,ro]")]
    drives: Vec<String>,
    /// A tap of the host, as a network interface, from eth0 on; may be repeated
    #[arg(long = "tap", value_name = "NAME[,mac=ADDRESS]")]
    taps: Vec<String>,
    /// Join the guest's vsock, as CID 3, to this Unix socket
    #[arg(long, value_name = "PATH")]
    pub vsock: Option<String>,
    /// Have the guest's kernel give eth0 this address
    #[arg(long, value_name = "ADDRESS/BITS", requires = "taps", value_parser = network)]
    ip: Option<(Ipv4Addr, Ipv4Addr)>,
    /// The guest's default route
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    gateway: Option<Ipv4Addr>,
    /// The guest's name server
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    dns: Option<Ipv4Addr>,
}

/// An address, and the mask of its network.
fn network(text: &str) -> Result<(Ipv4Addr, Ipv4Addr), &'static str> {
    let parse = || {
        let (address, bits) = text.split_once('/')?;
        let bits = bits.parse().ok().filter(|bits: &u32| (1..=32).contains(bits))?;
        Some((address.parse().ok()?, (u32::MAX << (32 - bits)).into()))
    };
    parse().ok_or("write it like 172.16.0.2/24")
}

impl Devices {
    pub fn drives(&self) -> impl Iterator<Item = Value> {
        (1..).zip(&self.drives).map(|(number, text)| {
            let read_only = text.strip_suffix(",ro");
            json!({
                "drive_id": format!("drive{number}"),
                "is_root_device": false,
                "is_read_only": read_only.is_some(),
                "cache_type": "Writeback",
                "path_on_host": read_only.unwrap_or(text),
            })
        })
    }

    pub fn interfaces(&self) -> impl Iterator<Item = Value> {
        (0..).zip(&self.taps).map(|(number, text)| {
            let (name, mac) =
                text.split_once(",mac=").map_or((&**text, None), |(name, mac)| (name, Some(mac)));
            json!({ "iface_id": format!("eth{number}"), "host_dev_name": name, "guest_mac": mac })
        })
    }

    /// For the kernel's command line.
    pub fn ip_argument(&self) -> Option<String> {
        let or_nothing =
            |address: Option<Ipv4Addr>| address.map(|it| it.to_string()).unwrap_or_default();
        let (gateway, dns) = (or_nothing(self.gateway), or_nothing(self.dns));
        self.ip.map(|(address, mask)| format!("ip={address}::{gateway}:{mask}::eth0:off:{dns}"))
    }
}
