//! One front end's messages, applied to the device.
//!
//! A queue runs exactly while it has addresses and a kick descriptor, and is enabled. Any refusal
//! ends the session.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    GpuBackend, Result, VhostUserBackendReqHandlerMut, VhostUserProtocolFeatures,
    VhostUserVirtioFeatures,
};

use super::journal::JournalRegion;
use super::limits::{MAX_QUEUE_SIZE, MAX_QUEUES, refusal};
use super::memory::{MAX_REGIONS, Memory};
use super::vring::{Vring, signal};
use crate::block::Engine;
use crate::block::events::{EventLoop, EventSource};

const HAS_PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

pub(super) struct Session<'a> {
    engine: &'a mut Engine,
    events: EventLoop,
    features: u64,
    memory: Memory,
    journals: Option<JournalRegion>,
    vrings: Vec<Vring>,
}

impl<'a> Session<'a> {
    pub fn new(engine: &'a mut Engine, stream: &UnixStream) -> io::Result<Self> {
        let events = EventLoop::new(engine)?;
        events.watch(stream.as_raw_fd(), EventSource::Socket)?;
        engine.set_features(0);
        let vrings = (0..MAX_QUEUES).map(|_| Vring::default()).collect();
        Ok(Self { engine, events, features: 0, memory: Memory::default(), journals: None, vrings })
    }

    pub fn serve_until_message(&mut self) -> io::Result<()> {
        self.events.run(self.engine, &self.vrings)
    }

    fn vring(&mut self, index: u32) -> Result<&mut Vring> {
        (self.vrings.get_mut(index as usize))
            .ok_or_else(|| refusal(format!("it uses more than {MAX_QUEUES} queues")))
    }

    /// Changes a queue while it is stopped, and then runs it if it has all that it needs.
    fn change(&mut self, index: u32, edit: impl FnOnce(&mut Vring)) -> Result<()> {
        self.vring(index)?;
        let index = index as usize;
        let vring = &mut self.vrings[index];
        if let Some(ring) = self.engine.stop(index) {
            vring.stopped(&ring);
        }
        if let Some(kick) = &vring.kick {
            self.events.unwatch(kick.as_raw_fd());
        }
        edit(vring);

        let enabled = vring.enabled || self.features & HAS_PROTOCOL_FEATURES == 0;
        let (Some(kick), Some(addresses), true) = (&vring.kick, vring.addresses, enabled) else {
            return Ok(());
        };
        self.events.watch(kick.as_raw_fd(), EventSource::Kick(index as u16)).map_err(refusal)?;
        let journal = self.journals.as_ref().map(|all| all.of_queue(index)).transpose()?;
        let drive = self.engine.properties();
        let memory = &self.memory.ram;
        let ring = vring.start(addresses, drive, self.features, memory, journal)?;
        // An earlier server may have died between finishing a request and saying so.
        signal(vring.call.as_ref());
        self.engine.start(index, ring);
        Ok(())
    }

    fn publish_memory(&mut self) {
        self.engine.set_memory(self.memory.ram.clone());
    }
}

fn not_offered<T>(what: &str) -> Result<T> {
    Err(refusal(format!("it asks for {what}, which this device does not offer")))
}

impl VhostUserBackendReqHandlerMut for Session<'_> {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        (0..MAX_QUEUES).try_for_each(|index| self.change(index.into(), |vring| vring.kick = None))
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(self.engine.properties().features() | HAS_PROTOCOL_FEATURES)
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        let unknown = features & !self.get_features()?;
        if unknown != 0 {
            return not_offered(&format!("features {unknown:#x}"));
        }
        self.features = features;
        self.engine.set_features(features);
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::INFLIGHT_SHMFD
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS)
    }

    fn set_protocol_features(&mut self, _features: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(MAX_QUEUES.into())
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        // The message has been checked to be as long as `size`.
        let mut data = vec![0; size as usize];
        self.engine.properties().read_config(offset.into(), &mut data);
        Ok(data)
    }

    /// No field is writable. A guest can make its front end try, which must not cost it the drive.
    fn set_config(&mut self, _offset: u32, _data: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _postcopy: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.memory = Memory::default();
        regions.iter().zip(files).try_for_each(|(region, file)| self.memory.add(region, file))?;
        self.publish_memory();
        Ok(None)
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(MAX_REGIONS as u64)
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _postcopy: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        self.memory.add(region, file)?;
        self.publish_memory();
        Ok(None)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        self.memory.remove(region)?;
        self.publish_memory();
        Ok(())
    }

    fn get_inflight_fd(&mut self, wanted: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        let (given, file) = JournalRegion::create(wanted)?;
        self.set_inflight_fd(&given, file.try_clone().map_err(refusal)?)?;
        Ok((given, file))
    }

    fn set_inflight_fd(&mut self, given: &VhostUserInflight, file: File) -> Result<()> {
        self.journals = Some(JournalRegion::open(given, file)?);
        Ok(())
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        if !size.is_power_of_two() || size > MAX_QUEUE_SIZE.into() {
            let cause =
                format!("its queue size, {size}, is no power of two up to {MAX_QUEUE_SIZE}");
            return Err(refusal(cause));
        }
        self.change(index, |vring| vring.size = size as u16)
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _log: u64,
    ) -> Result<()> {
        let translate = |address| self.memory.translate(address);
        let addresses = [translate(descriptors)?, translate(available)?, translate(used)?];
        self.change(index, |vring| vring.addresses = Some(addresses))
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.change(index, |vring| vring.base = base as u16)
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.change(index, |vring| vring.kick = None)?;
        Ok(VhostUserVringState::new(index, self.vring(index)?.base.into()))
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        if kick.is_none() {
            return not_offered("a polled queue");
        }
        self.change(index.into(), |vring| vring.kick = kick)
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        let vring = self.vring(index.into())?;
        vring.call = call;
        // A signal may have gone to the descriptor before, which is no longer watched.
        signal(vring.call.as_ref().filter(|_| vring.running));
        Ok(())
    }

    fn set_vring_err(&mut self, index: u8, error: Option<File>) -> Result<()> {
        self.vring(index.into())?.error = error;
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, enabled: bool) -> Result<()> {
        self.change(index, |vring| vring.enabled = enabled)
    }

    fn reset_device(&mut self) -> Result<()> {
        not_offered("a reset by message")
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        not_offered("a display")
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        not_offered("shared objects")
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        not_offered("device memory")
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        not_offered("migration")
    }

    fn check_device_state(&mut self) -> Result<()> {
        not_offered("migration")
    }

    fn set_log_base(&mut self, _: &VhostUserLog, _: File) -> Result<()> {
        not_offered("migration")
    }
}
