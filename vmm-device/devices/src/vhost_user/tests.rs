use std::fs::File;
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use blkio::{Blkio, Blkioq, ReqFlags};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag, VhostUserInflight};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::journal::JournalRegion;
use super::*;
use crate::block::Journal;
use crate::block::testing::*;

struct Running {
    server: Arc<Server>,
    thread: Option<JoinHandle<()>>,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Running {
    fn new(disk: &TestDisk, serial: &'static str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let server = Arc::new(Server::bind(&path).unwrap());
        let serving = server.clone();
        let disk = disk.boxed();
        let thread = Some(thread::spawn(move || serving.serve(disk, serial).unwrap()));
        Self { server, thread, path, _folder: folder }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.server.stop();
        self.thread.take().unwrap().join().unwrap();
    }
}

/// Speaks the protocol in the order that QEMU does.
struct Qemu {
    socket: Frontend,
    region: VhostUserMemoryRegionInfo,
    kick: EventFd,
}

type InFlight = (VhostUserInflight, File);

impl Qemu {
    fn connect(server: &Running, driver: &Driver) -> Self {
        let mut socket = Frontend::connect(&server.path, 1).unwrap();
        let features = socket.get_features().unwrap();
        let protocol = socket.get_protocol_features().unwrap();
        socket.set_protocol_features(protocol).unwrap();
        socket.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        socket.set_owner().unwrap();
        socket.set_features(features).unwrap();
        let region = driver.memory.iter().next().unwrap();
        let region = VhostUserMemoryRegionInfo::from_guest_region(region).unwrap();
        socket.set_mem_table(&[region]).unwrap();
        Self { socket, region, kick: EventFd::new(EFD_NONBLOCK).unwrap() }
    }

    fn new_journal(&mut self) -> InFlight {
        self.socket.get_inflight_fd(&VhostUserInflight::new(0, 0, 1, QUEUE_SIZE)).unwrap()
    }

    fn start(&mut self, base: u16, journal: Option<&InFlight>) -> vhost::Result<()> {
        if let Some((layout, file)) = journal {
            self.socket.set_inflight_fd(layout, file.as_raw_fd())?;
        }
        let ring = VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: QUEUE_SIZE,
            desc_table_addr: self.region.userspace_addr + TABLE,
            used_ring_addr: self.region.userspace_addr + USED,
            avail_ring_addr: self.region.userspace_addr + AVAIL,
            ..VringConfigData::default()
        };
        self.socket.set_vring_num(0, QUEUE_SIZE)?;
        self.socket.set_vring_base(0, base)?;
        self.socket.set_vring_addr(0, &ring)?;
        self.socket.set_vring_kick(0, &self.kick)?;
        self.socket.set_vring_enable(0, true)
    }

    /// Leaves a read of sector 0 in flight, with a later one finished before it.
    fn overtake(&self, driver: &mut Driver, disk: &TestDisk) -> [SentRequest; 2] {
        disk.state().stall_at = Some(0);
        let sent = [0, 1].map(|sector| driver.send(VIRTIO_BLK_T_IN, sector, &[], 512));
        self.kick.write(1).unwrap();
        wait_until(|| driver.used().len() == 1);
        sent
    }
}

/// Checks that the overtaken read finishes, and that nothing finishes twice.
fn assert_carries_on(
    qemu: &Qemu,
    driver: &mut Driver,
    disk: &TestDisk,
    [slow, fast]: [SentRequest; 2],
) {
    wait_until(|| driver.used().len() == 2);
    let next = driver.send(VIRTIO_BLK_T_IN, 2, &[], 512);
    qemu.kick.write(1).unwrap();
    wait_until(|| driver.used().len() >= 3);
    assert_eq!(driver.used(), [fast.head, slow.head, next.head].map(|head| (head, 513)));
    assert_eq!(driver.reply(&slow), (0, disk.sectors(0, 1)));
}

