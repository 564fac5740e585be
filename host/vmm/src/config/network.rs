//! `/network-interfaces/{id}` and `/mmds/config`.

use std::net::Ipv4Addr;
use std::sync::Arc;

use rekindle_devices::limiter::Limits;
use rekindle_devices::net::{PacketSocket, Tap, Wire};
use rekindle_devices::{mmds, net};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, ensure};

/// The least that IPv4 works with.
const MIN_MTU: u16 = 68;
/// Starts a `host_dev_name` that is a socket's path. No interface has a colon in its name.
pub const SOCKET_PREFIX: &str = "unix:";

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

impl TryFrom<String> for Mac {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let byte = |pair: &str| u8::from_str_radix(pair, 16).ok().filter(|_| pair.len() == 2);
        let bytes: Option<Vec<_>> = text.split(':').map(byte).collect();
        let bytes = bytes.and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or("expected an address like 06:00:ac:10:00:02")
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.0.map(|byte| format!("{byte:02x}")).join(":")
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct InterfaceBody {
    pub iface_id: String,
    pub host_dev_name: String,
    pub guest_mac: Option<Mac>,
    pub mtu: Option<u16>,
    pub rx_rate_limiter: Option<Limits>,
    pub tx_rate_limiter: Option<Limits>,
}

/// Its tap is open from the moment that it is named.
#[derive(Clone)]
pub struct Interface {
    pub body: InterfaceBody,
    pub wire: Arc<dyn Wire>,
}

impl InterfaceBody {
    /// `old` is the interface that this one is to replace.
    pub(super) fn check(mut self, old: Option<&Interface>) -> Result<Interface, Error> {
        ensure!(self.mtu.is_none_or(|mtu| mtu >= MIN_MTU), "`mtu` must be at least {MIN_MTU}");
        let name = &self.host_dev_name;
        let old = old.filter(|old| old.body.host_dev_name == *name);
        let wire: Arc<dyn Wire> = match (old, name.strip_prefix(SOCKET_PREFIX)) {
            (Some(old), _) => old.wire.clone(),
            (None, Some(path)) => Arc::new(
                PacketSocket::connect(path.as_ref())
                    .context(format!("cannot connect to {path}"))?,
            ),
            (None, None) => {
                let tap = Tap::open(name).context(format!("cannot open the tap {name}"))?;
                self.host_dev_name = tap.name().to_owned();
                Arc::new(tap)
            }
        };
        self.rx_rate_limiter = Limits::merge(None, self.rx_rate_limiter);
        self.tx_rate_limiter = Limits::merge(None, self.tx_rate_limiter);
        Ok(Interface { body: self, wire })
    }

    pub(crate) fn settings(&self) -> net::Settings {
        net::Settings {
            mac: self.guest_mac.map(|mac| mac.0),
            mtu: self.mtu,
            rx_limits: self.rx_rate_limiter,
            tx_limits: self.tx_rate_limiter,
        }
    }

    pub(crate) fn apply(&mut self, patch: &InterfacePatch) {
        self.rx_rate_limiter = Limits::merge(self.rx_rate_limiter, patch.rx_rate_limiter);
        self.tx_rate_limiter = Limits::merge(self.tx_rate_limiter, patch.tx_rate_limiter);
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InterfacePatch {
    pub iface_id: String,
    pub rx_rate_limiter: Option<Limits>,
    pub tx_rate_limiter: Option<Limits>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum MmdsVersion {
    #[default]
    V1,
    V2,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct MmdsConfig {
    #[serde(default)]
    pub version: MmdsVersion,
    pub network_interfaces: Vec<String>,
    ipv4_address: Option<Ipv4Addr>,
    #[serde(default)]
    imds_compat: bool,
}

impl MmdsConfig {
    pub(super) fn check(mut self) -> Result<Self, Error> {
        let address = self.ipv4_address.get_or_insert(mmds::Settings::default().address);
        ensure!(
            matches!(address.octets(), [169, 254, 1..=254, _]),
            "`ipv4_address` must be from 169.254.1.0 to 169.254.254.255"
        );
        ensure!(!self.network_interfaces.is_empty(), "`network_interfaces` is empty");
        Ok(self)
    }

    /// `None` if that interface does not carry the service.
    pub(crate) fn settings_on(&self, interface: &String) -> Option<mmds::Settings> {
        let address = self.ipv4_address.filter(|_| self.network_interfaces.contains(interface))?;
        let needs_token = self.version == MmdsVersion::V2;
        Some(mmds::Settings { address, needs_token, is_always_text: self.imds_compat })
    }
}
