//! Reads and writes through the real device, over vhost-user, beside `qemu-storage-daemon`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rekindle_e2e::blk::{Client, Load};
use rekindle_e2e::{MIB, Process, Server, World, project_root, wait_until};

use crate::fixtures::{self, read};
use crate::measure::{Samples, TIME_LIMIT, in_turns, remove, warm};
use crate::table::{Goal, Table};

const BLOCK: usize = 4096;
const ROUNDS: usize = 15;
/// Its goal allows 3%, and single rounds differ by 10%.
const HEALER_ROUNDS: usize = 41;
const WARM_UP: Duration = Duration::from_millis(150);
const RUN: Duration = Duration::from_millis(400);

/// The peer runs in each of these ways, and its best counts.
const PEER_SETTINGS: [(&str, &str); 2] = [("io_uring", ""), ("io_uring", ",iothread=io")];

struct Bench {
    world: World,
    server: Server,
    source: PathBuf,
    bytes: Vec<u8>,
    rng: Rng,
}

pub fn reads(depth: usize) -> Table {
    let case = format!("Verified 4 KiB random reads, depth {depth}");
    beside_qemu(&case, Load { len: BLOCK, depth, writes: false }, 1.0)
}

pub fn large_reads() -> Table {
    let load = Load { len: 32 * BLOCK, depth: 8, writes: false };
    beside_qemu("Verified 128 KiB reads, depth 8", load, 0.8)
}

pub fn writes() -> Table {
    let load = Load { len: BLOCK, depth: 32, writes: true };
    beside_qemu("4 KiB random writes to the overlay, depth 32", load, 1.0)
}

fn beside_qemu(case: &str, load: Load, least: f64) -> Table {
    let mut bench = Bench::new();
    let mut table = Table::default();
    let offsets = bench.offsets(load.len, usize::MAX);
    let [ours, peers @ ..]: [Samples; 1 + PEER_SETTINGS.len()] = in_turns(ROUNDS, |who| {
        warm(&bench.world.path("disk"));
        let _server = if who == 0 { bench.blk("off") } else { bench.peer(who - 1, load.writes) };
        bench.rate(&mut bench.connect(), load, &offsets, RUN)
    });
    let peer = peers.iter().max_by(|one, other| one.median().total_cmp(&other.median()));
    let unit = |rate: f64| match load.len {
        BLOCK => format!("{rate:.0} IOPS"),
        len => format!("{:.2} GB/s", rate * len as f64 / 1e9),
    };
    table.compare(case, &ours, ("qemu-storage-daemon", peer.unwrap()), unit, Goal::AtLeast(least));
    table
}

/// The guest reads the first third of the data, while the healer fetches the rest.
pub fn beside_the_healer() -> Table {
    let mut bench = Bench::new();
    let mut table = Table::default();
    let all = bench.offsets(BLOCK, usize::MAX);
    let sound = all[all.len() / 3];
    let offsets = bench.offsets(BLOCK, sound as usize);
    let disk = bench.world.path("disk");
    let load = Load { len: BLOCK, depth: 32, writes: false };
    let mut rates = Samples::default();
    let [healing, idle] = in_turns(HEALER_ROUNDS, |who| {
        let file = File::options().write(true).open(&disk).unwrap();
        file.set_len(sound).and_then(|()| file.set_len(bench.bytes.len() as u64)).unwrap();
        warm(&disk);
        let held = || file.metadata().unwrap().blocks() * 512;
        let before = held();
        let _server = bench.blk(["on", "off"][who]);
        let mut client = bench.connect();
        wait_until("the first repairs", TIME_LIMIT, || who == 1 || held() > before + MIB);
        // What the healer asked for while the guest was idle arrives meanwhile.
        bench.rate(&mut client, load, &offsets, WARM_UP);
        let before = held();
        let began = Instant::now();
        let rate = bench.rate(&mut client, load, &offsets, 3 * RUN);
        if who == 0 {
            assert!(held() > before, "the healer made no progress");
            rates.0.push((held() - before) as f64 / began.elapsed().as_secs_f64());
        }
        rate
    });
    let case = format!(
        "4 KiB random reads, depth 32, while the healer repairs {:.1} MB/s",
        rates.median() / 1e6
    );
    let iops = |rate: f64| format!("{rate:.0} IOPS");
    table.compare(&case, &healing, ("healer off", &idle), iops, Goal::AtLeast(0.97));
    table
}

