//! `/balloon`, `/entropy`, `/serial` and `/vsock`: the devices of which a VM has at most one.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rekindle_devices::balloon;
use rekindle_devices::limiter::{Limits, Rate};
use rekindle_disk::os::socket::Socket;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, ensure};

/// The numbers below it stand for the hypervisor and the host.
const FIRST_GUEST_CID: u32 = 3;

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonConfig {
    pub amount_mib: u32,
    deflate_on_oom: bool,
    #[serde(default)]
    pub stats_polling_interval_s: u16,
    #[serde(default)]
    pub free_page_hinting: bool,
    #[serde(default)]
    free_page_reporting: bool,
}

impl BalloonConfig {
    pub(crate) fn settings(self) -> balloon::Settings {
        balloon::Settings {
            target_mib: self.amount_mib,
            deflate_on_oom: self.deflate_on_oom,
            statistics_every: Duration::from_secs(self.stats_polling_interval_s.into()),
            free_page_hinting: self.free_page_hinting,
            free_page_reporting: self.free_page_reporting,
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct EntropyConfig {
    pub rate_limiter: Option<Limits>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SerialConfig {
    pub serial_out_path: Option<PathBuf>,
    /// In bytes. Output beyond it is dropped.
    pub rate_limiter: Option<Rate>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct VsockBody {
    /// It means nothing, and older clients send it.
    pub vsock_id: Option<String>,
    pub guest_cid: u32,
    pub uds_path: PathBuf,
}

/// Its socket listens from the moment that it is named.
#[derive(Clone)]
pub struct VsockConfig {
    pub cid: u32,
    pub socket: Arc<Socket>,
}

impl VsockBody {
    /// `old` is the device that this one is to replace.
    pub fn check(self, old: Option<&VsockConfig>) -> Result<VsockConfig, Error> {
        ensure!(
            self.guest_cid >= FIRST_GUEST_CID,
            "`guest_cid` must be at least {FIRST_GUEST_CID}"
        );
        let socket = match old
            .filter(|old| old.socket.path() == self.uds_path && old.socket.is_in_place())
        {
            Some(old) => old.socket.clone(),
            None => Arc::new(Socket::bind(&self.uds_path).context("`uds_path`")?),
        };
        Ok(VsockConfig { cid: self.guest_cid, socket })
    }
}
