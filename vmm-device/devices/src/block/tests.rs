use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rekindle_disk::Op;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueT;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::properties::SECTOR;
use super::testing::*;
use super::*;
use crate::virtio::has_feature;
use crate::virtio::{ActivateError, Activation, ActiveQueue, VirtioDevice};

const OK: u8 = VIRTIO_BLK_S_OK as u8;
const IOERR: u8 = VIRTIO_BLK_S_IOERR as u8;
const UNSUPP: u8 = VIRTIO_BLK_S_UNSUPP as u8;
const CAN_FLUSH: u64 = 1 << VIRTIO_BLK_F_FLUSH;
const LAST_SECTOR: u64 = DISK_BYTES as u64 / SECTOR - 1;

struct Rig {
    driver: Driver,
    disk: TestDisk,
    engine: Engine,
    interrupts: Interrupts,
}

impl Rig {
    fn new() -> Self {
        Self::with(TestDisk::new(), Cache::Writeback, CAN_FLUSH)
    }

    fn with(disk: TestDisk, cache: Cache, features: u64) -> Self {
        let settings = Settings { serial: "a-serial-that-is-too-long".into(), cache };
        let driver = Driver::new();
        let mut engine = Engine::new(disk.boxed(), &settings, 2);
        engine.set_features(features);
        engine.set_memory(driver.memory.clone());
        engine.start(0, Ring::new(driver.queue(), features, &driver.memory).unwrap());
        Self { driver, disk, engine, interrupts: Interrupts::default() }
    }

    fn run(&mut self) {
        self.engine.kick(0);
        for _ in 0..1000 {
            self.engine.turn(&self.interrupts);
        }
        assert!(!self.engine.has_work(), "the engine spins");
    }

    fn request(&mut self, kind: u32, sector: u64, data: &[u8], wanted: usize) -> (u8, Vec<u8>) {
        let sent = self.driver.send(kind, sector, data, wanted);
        self.run();
        assert_eq!(self.driver.used().last().unwrap().0, sent.head);
        self.driver.reply(&sent)
    }

    fn zero(&mut self, kind: u32, sector: u64, sectors: u32, flags: u32) -> u8 {
        let range = [&sector.to_le_bytes()[..], &sectors.to_le_bytes(), &flags.to_le_bytes()];
        self.request(kind, 0, &range.concat(), 0).0
    }

    fn assert_halted(&mut self) {
        self.run();
        assert_eq!(self.interrupts.needs_reset.load(SeqCst), 1);
        let sent = self.driver.send(VIRTIO_BLK_T_IN, 1, &[], 512);
        self.run();
        assert_eq!(self.driver.reply(&sent).0, UNTOUCHED);
        assert!(self.disk.state().stalled.is_empty());
    }
}

