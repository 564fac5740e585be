//! Makes the virtio devices of a configuration, and keeps hold of them while the guest runs.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use rekindle_devices::balloon::Balloon;
use rekindle_devices::block::{Block, BlockDisk, Settings};
use rekindle_devices::entropy::Entropy;
use rekindle_devices::memory::AddressSpace;
use rekindle_devices::memory_hotplug::MemoryHotplug;
use rekindle_devices::mmds::{Endpoint, Store};
use rekindle_devices::net::Net;
use rekindle_devices::pmem::Pmem;
use rekindle_devices::service::{Handle, Pool, Service};
use rekindle_devices::virtio::{GuestRam, VirtioDevice};
use rekindle_devices::vsock::Vsock;
use rekindle_disk::drive::DriveHandle;
use rekindle_disk::os::threads::Kind;
use rustix::process::{Resource, getrlimit};

use crate::config::{Backing, Config, DeviceId, Drive, Interface, PmemConfig, open_plain};
use crate::error::{Context, Error};
use crate::memory::hotplug_settings;
use crate::metrics::CounterGroup;

pub struct Devices {
    /// By their IDs. A vhost-user drive is not among them.
    pub drives: BTreeMap<String, Block>,
    pub interfaces: BTreeMap<String, Handle<Net>>,
    pub balloon: Option<Handle<Balloon>>,
    pub pmem: BTreeMap<String, Handle<Pmem>>,
    pub memory_hotplug: Option<Handle<MemoryHotplug>>,
    shared_pool: Pool,
    /// Of the devices whose turns are slow.
    own_pools: BTreeMap<DeviceId, Pool>,
}

/// What the other parts of the monitor get of the devices.
#[derive(Default)]
pub struct DeviceHandles {
    /// In the guest's order.
    pub virtio: Vec<(DeviceId, Box<dyn VirtioDevice>)>,
    pub verified: BTreeMap<String, DriveHandle>,
    pub metrics: Vec<CounterGroup>,
}

impl Devices {
    pub fn open(
        config: &Config,
        metadata: &Arc<Store>,
        mut open_disk: impl FnMut(&Drive) -> Result<OpenDisk, Error>,
    ) -> Result<(Self, DeviceHandles), Error> {
        config.check_room()?;
        let mut opened = DeviceHandles::default();
        let mut devices = Self {
            drives: BTreeMap::new(),
            interfaces: BTreeMap::new(),
            balloon: None,
            pmem: BTreeMap::new(),
            memory_hotplug: None,
            shared_pool: Pool::new(Kind::Devices).context("cannot start the devices")?,
            own_pools: BTreeMap::new(),
        };
        for drive in config.drives() {
            devices.add_drive(drive, &mut open_disk, &mut opened)?;
        }
        opened.metrics.push(CounterGroup::new("mmds", None, metadata.counters.clone()));
        for interface in &config.interfaces {
            let id = &interface.body.iface_id;
            let settings = config.mmds.as_ref().and_then(|mmds| mmds.settings_on(id));
            let endpoint = settings.map(|settings| Endpoint::new(metadata.clone(), settings));
            devices.add_interface(interface, endpoint, &mut opened)?;
        }
        devices.add_single_devices(config, &mut opened)?;
        for pmem in &config.pmem {
            devices.add_pmem(pmem, &mut opened)?;
        }
        Ok((devices, opened))
    }

    pub fn add_drive(
        &mut self,
        drive: &Drive,
        open_disk: impl FnOnce(&Drive) -> Result<OpenDisk, Error>,
        opened: &mut DeviceHandles,
    ) -> Result<(), Error> {
        let id = &drive.id;
        let name = DeviceId::Drive(id.clone());
        if let Backing::Remote(device) = &drive.backing {
            let counters = device.counters.clone();
            opened.metrics.push(CounterGroup::new("vhost_user_block", Some(id), counters));
            opened.virtio.push((name, Box::new(device.with_cache(drive.cache))));
            return Ok(());
        }
        let (disk, handle) = open_disk(drive)?;
        let failure = format!("cannot start {name}");
        let device = Block::new(disk, &Settings { serial: id.clone(), cache: drive.cache })
            .context(&failure)?;
        drive
            .body
            .rate_limiter
            .map_or(Ok(()), |limits| device.set_limits(limits))
            .context(&failure)?;
        opened.verified.extend(handle.map(|handle| (id.clone(), handle)));
        opened.metrics.push(CounterGroup::new("block", Some(id), device.counters()));
        opened.virtio.push((name, Box::new(device.clone())));
        self.drives.insert(id.clone(), device);
        Ok(())
    }

