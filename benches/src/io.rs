//! Reads and writes through the real device, over vhost-user, beside `qemu-storage-daemon`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rekindle_e2e::blk::{Client, Load, MAX_REQUEST};
use rekindle_e2e::{MIB, Process, Server, World, pool, project_root, wait_until};

use crate::fixtures::{self, read};
use crate::measure::{Samples, TIME_LIMIT, cool, in_turns, mib, remove, warm};
use crate::table::{Goal, Table};

const BLOCK: usize = 4096;
const ROUNDS: usize = 15;
/// Its goal allows 3%, and single rounds differ by 10%.
const HEALER_ROUNDS: usize = 41;
const WARM_UP: Duration = Duration::from_millis(150);
const RUN: Duration = Duration::from_millis(400);
/// The pool takes this long to drop the page cache's copies.
const REST: Duration = Duration::from_millis(1100);
/// For each request in flight, at most.
const FIRST_READS: usize = 20_000;

/// The peer runs in each of these ways, and its best counts.
const PEER_SETTINGS: [(&str, &str); 3] =
    [("io_uring", ""), ("io_uring", ",iothread=io"), ("threads", ",iothread=io")];
const CONTESTANTS: usize = 1 + PEER_SETTINGS.len();
const NO_POOL: &str = "pool_limit = 0";

struct Bench {
    world: World,
    server: Server,
    source: PathBuf,
    bytes: Vec<u8>,
    rng: Rng,
}

/// With the least ratio to the peer that each may have once its blocks are in the pool.
const READS: [(&str, Load, f64); 3] = [
    ("128 KiB reads, depth 8", Load { len: 32 * BLOCK, depth: 8, writes: false }, 1.0),
    ("4 KiB reads, depth 32", Load { len: BLOCK, depth: 32, writes: false }, 1.5),
    ("4 KiB reads, depth 1", Load { len: BLOCK, depth: 1, writes: false }, 1.0),
];

pub fn warm_reads() -> Table {
    let cases = READS.map(|(case, load, least)| (format!("Warm {case}"), load, least));
    beside_qemu(&cases)
}

pub fn writes() -> Table {
    let load = Load { len: BLOCK, depth: 32, writes: true };
    beside_qemu(&[("4 KiB random writes to the overlay, depth 32".to_owned(), load, 1.0)])
}

fn beside_qemu(cases: &[(String, Load, f64)]) -> Table {
    let mut bench = Bench::new();
    let mut table = Table::default();
    let offsets =
        Vec::from_iter(cases.iter().map(|(_, load, _)| bench.offsets(load.len, usize::MAX)));
    let blocks = bench.offsets(BLOCK, usize::MAX);
    let writes = cases.iter().any(|(_, load, _)| load.writes);
    let mut rates = vec![<[Samples; CONTESTANTS]>::default(); cases.len()];
    in_turns::<CONTESTANTS>(ROUNDS, |who| {
        warm(&bench.world.path("disk"));
        let server = match who {
            0 => bench.blk("off", if writes { NO_POOL } else { "" }),
            _ => bench.peer(who - 1, writes),
        };
        let mut client = bench.connect();
        if who == 0 && !writes {
            fill_pool(&server, &mut client, &blocks, (blocks.len() * BLOCK) as u64);
        }
        for (case, (_, load, _)) in cases.iter().enumerate() {
            rates[case][who].0.push(bench.rate(&mut client, *load, &offsets[case], RUN));
        }
        0.0
    });
    for ((case, load, least), [ours, peers @ ..]) in cases.iter().zip(&rates) {
        let best = peers.iter().max_by(|one, other| one.median().total_cmp(&other.median()));
        let peer = ("qemu-storage-daemon", best.unwrap());
        table.compare(case, ours, peer, unit(*load), Goal::AtLeast(*least));
    }
    table
}

fn unit(load: Load) -> impl Fn(f64) -> String {
    move |rate| match load.len {
        BLOCK => format!("{rate:.0} IOPS"),
        len => format!("{:.2} GB/s", rate * len as f64 / 1e9),
    }
}

/// Reads `blocks` until the pool of `blk` holds `bytes`, and waits until it has come to rest.
fn fill_pool(blk: &Process, client: &mut Client, blocks: &[u64], bytes: u64) {
    wait_until("the pool to fill", TIME_LIMIT, || {
        client.go_through(READS[1].1, blocks);
        pool::held_by(blk) >= bytes
    });
    client.go_through(READS[1].1, blocks);
    std::thread::sleep(REST);
}

