//! Makes the virtio devices of a configuration, and keeps hold of them while the guest runs.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use rekindle_devices::balloon::Balloon;
use rekindle_devices::block::{Block, BlockDisk, Settings};
use rekindle_devices::entropy::Entropy;
use rekindle_devices::mmds::{Endpoint, Store};
use rekindle_devices::net::Net;
use rekindle_devices::service::{Handle, Pool, Service};
use rekindle_devices::virtio::VirtioDevice;
use rekindle_devices::vsock::Vsock;
use rekindle_disk::drive::DriveHandle;
use rustix::process::{Resource, getrlimit};

use crate::config::{Backing, Config, Drive, open_plain};
use crate::error::{Context, Error};
use crate::metrics::CounterGroup;

pub struct Devices {
    /// By their IDs. A vhost-user drive is not among them.
    pub drives: BTreeMap<String, Block>,
    pub interfaces: BTreeMap<String, Handle<Net>>,
    pub balloon: Option<Handle<Balloon>>,
    pool: Pool,
}

/// What the other parts of the monitor get of the devices.
#[derive(Default)]
pub struct DeviceHandles {
    /// In the guest's order.
    pub virtio: Vec<Box<dyn VirtioDevice>>,
    pub verified: BTreeMap<String, DriveHandle>,
    pub metrics: Vec<CounterGroup>,
}

impl Devices {
    pub fn open(
        config: &Config,
        metadata: &Arc<Store>,
        mut open_disk: impl FnMut(&Drive) -> Result<OpenDisk, Error>,
    ) -> Result<(Self, DeviceHandles), Error> {
        let failure = "cannot start the devices";
        let mut opened = DeviceHandles::default();
        let mut devices = Self {
            drives: BTreeMap::new(),
            interfaces: BTreeMap::new(),
            balloon: None,
            pool: Pool::new().context(failure)?,
        };
        for drive in config.drives() {
            devices.add_drive(drive, &mut open_disk, &mut opened)?;
        }
        devices.add_services(config, metadata, &mut opened).context(failure)?;
        Ok((devices, opened))
    }

    fn add_drive(
        &mut self,
        drive: &Drive,
        open_disk: impl FnOnce(&Drive) -> Result<OpenDisk, Error>,
        opened: &mut DeviceHandles,
    ) -> Result<(), Error> {
        if let Backing::Remote(device) = &drive.backing {
            opened.virtio.push(Box::new(device.with_cache(drive.cache)));
            return Ok(());
        }
        let (disk, handle) = open_disk(drive)?;
        let id = &drive.id;
        let failure = format!("cannot start drive {}", drive.id);
        let device = Block::new(disk, &Settings { serial: id.clone(), cache: drive.cache })
            .context(&failure)?;
        drive
            .body
            .rate_limiter
            .map_or(Ok(()), |limits| device.set_limits(limits))
            .context(&failure)?;
        opened.verified.extend(handle.map(|handle| (id.clone(), handle)));
        opened.metrics.push(CounterGroup::new("block", Some(id), device.counters()));
        opened.virtio.push(Box::new(device.clone()));
        self.drives.insert(id.clone(), device);
        Ok(())
    }

    fn add_services(
        &mut self,
        config: &Config,
        metadata: &Arc<Store>,
        opened: &mut DeviceHandles,
    ) -> io::Result<()> {
        opened.metrics.push(CounterGroup::new("mmds", None, metadata.counters.clone()));
        for interface in &config.interfaces {
            let id = &interface.body.iface_id;
            let settings = config.mmds.as_ref().and_then(|mmds| mmds.settings_on(id));
            let endpoint = settings.map(|settings| Endpoint::new(metadata.clone(), settings));
            let net = Net::new(interface.tap.clone(), interface.body.settings(), endpoint);
            opened.metrics.push(CounterGroup::new("net", Some(id), net.counters.clone()));
            let handle = self.add(net, opened)?;
            self.interfaces.insert(id.clone(), handle);
        }
        if let Some(vsock) = &config.vsock {
            let vsock = Vsock::new(vsock.cid, vsock.socket.clone(), max_vsock_streams())?;
            opened.metrics.push(CounterGroup::new("vsock", None, vsock.counters.clone()));
            self.add(vsock, opened)?;
        }
        if let Some(balloon) = config.balloon {
            let balloon = Balloon::new(balloon.settings());
            opened.metrics.push(CounterGroup::new("balloon", None, balloon.counters.clone()));
            self.balloon = Some(self.add(balloon, opened)?);
        }
        if let Some(entropy) = config.entropy {
            let entropy = Entropy::new(entropy.rate_limiter);
            opened.metrics.push(CounterGroup::new("entropy", None, entropy.counters.clone()));
            self.add(entropy, opened)?;
        }
        self.pool.start()
    }

    fn add<S: Service>(&mut self, service: S, opened: &mut DeviceHandles) -> io::Result<Handle<S>> {
        self.pool.add(service).inspect(|handle| opened.virtio.push(Box::new(handle.clone())))
    }

    /// From its return until it is undone, no device of this process touches guest memory.
    pub fn set_paused(&self, is_paused: bool) {
        self.drives.values().for_each(|drive| drive.set_paused(is_paused));
        self.pool.set_paused(is_paused);
    }
}

/// Firecracker's limit, but a guest must leave descriptors for the API and the drives.
fn max_vsock_streams() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 2).min(1023) as usize
}

/// Only a verified drive has a handle.
pub type OpenDisk = (BlockDisk, Option<DriveHandle>);

/// A verified drive waits for the daemon, and so perhaps for an origin.
pub fn open_disk(drive: &Drive, daemon_socket: &Path) -> Result<OpenDisk, Error> {
    match &drive.backing {
        Backing::Plain(path) => Ok((Box::new(open_plain(path, drive.read_only)?), None)),
        Backing::Verified(image) => {
            match rekindle_disk::drive::open(image, drive.read_only, daemon_socket) {
                Ok((disk, handle)) => Ok((Box::new(disk), Some(handle))),
                Err(refusal) => Err(Error::Refused(refusal.about(format!("drive {}", drive.id)))),
            }
        }
        Backing::Remote(_) => {
            Err(Error::new(format!("drive {} has its disk in another process", drive.id)))
        }
    }
}
