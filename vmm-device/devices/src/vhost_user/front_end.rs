//! A drive that another process serves over vhost-user. It reads the guest's queue and raises the
//! guest's interrupt by itself, so the monitor needs no thread for it.
//!
//! The few messages are written here, because the `vhost` crate waits for ever for a server that
//! has stalled, and a vCPU sends some of them.

use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use vhost::vhost_user::message::FrontendReq::{self, *};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::QueueT;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;

use crate::block::Cache;
use crate::counters::LastTime;
use crate::virtio::{
    ActivateError, Activation, ActiveQueue, Interrupt, VirtioDevice, has_feature, read_space,
};
use crate::{lock, queue};

const TIMEOUT: Duration = Duration::from_secs(30);
const VERSION: u32 = 1;
const F_PROTOCOL: u32 = 30;
const PROTOCOL_F_CONFIG: u32 = 9;
const CONFIG_BYTES: usize = 60;
const MAX_REGIONS: usize = 8;
/// Those that a server provides with no help from the monitor.
const PASSED_ON: [u32; 8] = [
    VIRTIO_BLK_F_FLUSH,
    VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_F_SEG_MAX,
    VIRTIO_BLK_F_RO,
    VIRTIO_BLK_F_BLK_SIZE,
    VIRTIO_BLK_F_TOPOLOGY,
    VIRTIO_BLK_F_DISCARD,
    VIRTIO_BLK_F_WRITE_ZEROES,
];

crate::counters!(Counters {
    activate_fails,
    cfg_fails,
    init_time_us: LastTime,
    activate_time_us: LastTime,
    config_change_time_us: LastTime,
});

struct Server(UnixStream);

impl Server {
    fn tell(&self, request: FrontendReq, body: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
        let message = [&words([request.into(), VERSION, body.len() as u32]), body].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_REGIONS))];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !extra.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(io::Error::other("the guest's memory has too many parts"));
        }
        let send = || sendmsg(&self.0, &[IoSlice::new(&message)], &mut extra, SendFlags::NOSIGNAL);
        match rustix::io::retry_on_intr(send) {
            Ok(sent) if sent == message.len() => Ok(()),
            outcome => {
                Err(self
                    .give_up(outcome.map_or_else(Into::into, |_| io::ErrorKind::WriteZero.into())))
            }
        }
    }

    fn ask<const N: usize>(&self, request: FrontendReq, body: &[u8]) -> io::Result<[u8; N]> {
        self.tell(request, body, &[])?;
        let read = || {
            let mut header = [[0; 4]; 3];
            let mut reply = [0; N];
            (&self.0).read_exact(header.as_flattened_mut())?;
            let [kind, _, len] = header.map(u32::from_ne_bytes);
            if (kind, len) != (request.into(), N as u32) {
                return Err(io::Error::other(format!("its answer to {request:?} is malformed")));
            }
            (&self.0).read_exact(&mut reply).map(|()| reply)
        };
        read().map_err(|error| self.give_up(error))
    }

    /// After half a message there is no telling where the next starts.
    fn give_up(&self, error: io::Error) -> io::Error {
        let _ = self.0.shutdown(Shutdown::Both);
        match error.kind() {
            io::ErrorKind::WouldBlock => io::Error::other("its server does not answer"),
            _ => error,
        }
    }

    fn config(&self) -> io::Result<Vec<u8>> {
        let body = [&words([0, CONFIG_BYTES as u32, 0])[..], &[0; CONFIG_BYTES]].concat();
        Ok(self.ask::<{ 12 + CONFIG_BYTES }>(GET_CONFIG, &body)?[12..].to_vec())
    }

    fn start(
        &self,
        activation: &Activation,
        active: &ActiveQueue,
        call: &EventFd,
    ) -> io::Result<()> {
        let Activation { memory, features, .. } = activation;
        self.tell(SET_FEATURES, &(features | 1 << F_PROTOCOL).to_ne_bytes(), &[])?;
        let mut table = words([memory.num_regions() as u32, 0]);
        let mut files = Vec::new();
        for region in memory.iter() {
            let file = region.file_offset().ok_or_else(|| io::Error::other("RAM is not shared"))?;
            let entry = [region.start_addr().0, region.len(), region.as_ptr() as u64, file.start()];
            table.extend(entry.map(u64::to_ne_bytes).as_flattened());
            files.push(file.file().as_fd());
        }
        self.tell(SET_MEM_TABLE, &table, &files)?;

        let queue = &active.queue;
        let mut addresses = words([0, 0]);
        for part in [queue.desc_table(), queue.used_ring(), queue.avail_ring()] {
            let address = memory.get_host_address(GuestAddress(part)).map_err(io::Error::other)?;
            addresses.extend((address as u64).to_ne_bytes());
        }
        addresses.extend([0; 8]);
        self.tell(SET_VRING_NUM, &words([0, queue.size().into()]), &[])?;
        self.tell(SET_VRING_BASE, &words([0, 0]), &[])?;
        self.tell(SET_VRING_ADDR, &addresses, &[])?;
        self.tell(SET_VRING_CALL, &[0; 8], &[borrow(call)])?;
        self.tell(SET_VRING_KICK, &[0; 8], &[borrow(&active.kick)])?;
        self.tell(SET_VRING_ENABLE, &words([0, 1]), &[])
    }
}