/// Reads that the pool cannot serve, beside the same with no pool.
pub fn misses() -> Table {
    let mut bench = Bench::new();
    let mut table = Table::default();
    let mut blocks = bench.offsets(BLOCK, usize::MAX);
    bench.rng.shuffle(&mut blocks);
    // One domain gets three quarters of the limit.
    let tenth = (blocks.len() * BLOCK / 10) as u64;
    let settings = [&format!("pool_limit = {}", tenth / 3 * 4), NO_POOL];
    for (case, load, _) in READS {
        let mut offsets = bench.offsets(load.len, usize::MAX);
        bench.rng.shuffle(&mut offsets);
        let [first, first_without] = in_turns(2 * ROUNDS, |who| {
            warm(&bench.world.path("disk"));
            let _server = bench.blk("off", ["", NO_POOL][who]);
            let outcome = bench
                .connect()
                .go_through(load, &offsets[..offsets.len().min(FIRST_READS * load.depth)]);
            bench.checked(outcome)
        });
        let [large, large_without] = in_turns(ROUNDS, |who| {
            let server = bench.blk("off", settings[who]);
            let mut client = bench.connect();
            warm(&bench.world.path("disk"));
            fill_pool(&server, &mut client, &blocks, [tenth / 10 * 9, 0][who]);
            bench.rate(&mut client, load, &offsets, RUN)
        });
        for (case, ours, without) in [
            (format!("First {case}"), first, first_without),
            (format!("{case}, over ten times the pool"), large, large_without),
        ] {
            table.compare(&case, &ours, ("no pool", &without), unit(load), Goal::AtLeast(0.97));
        }
    }
    table
}

/// Twenty drives on one daemon read the same blocks at once, from a disk file that is not cached.
pub fn page_cache() -> Table {
    let bench = Bench::new();
    let mut table = Table::default();
    let world = &bench.world;
    let disk = world.path("disk");
    let whole =
        Vec::from_iter((0..bench.bytes.len()).step_by(MAX_REQUEST).map(|at| at..at + MAX_REQUEST));
    let is_picked = |(at, _): &(usize, _)| Rng::with_seed(*at as u64 / 4).u8(..4) == 0;
    let scattered =
        whole.iter().cloned().enumerate().filter(is_picked).map(|(_, read)| read).collect();
    for (what, reads) in [("all of image A", &whole), ("a random quarter of its MiB", &scattered)] {
        cool(&disk);
        let (daemon, _) = world.daemon(&bench.server.url);
        let guest = |number: usize| {
            let socket = world.path(&format!("socket-{number}"));
            let blk = world.rekindle("blk").args(["debian", "--read-only", "--heal", "off"]);
            let blk = blk.flag("--state-dir", &world.state).flag("--disk", &disk);
            let mut blk = blk.flag("--socket", &socket).spawn();
            blk.wait_for_line("listening on ");
            let mut client = Client::connect(&socket, true);
            for read in reads {
                assert!(
                    client.read(read.start as u64, read.len()).unwrap()
                        == bench.bytes[read.clone()]
                );
            }
            blk
        };
        let _drives = std::thread::scope(|scope| {
            let guests = Vec::from_iter((0..20).map(|number| scope.spawn(move || guest(number))));
            Vec::from_iter(guests.into_iter().map(|guest| guest.join().unwrap()))
        });
        std::thread::sleep(2 * REST);
        let blocks = reads.iter().flat_map(|read| bench.bytes[read.clone()].chunks(BLOCK));
        let read =
            Samples::exact((blocks.filter(|block| *block != [0; BLOCK]).count() * BLOCK) as u64);
        let held = Samples::exact(pool::held_by(&daemon) + pool::page_cache_of(&disk));
        let case = format!("Pool and page cache, after 20 drives have read {what}");
        table.compare(&case, &held, ("the data read", &read), mib, Goal::AtMost(1.1));
    }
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
        let _server = bench.blk(["on", "off"][who], "");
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

    fn blk(&self, heal: &str, settings: &str) -> Process {
        fs::write(self.world.path("settings"), settings).unwrap();
        remove(&self.world.path("overlay"));
        let blk = self.world.host("blk", "debian", &self.server.url).flag("--disk", "disk");
        let blk = blk.flag("--config", "settings");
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
        if !load.writes {
            return self.checked((rate, last));
        }
        assert!(last.into_iter().all(|(offset, data)| client.read(offset, load.len) == Ok(data)));
        rate
    }

    /// The rate of some reads, once the last of them have been compared with the source.
    fn checked(&self, (rate, last): (f64, Vec<(u64, Vec<u8>)>)) -> f64 {
        assert!(last.iter().all(|(offset, data)| *data == read(&self.source, *offset, data.len())));
        rate
    }
}