fn finish(queue: &mut Blkioq, count: usize) {
    let mut completions = [const { MaybeUninit::uninit() }; 8];
    let timeout = &mut Duration::from_secs(60);
    assert_eq!(queue.do_io(&mut completions, count, Some(timeout), None).unwrap(), count);
}

#[test]
fn blkio_clients_take_turns_on_one_disk_with_several_queues() {
    let disk = TestDisk::new();
    let server = Running::new(&disk, "id");
    let mut model = disk.sectors(0, 64);
    for round in 1..4 {
        let mut blkio = Blkio::new("virtio-blk-vhost-user").unwrap();
        blkio.set_str("path", server.path.to_str().unwrap()).unwrap();
        blkio.connect().unwrap();
        assert_eq!(blkio.get_u64("capacity").unwrap(), DISK_BYTES as u64);
        blkio.set_i32("num-queues", 2).unwrap();
        let mut queues = blkio.start().unwrap().queues;
        let region = blkio.alloc_mem_region(1 << 16).unwrap();
        blkio.map_mem_region(&region).unwrap();
        let path = format!("/proc/self/fd/{}", region.fd);
        let buffer = File::options().read(true).write(true).open(path).unwrap();
        let address = region.addr as *mut u8;
        let none = ReqFlags::empty();

        let at = round * 4096;
        buffer.write_all_at(&[round as u8; 1024], 0).unwrap();
        queues[0].write(at as u64, address, 1024, 0, none);
        queues[0].write_zeroes(at as u64 + 1024, 512, 0, none);
        queues[0].discard(at as u64 + 2048, 512, 0, none);
        queues[0].flush(0, none);
        finish(&mut queues[0], 4);
        model[at..][..1024].fill(round as u8);
        model[at + 1024..][..512].fill(0);
        model[at + 2048..][..512].fill(0);

        queues[1].read(0, address, model.len(), 0, none);
        finish(&mut queues[1], 1);
        let mut read = vec![0; model.len()];
        buffer.read_exact_at(&mut read, 0).unwrap();
        assert!(read == model, "round {round}");
        blkio.unmap_mem_region(&region);
    }
}

#[test]
fn the_configuration_comes_in_the_sizes_that_front_ends_ask_for() {
    let server = Running::new(&TestDisk::new(), "id");
    let mut qemu = Qemu::connect(&server, &Driver::new());
    for size in [57, 60, 256] {
        let flags = VhostUserConfigFlags::empty();
        let zeros = vec![0; size];
        let (_, config) = qemu.socket.get_config(0, size as u32, flags, &zeros).unwrap();
        assert_eq!(config.len(), size);
        assert_eq!(config[..8], (DISK_BYTES as u64 / 512).to_le_bytes());
    }
}

#[test]
fn a_pause_does_not_wait_for_a_stalled_read_and_does_not_lose_it() {
    let disk = TestDisk::new();
    let mut driver = Driver::new();
    let server = Running::new(&disk, "id");
    let mut qemu = Qemu::connect(&server, &driver);
    qemu.start(0, None).unwrap();
    let sent = qemu.overtake(&mut driver, &disk);
    assert_eq!(qemu.socket.get_vring_base(0).unwrap(), 2);
    assert!(disk.state().stalled.is_empty());
    disk.release();
    qemu.start(2, None).unwrap();
    assert_carries_on(&qemu, &mut driver, &disk, sent);
}

#[test]
fn a_reset_drops_what_was_in_flight() {
    let disk = TestDisk::new();
    let mut driver = Driver::new();
    let server = Running::new(&disk, "id");
    let mut qemu = Qemu::connect(&server, &driver);
    let journal = qemu.new_journal();
    qemu.start(0, Some(&journal)).unwrap();
    let [dropped, _] = qemu.overtake(&mut driver, &disk);
    qemu.socket.get_vring_base(0).unwrap();
    disk.release();
    driver.store(AVAIL + 2, 0);
    driver.store(USED + 2, 0);
    let next = driver.send(VIRTIO_BLK_T_IN, 2, &[], 512);
    qemu.start(0, Some(&journal)).unwrap();
    wait_until(|| !driver.used().is_empty());
    assert_eq!(driver.used(), [(next.head, 513)]);
    assert_eq!(driver.reply(&dropped).0, UNTOUCHED);
}