/// Random lengths, empty ones included, that add up to `len`.
fn split(rng: &mut fastrand::Rng, len: usize) -> Vec<usize> {
    let near_an_end = |rng: &mut fastrand::Rng| {
        [rng.usize(..=len.min(20)), len - 1, rng.usize(..=len)][rng.usize(..3)]
    };
    let mut cuts: Vec<_> = (0..rng.usize(..6)).map(|_| near_an_end(rng)).chain([0, len]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[test]
fn header_data_and_status_may_be_split_in_any_way() {
    let disk = TestDisk::new();
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::with(disk.clone(), Cache::Writeback, CAN_FLUSH);
        let sector = rng.u64(..1000);
        let mut data = vec![0; 512 * rng.usize(1..10)];
        rng.fill(&mut data);
        let write = ([header(VIRTIO_BLK_T_OUT, sector), data.clone()].concat(), Vec::new());
        for (given, expected) in [write, (header(VIRTIO_BLK_T_IN, sector), data.clone())] {
            let mut rest = &given[..];
            let lengths = split(&mut rng, given.len()).into_iter();
            let parts: Vec<_> = lengths.map(|len| rest.split_off(..len).unwrap()).collect();
            let writable = split(&mut rng, expected.len() + 1);
            let sent = rig.driver.send_parts(&parts, &writable, rng.bool());
            rig.run();
            assert_eq!(rig.driver.used().pop(), Some((sent.head, expected.len() as u16 + 1)));
            assert_eq!(rig.driver.reply(&sent), (OK, expected), "seed {seed}");
        }
        assert_eq!(disk.sectors(sector as usize, data.len() / 512), data, "seed {seed}");
    }
}

#[test]
fn it_zeroes_flushes_and_tells_its_id() {
    let mut rig = Rig::new();
    assert_eq!(rig.zero(VIRTIO_BLK_T_DISCARD, 3, 2, 0), OK);
    assert_eq!(rig.zero(VIRTIO_BLK_T_WRITE_ZEROES, LAST_SECTOR, 1, 1), OK);
    assert_eq!(rig.request(VIRTIO_BLK_T_FLUSH, 0, &[], 0).0, OK);
    let last = Op::Zero { offset: LAST_SECTOR * 512, len: 512 };
    assert_eq!(rig.disk.state().log, [Op::Zero { offset: 1536, len: 1024 }, last, Op::Flush]);
    assert_eq!(rig.request(VIRTIO_BLK_T_GET_ID, 0, &[], 20), (OK, b"a-serial-that-is-too".into()));
    assert_eq!(rig.request(VIRTIO_BLK_T_GET_ID, 0, &[], 3), (OK, b"a-s".into()));
}

#[test]
fn a_bad_request_gets_its_status_and_never_reaches_the_disk() {
    let mut rig = Rig::new();
    let cases: [(u32, u64, &[u8], usize, u8); 10] = [
        (VIRTIO_BLK_T_IN, LAST_SECTOR, &[], 1024, IOERR),
        (VIRTIO_BLK_T_IN, u64::MAX, &[], 512, IOERR),
        (VIRTIO_BLK_T_IN, 1 << 55, &[], 512, IOERR),
        (VIRTIO_BLK_T_IN, 0, &[], 511, IOERR),
        (VIRTIO_BLK_T_IN, 0, &[0; 512], 0, IOERR),
        (VIRTIO_BLK_T_OUT, 0, &[], 512, IOERR),
        (VIRTIO_BLK_T_OUT, LAST_SECTOR + 1, &[0; 512], 0, IOERR),
        (VIRTIO_BLK_T_DISCARD, 0, &[0; 15], 0, IOERR),
        (VIRTIO_BLK_T_DISCARD, 0, &[0; 32], 0, IOERR),
        (99, 0, &[], 0, UNSUPP),
    ];
    for (kind, sector, data, wanted, status) in cases {
        assert_eq!(rig.request(kind, sector, data, wanted), (status, vec![UNTOUCHED; wanted]));
    }
    assert_eq!(rig.zero(VIRTIO_BLK_T_DISCARD, 0, 1, 1), UNSUPP);
    assert_eq!(rig.zero(VIRTIO_BLK_T_WRITE_ZEROES, 0, 1, 2), UNSUPP);
    assert_eq!(rig.zero(VIRTIO_BLK_T_WRITE_ZEROES, LAST_SECTOR, 2, 0), IOERR);
    let short = rig.driver.send_parts(&[&[0; 15]], &[1], false);
    let request = rig.driver.buffer(&header(VIRTIO_BLK_T_OUT, 0));
    let status = 0x8000;
    rig.driver.send_raw(&[(request, 16, NEXT, 1), (RAM - 1, 512, NEXT, 2), (status, 1, WRITE, 0)]);
    rig.run();
    assert_eq!((rig.driver.reply(&short).0, rig.driver.load(status)), (IOERR, IOERR.into()));
    assert_eq!(rig.disk.state().log, []);
    assert_eq!(rig.engine.counters().invalid_reqs_count.get(), 15);
}

#[test]
fn requests_have_a_size_limit() {
    let disk = TestDisk::new();
    disk.state().claimed_size = Some(1 << 40);
    let mut rig = Rig::with(disk, Cache::Writeback, CAN_FLUSH);
    assert_eq!(rig.zero(VIRTIO_BLK_T_DISCARD, 0, 1 << 21, 0), OK);
    assert_eq!(rig.zero(VIRTIO_BLK_T_DISCARD, 0, (1 << 21) + 1, 0), IOERR);
    let mut read = vec![(rig.driver.buffer(&header(VIRTIO_BLK_T_IN, 0)), 16, NEXT, 1)];
    read.extend((2..35).map(|next| (4 << 20, 4 << 20, NEXT | WRITE, next)));
    read.push((0x8000, 1, WRITE, 0));
    rig.driver.send_raw(&read);
    rig.run();
    assert_eq!((rig.driver.load(0x8000), rig.disk.state().log.len()), (IOERR.into(), 1));
}

#[test]
fn a_read_only_drive_says_so_and_stays_so() {
    let disk = TestDisk::new();
    disk.state().read_only = true;
    let mut rig = Rig::with(disk, Cache::Writeback, CAN_FLUSH);
    assert!(has_feature(rig.engine.properties().features(), VIRTIO_BLK_F_RO));
    assert_eq!(rig.request(VIRTIO_BLK_T_OUT, 0, &[0; 512], 0).0, IOERR);
    assert_eq!(rig.zero(VIRTIO_BLK_T_WRITE_ZEROES, 0, 1, 0), IOERR);
    assert_eq!(rig.disk.state().log, []);
}

#[test]
fn a_malformed_chain_comes_back_empty_and_the_queue_goes_on() {
    let mut rig = Rig::new();
    let request = (rig.driver.buffer(&header(VIRTIO_BLK_T_FLUSH, 0)), 16, NEXT, 1);
    let status = (0x8000, 1, WRITE, 0);
    let (table, len, indirect, _) = rig.driver.table(&[request, status]);
    let chains = [
        vec![request, (0x8000, 1, WRITE | NEXT, 1)],
        vec![request, (0x8000, 1, WRITE | NEXT, QUEUE_SIZE)],
        vec![request, (0x8000, 0, WRITE, 0)],
        vec![request, (0x8000, 1, WRITE | NEXT, 2), (request.0, 1, NEXT, 3), status],
        vec![request, (u64::MAX, 2, WRITE, 0)],
        vec![request, (0, u32::MAX, NEXT, 2), status],
        vec![(table, len + 1, indirect, 0)],
        vec![(table, 1 << 20, indirect, 0)],
        vec![(table, 0, indirect, 0)],
        vec![(table, len, indirect | NEXT, 0)],
        vec![(u64::MAX - 8, len, indirect, 0)],
        vec![rig.driver.table(&[(table, len, indirect, 0)])],
        vec![rig.driver.table(&[(0, 0, NEXT, 0)])],
    ];
    for chain in chains {
        let head = rig.driver.send_raw(&chain);
        rig.run();
        assert_eq!(rig.driver.used().pop(), Some((head, 0)), "{chain:x?}");
    }
    assert_eq!(rig.disk.state().log, []);
    assert_eq!(rig.request(VIRTIO_BLK_T_IN, 5, &[], 512), (OK, rig.disk.sectors(5, 1)));
}

#[test]
fn a_broken_ring_halts_the_device() {
    let breakages: [fn(&mut Driver); 3] = [
        |driver| driver.offer(QUEUE_SIZE),
        |driver| driver.store(AVAIL + 2, QUEUE_SIZE + 1),
        // Offering a request again while it is in flight could otherwise pile up without end.
        |driver| {
            let sent = driver.send(VIRTIO_BLK_T_IN, 0, &[], 512);
            driver.offer(sent.head);
        },
    ];
    for breakage in breakages {
        let mut rig = Rig::new();
        rig.disk.state().stall_at = Some(0);
        breakage(&mut rig.driver);
        rig.assert_halted();
    }
}

#[test]
fn rings_that_overlap_cannot_make_it_spin() {
    let mut rig = Rig::new();
    let mut queue = rig.driver.queue();
    // The available index is now the flag by which the device asks for notifications.
    queue.set_avail_ring_address(Some(USED as u32 - 2), None);
    rig.engine.start(0, Ring::new(queue, 0, &rig.driver.memory).unwrap());
    rig.assert_halted();
}

#[test]
fn a_stalled_request_holds_up_no_other() {
    let mut rig = Rig::new();
    rig.disk.state().stall_at = Some(0);
    let slow = rig.driver.send(VIRTIO_BLK_T_IN, 0, &[], 512);
    assert_eq!(rig.request(VIRTIO_BLK_T_IN, 1, &[], 512), (OK, rig.disk.sectors(1, 1)));
    assert_eq!(rig.driver.reply(&slow).0, UNTOUCHED);
    rig.disk.release();
    rig.engine.poll_disk(&rig.interrupts);
    assert_eq!(rig.driver.reply(&slow), (OK, rig.disk.sectors(0, 1)));
    assert_eq!(rig.interrupts.used.load(SeqCst), 2);
}

#[test]
fn stopping_one_ring_loses_no_request_of_another() {
    let mut rig = Rig::new();
    rig.disk.state().stall_at = Some(0);
    let kept = rig.driver.send(VIRTIO_BLK_T_IN, 0, &[], 512);
    let dropped = rig.driver.send(VIRTIO_BLK_T_IN, 0, &[], 512);
    rig.driver.store(AVAIL + 2, 1);
    let mut second = rig.driver.queue();
    second.set_avail_ring_address(Some(0x4000), None);
    second.set_used_ring_address(Some(0x5000), None);
    rig.driver.store(0x4004, dropped.head);
    rig.driver.store(0x4002, 1);
    rig.engine.start(1, Ring::new(second, 0, &rig.driver.memory).unwrap());
    rig.run();
    assert_eq!(rig.engine.stop(1).unwrap().unfinished(), [dropped.head]);
    rig.disk.release();
    rig.engine.poll_disk(&rig.interrupts);
    rig.engine.turn(&rig.interrupts);
    assert_eq!((rig.driver.reply(&kept).0, rig.driver.reply(&dropped).0), (OK, UNTOUCHED));
}

#[test]
fn only_a_driver_that_cannot_flush_a_cache_gets_write_through() {
    let write = Op::Write { offset: 0, len: 512 };
    for (cache, features, log, status) in [
        (Cache::Writeback, 0, &[write, Op::Flush][..], IOERR),
        (Cache::Writeback, CAN_FLUSH, &[write], OK),
        (Cache::Unsafe, 0, &[write], OK),
    ] {
        let mut rig = Rig::with(TestDisk::new(), cache, features);
        assert_eq!(rig.engine.properties().features() & CAN_FLUSH != 0, cache == Cache::Writeback);
        rig.disk.state().fail_flush = true;
        assert_eq!(rig.request(VIRTIO_BLK_T_OUT, 0, &[1; 512], 0).0, status);
        assert_eq!(rig.disk.state().log, log);
    }
}

#[test]
fn the_driver_chooses_when_it_is_interrupted() {
    let interrupts_after_a_read = |rig: &mut Rig| {
        rig.request(VIRTIO_BLK_T_IN, 0, &[], 512);
        rig.interrupts.used.load(SeqCst)
    };
    let mut rig = Rig::with(TestDisk::new(), Cache::Unsafe, 1 << VIRTIO_RING_F_EVENT_IDX);
    rig.driver.store(AVAIL + 4 + 2 * u64::from(QUEUE_SIZE), 2);
    assert_eq!([(); 4].map(|()| interrupts_after_a_read(&mut rig)), [0, 0, 1, 1]);
    assert_eq!(rig.driver.load(USED + 4 + 8 * u64::from(QUEUE_SIZE)), 4);

    let mut rig = Rig::new();
    assert_eq!(interrupts_after_a_read(&mut rig), 1);
    rig.driver.store(AVAIL, 1);
    assert_eq!(interrupts_after_a_read(&mut rig), 1);
    assert_eq!(rig.driver.load(USED), 0, "notifications are left on");
}

#[test]
fn the_worker_serves_until_a_reset_and_again_after_it() {
    let disk = TestDisk::new();
    let mut block = Block::new(disk.boxed(), &Settings::default()).unwrap();
    let mut capacity = [0; 8];
    block.read_config(0, &mut capacity);
    assert_eq!(u64::from_le_bytes(capacity), LAST_SECTOR + 1);
    let kick = EventFd::new(EFD_NONBLOCK).unwrap();
    let interrupts = Arc::new(Interrupts::default());
    let activation = |driver: &Driver| Activation {
        memory: driver.memory.clone(),
        features: 0,
        queues: vec![ActiveQueue { queue: driver.queue(), kick: kick.try_clone().unwrap() }],
        interrupt: interrupts.clone(),
    };

    let mut first = Driver::new();
    let mut outside = activation(&first);
    outside.queues[0].queue.set_used_ring_address(Some(RAM as u32 - 8), None);
    assert!(matches!(block.activate(outside), Err(ActivateError::BadQueue(0))));
    block.activate(activation(&first)).unwrap();
    disk.state().stall_at = Some(0);
    let abandoned = first.send(VIRTIO_BLK_T_IN, 0, &[], 512);
    kick.write(1).unwrap();
    wait_until(|| disk.state().stalled.len() == 1);
    block.reset();
    assert_eq!(Arc::strong_count(&first.memory), 1, "the device has let go of the memory");

    let mut second = Driver::new();
    block.activate(activation(&second)).unwrap();
    let served = second.send(VIRTIO_BLK_T_IN, 0, &[], 512);
    kick.write(1).unwrap();
    wait_until(|| disk.state().stalled.len() == 1);
    disk.release();
    wait_until(|| interrupts.used.load(SeqCst) == 1);
    assert_eq!(second.reply(&served), (OK, disk.sectors(0, 1)));
    assert_eq!(first.reply(&abandoned), (UNTOUCHED, vec![UNTOUCHED; 512]));
}