impl Bench {
    fn new() -> Self {
        let source = fixtures::guest_image("a");
        // The image's folder is named by its recipe.
        let folder =
            project_root().join("target/bench").join(source.parent().unwrap().file_name().unwrap());
        fs::create_dir_all(&folder).unwrap();
        let world = crate::large::publisher(&folder);
        if !world.repo.join("debian/channels/latest").exists() {
            world.publish_command(&source, "debian").limit(TIME_LIMIT).ok();
        }
        let server = world.serve();
        world.command("cp").arg("--no-preserve=mode").arg(&source).arg("disk").ok();
        // This also brings the tree to the host.
        world.host("check", "debian", &server.url).flag("--disk", "disk").ok();
        Self { world, server, bytes: fs::read(&source).unwrap(), source, rng: Rng::with_seed(1) }
    }

    /// The multiples of `len` below `end` at which no block of `len` bytes is zeros.
    fn offsets(&self, len: usize, end: usize) -> Vec<u64> {
        let is_full = |bytes: &[u8]| bytes.chunks(BLOCK).all(|block| block != [0; BLOCK]);
        let parts =
            self.bytes[..end.min(self.bytes.len())].chunks_exact(len).zip((0..).step_by(len));
        parts.filter(|(bytes, _)| is_full(bytes)).map(|(_, offset)| offset).collect()
    }

    fn blk(&self, heal: &str) -> Process {
        remove(&self.world.path("overlay"));
        let blk = self.world.host("blk", "debian", &self.server.url).flag("--disk", "disk");
        let mut blk =
            blk.args(["--socket", "socket", "--overlay", "overlay", "--heal", heal]).spawn();
        blk.wait_for_line("listening on ");
        blk
    }

    /// It reads the very file that Rekindle does, and as a raw disk unless it has to keep writes.
    fn peer(&self, setting: usize, writes: bool) -> Process {
        let world = &self.world;
        let (aio, thread) = PEER_SETTINGS[setting];
        ["overlay", "socket", "pid"].iter().for_each(|name| remove(&world.path(name)));
        let file = |name| format!("driver=file,node-name={name},filename={name},aio={aio}");
        let mut daemon = world.command("qemu-storage-daemon").flag("--object", "iothread,id=io");
        daemon = daemon.flag(
            "--blockdev",
            format!("{},read-only={}", file("disk"), ["off", "on"][usize::from(writes)]),
        );
        if writes {
            let create = ["create", "-q", "-f", "qcow2", "-F", "raw", "-b", "disk", "overlay"];
            world.command("qemu-img").args(create).ok();
            daemon = daemon.flag("--blockdev", file("overlay"));
            daemon =
                daemon.flag("--blockdev", "driver=qcow2,node-name=top,file=overlay,backing=disk");
        }
        let node = if writes { "top" } else { "disk" };
        let export = format!(
            "type=vhost-user-blk,id=blk,node-name={node},writable=on,addr.type=unix,addr.path=socket{thread}"
        );
        let mut daemon = daemon.flag("--export", export).flag("--pidfile", "pid").spawn();
        wait_until("qemu-storage-daemon", TIME_LIMIT, || {
            assert!(daemon.is_running(), "{}", daemon.wait());
            world.path("pid").exists()
        });
        daemon
    }

    fn connect(&self) -> Client {
        Client::connect(&self.world.path("socket"), false)
    }

    /// Requests a second. The last request of each slot is compared with what it should have done.
    fn rate(&mut self, client: &mut Client, load: Load, offsets: &[u64], time: Duration) -> f64 {
        // A warm-up of writes would take away the first writes to each cluster, which cost the most.
        let warm_up = Load { writes: false, ..load };
        let mut choose = || offsets[self.rng.usize(..offsets.len())];
        client.keep_busy(warm_up, WARM_UP, &mut choose);
        let (rate, last) = client.keep_busy(load, time, &mut choose);
        for (offset, data) in last {
            match load.writes {
                true => assert!(client.read(offset, load.len).unwrap() == data),
                false => assert!(data == read(&self.source, offset, load.len)),
            }
        }
        rate
    }
}