fn identity(socket: &Path) -> Option<(u64, u64)> {
    socket.metadata().ok().map(|found| (found.dev(), found.ino()))
}

fn words<const N: usize>(words: [u32; N]) -> Vec<u8> {
    words.map(u32::to_ne_bytes).concat()
}

#[expect(unsafe_code)]
fn borrow(event: &EventFd) -> BorrowedFd<'_> {
    // SAFETY: An `EventFd` keeps its descriptor open for as long as it is borrowed.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}

struct State {
    server: Server,
    config: Vec<u8>,
    driver: Option<Arc<dyn Interrupt>>,
}

/// Its clones are the same device. The guest's memory must be backed by files.
#[derive(Clone)]
pub struct RemoteBlock {
    features: u64,
    /// The device and the inode of the server's socket.
    socket: Option<(u64, u64)>,
    state: Arc<Mutex<State>>,
    pub counters: Arc<Counters>,
}

impl RemoteBlock {
    pub fn connect(socket: &Path) -> io::Result<Self> {
        let began = Instant::now();
        let server = Server(rekindle_disk::os::socket::connect(socket)?);
        server.0.set_nonblocking(false)?;
        server.0.set_read_timeout(Some(TIMEOUT))?;
        server.0.set_write_timeout(Some(TIMEOUT))?;
        server.tell(SET_OWNER, &[], &[])?;
        let offered = u64::from_ne_bytes(server.ask(GET_FEATURES, &[])?);
        let protocol = || server.ask(GET_PROTOCOL_FEATURES, &[]).map(u64::from_ne_bytes);
        if !has_feature(offered, F_PROTOCOL) || !has_feature(protocol()?, PROTOCOL_F_CONFIG) {
            return Err(io::Error::other("its server lacks the protocol feature CONFIG"));
        }
        server.tell(SET_PROTOCOL_FEATURES, &(1u64 << PROTOCOL_F_CONFIG).to_ne_bytes(), &[])?;
        let wanted = PASSED_ON.iter().fold(queue::FEATURES, |all, bit| all | 1 << bit);
        let state = State { config: server.config()?, server, driver: None };
        let counters = Arc::<Counters>::default();
        counters.init_time_us.record(began.elapsed());
        let state = Arc::new(Mutex::new(state));
        Ok(Self { features: offered & wanted, socket: identity(socket), state, counters })
    }

    /// Whether its server still answers, and no other has taken its place at `socket`.
    pub fn is_served_at(&self, socket: &Path) -> bool {
        identity(socket) == self.socket && lock(&self.state).server.config().is_ok()
    }

    /// The same device, which tells its guest of the server's cache only for [`Cache::Writeback`].
    pub fn with_cache(&self, cache: Cache) -> Self {
        let hidden = u64::from(cache == Cache::Unsafe) << VIRTIO_BLK_F_FLUSH;
        Self { features: self.features & !hidden, ..self.clone() }
    }

    pub fn read_only(&self) -> bool {
        has_feature(self.features, VIRTIO_BLK_F_RO)
    }

    /// Asks the server for the drive's size again, and tells the guest.
    pub fn refresh(&self) -> io::Result<()> {
        let began = Instant::now();
        let mut state = lock(&self.state);
        state.config = state.server.config().inspect_err(|_| self.counters.cfg_fails.add(1))?;
        state.driver.iter().for_each(|driver| driver.config_changed());
        self.counters.config_change_time_us.record(began.elapsed());
        Ok(())
    }
}

impl VirtioDevice for RemoteBlock {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        self.features
    }

    fn queue_sizes(&self) -> &[u16] {
        &[256]
    }

    fn read_config(&self, offset: u64, data: &mut [u8]) {
        read_space(&lock(&self.state).config, offset, data);
    }

    fn activate(&mut self, activation: Activation) -> Result<(), ActivateError> {
        let queue =
            activation.queues.first().filter(|active| active.queue.is_valid(&*activation.memory));
        let queue = queue.ok_or(ActivateError::BadQueue(0))?;
        let call = activation.interrupt.bypass().map_err(ActivateError::Worker)?;
        let began = Instant::now();
        let mut state = lock(&self.state);
        let started = state.server.start(&activation, queue, &call);
        started
            .inspect_err(|_| self.counters.activate_fails.add(1))
            .map_err(ActivateError::Worker)?;
        self.counters.activate_time_us.record(began.elapsed());
        state.driver = Some(activation.interrupt);
        Ok(())
    }

    fn reset(&mut self) {
        let mut state = lock(&self.state);
        if state.driver.take().is_some() {
            // The answer means that the queue has stopped. A server that fails is cut off.
            let _ = state.server.ask::<8>(GET_VRING_BASE, &words([0, 0]));
        }
    }
}