#[test]
fn a_guest_outlives_its_server_only_on_the_same_read_only_drive() {
    for (read_only, serial, journaled, accepted) in [
        (true, "id", true, true),
        (false, "id", true, false),
        (true, "other", true, false),
        (true, "id", false, false),
    ] {
        let disk = TestDisk::new();
        let mut driver = Driver::new();
        disk.state().read_only = read_only;
        let server = Running::new(&disk, "id");
        let mut qemu = Qemu::connect(&server, &driver);
        let journal = journaled.then(|| qemu.new_journal());
        qemu.start(0, journal.as_ref()).unwrap();
        let sent = qemu.overtake(&mut driver, &disk);
        drop(server);

        disk.release();
        let server = Running::new(&disk, serial);
        let mut qemu = Qemu::connect(&server, &driver);
        // Having lost its server, QEMU takes the used index for the base.
        assert_eq!(qemu.start(1, journal.as_ref()).is_ok(), accepted);
        if accepted {
            assert_carries_on(&qemu, &mut driver, &disk, sent);
        }
    }
}

#[test]
fn the_journal_is_right_wherever_the_process_dies() {
    let engine = Engine::new(TestDisk::new().boxed(), &Settings::default(), 1);
    let drive = engine.properties();
    let (layout, file) = JournalRegion::create(&VhostUserInflight::new(0, 0, 2, 128)).unwrap();
    let journals = JournalRegion::open(&layout, file).unwrap();
    assert!(journals.of_queue(2).is_err());
    let mut journal = journals.of_queue(1).unwrap();
    journal.begin(drive, u16::MAX, &[4]);
    journal.taken(1023);
    journal.returning(4);
    assert_eq!(journal.recover(drive, u16::MAX), Some(vec![4, 1023]));
    assert_eq!(journal.recover(drive, 0), Some(vec![1023]), "the used ring has it already");
    journal.returned(4, 0);
    journal.taken(4);
    assert_eq!(journal.recover(drive, 0), Some(vec![4, 1023]));
    assert_eq!(journal.recover(drive, 2), None);
    assert!(journals.of_queue(0).unwrap().is_blank());
}

#[test]
fn a_bad_front_end_is_dropped_and_the_next_is_served() {
    let disk = TestDisk::new();
    let driver = Driver::new();
    let server = Running::new(&disk, "id");
    let mut garbage = UnixStream::connect(&server.path).unwrap();
    garbage.write_all(&[0xff; 12]).unwrap();
    assert_eq!(garbage.read(&mut [0]).unwrap(), 0);

    let misdeeds: [fn(&mut Qemu) -> vhost::Result<()>; 4] = [
        |qemu| qemu.socket.set_vring_num(0, 100),
        |qemu| qemu.socket.set_vring_num(0, 2048),
        |qemu| {
            qemu.region.memory_size *= 2;
            qemu.socket.set_mem_table(&[qemu.region]).map(drop)
        },
        |qemu| {
            qemu.region.userspace_addr += RAM - USED - 8;
            qemu.start(0, None)
        },
    ];
    for misdeed in misdeeds {
        misdeed(&mut Qemu::connect(&server, &driver)).unwrap_err();
    }
    Qemu::connect(&server, &driver).start(0, None).unwrap();

    // Half a message does not keep the server from stopping.
    let mut silent = UnixStream::connect(&server.path).unwrap();
    silent.write_all(&[1]).unwrap();
    drop(server);
}