    pub fn add_interface(
        &mut self,
        Interface { body, wire }: &Interface,
        mmds: Option<Endpoint>,
        opened: &mut DeviceHandles,
    ) -> Result<(), Error> {
        let id = &body.iface_id;
        let net = Net::new(wire.clone(), body.settings(), mmds);
        opened.metrics.push(CounterGroup::new("net", Some(id), net.counters.clone()));
        let handle = self.add(DeviceId::Interface(id.clone()), net, opened)?;
        self.interfaces.insert(id.clone(), handle);
        Ok(())
    }

    pub fn add_pmem(
        &mut self,
        config: &PmemConfig,
        opened: &mut DeviceHandles,
    ) -> Result<(), Error> {
        let PmemConfig { id, path_on_host: path, .. } = config;
        let pmem = Pmem::open(path, config.read_only, config.rate_limiter)
            .context(format!("cannot open {} for pmem {id}", path.display()))?;
        opened.metrics.push(CounterGroup::new("pmem", Some(id), pmem.counters.clone()));
        let handle = self.add(DeviceId::Pmem(id.clone()), pmem, opened)?;
        self.pmem.insert(id.clone(), handle);
        Ok(())
    }

    fn add_single_devices(
        &mut self,
        config: &Config,
        opened: &mut DeviceHandles,
    ) -> Result<(), Error> {
        if let Some(vsock) = &config.vsock {
            let vsock = Vsock::new(vsock.cid, vsock.socket.clone(), max_vsock_streams())
                .context("cannot start the vsock")?;
            opened.metrics.push(CounterGroup::new("vsock", None, vsock.counters.clone()));
            self.add(DeviceId::Vsock, vsock, opened)?;
        }
        if let Some(balloon) = config.balloon {
            let balloon = Balloon::new(balloon.settings());
            opened.metrics.push(CounterGroup::new("balloon", None, balloon.counters.clone()));
            self.balloon = Some(self.add(DeviceId::Balloon, balloon, opened)?);
        }
        if let Some(entropy) = config.entropy {
            let entropy = Entropy::new(entropy.rate_limiter);
            opened.metrics.push(CounterGroup::new("entropy", None, entropy.counters.clone()));
            self.add(DeviceId::Entropy, entropy, opened)?;
        }
        if let Some(settings) = hotplug_settings(&config.machine) {
            let memory = MemoryHotplug::new(settings);
            opened.metrics.push(CounterGroup::new("memory_hotplug", None, memory.counters.clone()));
            self.memory_hotplug = Some(self.add(DeviceId::MemoryHotplug, memory, opened)?);
        }
        Ok(())
    }

    fn add<S: Service>(
        &mut self,
        id: DeviceId,
        service: S,
        opened: &mut DeviceHandles,
    ) -> Result<Handle<S>, Error> {
        let handle = self.pool_for(&id).and_then(|pool| pool.add(service));
        let handle = handle.context(format!("cannot start {id}"))?;
        opened.virtio.push((id, Box::new(handle.clone())));
        Ok(handle)
    }

    fn pool_for(&mut self, id: &DeviceId) -> io::Result<&mut Pool> {
        let kind = match id {
            DeviceId::Pmem(_) => Kind::Pmem,
            DeviceId::MemoryHotplug => Kind::Hotplug,
            _ => return Ok(&mut self.shared_pool),
        };
        Ok(self.own_pools.entry(id.clone()).or_insert(Pool::new(kind)?))
    }

    /// Gives the guest the memory of the devices that have some, before it can see them.
    pub fn map_memory(&self, space: Arc<dyn AddressSpace>, ram: &GuestRam) -> Result<(), Error> {
        if let Some(memory) = &self.memory_hotplug {
            let attached = memory.with(|memory| memory.attach(space.clone(), ram));
            attached.context("cannot map the plugged memory")?;
        }
        self.pmem.keys().try_for_each(|id| self.map_pmem(id, space.clone()))
    }

    pub fn map_pmem(&self, id: &str, space: Arc<dyn AddressSpace>) -> Result<(), Error> {
        self.pmem[id].with(|pmem| pmem.attach(space)).context(format!("cannot map pmem {id}"))
    }

    /// Of a device that is on no bus. It may have been added only in part, or not at all.
    pub fn remove(&mut self, id: &DeviceId) {
        self.own_pools.remove(id);
        match id {
            DeviceId::Drive(id) => drop(self.drives.remove(id)),
            DeviceId::Interface(id) => drop(self.interfaces.remove(id)),
            DeviceId::Pmem(id) => drop(self.pmem.remove(id).map(|pmem| pmem.with(Pmem::detach))),
            _ => {}
        }
    }

    /// From its return until it is undone, no device of this process touches guest memory.
    pub fn set_paused(&self, is_paused: bool) {
        self.drives.values().for_each(|drive| drive.set_paused(is_paused));
        self.shared_pool.set_paused(is_paused);
        self.own_pools.values().for_each(|pool| pool.set_paused(is_paused));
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
