//! All the bytes that a host and `rekindle serve` exchange, beside those that the peers would.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use rekindle_e2e::blk::Client;
use rekindle_e2e::{Cmd, GIB, KIB, MIB, Proxy, Traffic, World, image};

use crate::fixtures;
use crate::measure::megabytes;
use crate::peers;
use crate::table::Table;

const TIME_LIMIT: Duration = Duration::from_secs(1800);
const SEED: u64 = 1;

struct Bench {
    world: World,
    proxy: Proxy,
    table: Table,
}

pub fn run() -> Table {
    let [a, b] = ["a", "b"].map(fixtures::guest_image);
    let world = fixtures::world();
    for image in [&a, &b] {
        world.publish_command(image, "debian").limit(TIME_LIMIT).ok();
    }
    let server = world.serve();
    let mut bench = Bench { proxy: Proxy::start(&server.url), world, table: Table::default() };
    for percent in [1, 10] {
        bench.damage(&a, percent);
    }
    bench.no_disk(&a);
    bench.update(&a, &b);
    for gibibytes in [1, 100] {
        bench.first_block(&a, gibibytes);
    }
    bench.table
}

impl Bench {
    fn damage(&mut self, a: &Path, percent: u64) {
        let damaged = self.world.path("damaged");
        let disk = self.world.path("disk");
        image::copy(a, &damaged);
        image::damage(&damaged, percent, SEED);
        let rdiff = peers::rdiff(&self.world, &damaged, a);

        self.new_host();
        image::copy(&damaged, &disk);
        let ours = self.heal("debian:1", "disk", a);
        let peer = ("rdiff's signature and delta", rdiff.signature + rdiff.delta);
        self.compare(&format!("{percent}% damaged, empty state folder"), ours, peer, 1.4);

        // A check of the sound disk fetches the tree, and leaves no block in the cache.
        self.new_host();
        image::copy(a, &disk);
        self.host("check", "debian:1").flag("--disk", "disk").ok();
        image::copy(&damaged, &disk);
        let ours = self.heal("debian:1", "disk", a);
        let peer = ("rdiff's delta", rdiff.delta);
        self.compare(&format!("{percent}% damaged, tree on the host"), ours, peer, 1.5);
    }

    fn no_disk(&mut self, a: &Path) {
        self.new_host();
        let ours = self.heal("debian:1", "disk", a);
        self.compare("No disk", ours, ("gzip", peers::gzip(&self.world, a)), 1.1);
    }

    fn update(&mut self, a: &Path, b: &Path) {
        let casync = peers::casync(&self.world, a, b);
        for (case, file) in [("A to B, in place", "disk"), ("A to B, into a new file", "new")] {
            self.new_host();
            self.heal("debian:1", "disk", a);
            let ours = self.heal("debian:2", file, b);
            let met = ours.bytes() <= 5_000_000.min(casync / 4);
            let beside = ratio(ours, ("casync", casync));
            self.table.row(case, describe(ours), beside, "≤ 5 MB, ≤ 0.25×", met);
        }
    }

    /// The first GiB is image A, then noise, and the rest has a block of noise in each 64 MiB. So
    /// every node above the first block is as large as in an image that is full.
    fn first_block(&mut self, a: &Path, gibibytes: u64) {
        let source = self.world.path("large");
        let rest = (GIB..gibibytes * GIB).step_by(64 * MIB as usize).map(|at| at..at + 4 * KIB);
        image::sparse(&source, gibibytes * GIB, rest.chain(Some(0..GIB)), SEED);
        let a = fs::read(a).unwrap();
        File::options().write(true).open(&source).unwrap().write_all_at(&a, 0).unwrap();
        // What a base adds to a first read is measured by `sharing`.
        self.world.publish_command(&source, "large").arg("--no-base").limit(TIME_LIMIT).ok();
        fs::remove_file(source).unwrap();

        self.new_host();
        self.proxy.take_traffic();
        let mut blk =
            self.host("blk", "large").args(["--socket", "blk.sock", "--heal", "off"]).spawn();
        blk.wait_for_line("listening on ");
        let mut client = Client::connect(&self.world.path("blk.sock"), true);
        assert!(client.read(0, 4096).unwrap() == a[..4096]);
        // Whatever the read set off counts too.
        thread::sleep(Duration::from_secs(1));
        let ours = self.proxy.take_traffic();

        let round_trips = ours.requests + 1;
        let met = ours.bytes() <= 256 * KIB && round_trips <= 8;
        let figures = format!("{:.1} KiB, {round_trips} round trips", ours.bytes() as f64 / 1024.0);
        let case = format!("First block of {gibibytes} GiB");
        self.table.row(&case, figures, String::new(), "≤ 256 KiB, ≤ 8", met);
    }

    /// From here on, the host has no state and no disk.
    fn new_host(&self) {
        if self.world.state.exists() {
            fs::remove_dir_all(&self.world.state).unwrap();
        }
        for file in ["disk", "new"].map(|name| self.world.path(name)) {
            if file.exists() {
                fs::remove_file(file).unwrap();
            }
        }
    }

    fn host(&self, subcommand: &str, image: &str) -> Cmd {
        self.world.host(subcommand, image, &self.proxy.url).limit(TIME_LIMIT)
    }

    fn heal(&self, image: &str, file: &str, source: &Path) -> Traffic {
        self.proxy.take_traffic();
        self.host("heal", image).flag("--disk", file).ok();
        image::assert_same(source, &self.world.path(file));
        self.proxy.take_traffic()
    }

    fn compare(&mut self, case: &str, ours: Traffic, peer: (&str, u64), factor: f64) {
        let met = ours.bytes() as f64 <= factor * peer.1 as f64;
        self.table.row(case, describe(ours), ratio(ours, peer), &format!("≤ {factor}×"), met);
    }
}

fn describe(traffic: Traffic) -> String {
    format!("{}, {} requests", megabytes(traffic.bytes() as f64), traffic.requests)
}

fn ratio(ours: Traffic, (peer, bytes): (&str, u64)) -> String {
    format!("{:.2}× {peer} ({})", ours.bytes() as f64 / bytes as f64, megabytes(bytes as f64))
}
