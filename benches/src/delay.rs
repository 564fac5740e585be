//! The delay that damage adds to a replayed boot of the large image.
//!
//! The profile is of another boot than the one that is replayed. A damaged host has lost its state
//! folder too, so the delay includes admitting the release and fetching the tree.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use fastrand::Rng;
use rekindle_e2e::{Cmd, Link, MIB, Release};

use crate::fixtures;
use crate::large::{Large, WITH_PROFILE, WITHOUT_PROFILE, name_of, replay, start_blk, trace};
use crate::measure::{Samples, TIME_LIMIT, remove, time};
use crate::plot;
use crate::table::{Goal, Table};

const BLOCK: u64 = 4096;
const ROUNDS: usize = 3;
/// Read-ahead repairs no block that is further than this from a read.
const REACH: u64 = 8 * MIB;

struct Bench {
    large: Large,
    trace: Vec<(u64, usize)>,
    /// The MiBs of the disk that a boot may repair.
    touched: BTreeSet<u64>,
}

pub fn run(link: Link) -> Table {
    let large = Large::new(link);
    let mut table = Table::default();
    let download = large.downloads();
    let trace = trace(&large.folder, 2);
    let both = trace.iter().copied().chain(crate::large::trace(&large.folder, 1));
    let touched = both.flat_map(|(at, len)| at / MIB..=(at + len as u64 + REACH) / MIB).collect();
    let bench = Bench { large, trace, touched };
    let large = &bench.large;
    let name = name_of(link);
    Cmd::new("cp").arg(&large.source).arg(large.world.path("disk")).limit(TIME_LIMIT).ok();
    // The first fetches the tree.
    let sound = Samples(Vec::from_iter((0..=ROUNDS).map(|_| bench.boot(WITH_PROFILE)).skip(1)));
    let bytes: usize = bench.trace.iter().map(|(_, len)| len).sum();
    let boot = format!("{} reads, {} MB", bench.trace.len(), bytes / 1_000_000);
    table.report(&format!("The replayed boot, sound disk, {name} link"), sound.show(time), boot);

    let mut points = Vec::new();
    for percent in [1, 10, 100] {
        bench.damage(percent, 0..large.source.metadata().unwrap().len() / MIB);
        let added = |release, rounds| {
            let once = |_| {
                bench.damage(percent, bench.touched.iter().copied());
                remove(&large.world.state);
                bench.boot(release) - sound.median()
            };
            Samples((0..rounds).map(once).collect())
        };
        let ours = added(WITH_PROFILE, ROUNDS);
        let without = added(WITHOUT_PROFILE, 1);
        let case = format!("Delay added to the boot, {percent}% damage, {name} link");
        table.compare(&case, &ours, ("download and gunzip", &download), time, Goal::Faster(50.0));
        table.report("The same without a boot profile", without.show(time), String::new());
        if (percent, link) == (100, Link::SLOW) {
            let limit = Samples(vec![link.time_for(bench.compressed_bytes()).as_secs_f64()]);
            table.compare(
                &case,
                &ours,
                ("its compressed blocks alone", &limit),
                time,
                Goal::AtMost(1.5),
            );
        }
        points.push([percent as f64, ours.median(), without.median(), download.median()]);
    }
    eprintln!("drew {}", plot::update(name, &points).display());
    table
}

impl Bench {
    /// Seconds from the start of the process to the end of the last read, with the healer on.
    fn boot(&self, release: &str) -> f64 {
        let large = &self.large;
        let disk = self.large.world.path("disk");
        // Sound or damaged, what the boot reads is in the page cache.
        self.trace.iter().for_each(|&(offset, len)| drop(fixtures::read(&disk, offset, len)));
        let began = Instant::now();
        let _blk = start_blk(&large.world, release, &large.proxy.url);
        let took = (replay(&large.world, &large.source, &self.trace) - began).as_secs_f64();
        let traffic = large.proxy.take_traffic();
        eprintln!(
            "  {release}: {}, {} kB in {} requests",
            time(took),
            traffic.bytes() / 1000,
            traffic.requests
        );
        took
    }

    /// Overwrites `percent` of the blocks in these MiBs with noise; the same ones each time.
    fn damage(&self, percent: u64, mibs: impl Iterator<Item = u64>) {
        let disk =
            File::options().read(true).write(true).open(self.large.world.path("disk")).unwrap();
        let size = disk.metadata().unwrap().len();
        let mut bytes = vec![0; MIB as usize];
        for offset in mibs.map(|mib| mib * MIB).filter(|offset| *offset < size) {
            let mut choice = Rng::with_seed(offset);
            let mut noise = Rng::with_seed(!offset);
            let hit = Vec::from_iter((0..MIB / BLOCK).map(|_| choice.u64(..100) < percent));
            let mut at = offset;
            for run in hit.chunk_by(|one, next| one == next) {
                let part = &mut bytes[..run.len() * BLOCK as usize];
                if run[0] {
                    noise.fill(part);
                    disk.write_all_at(part, at).unwrap();
                }
                at += part.len() as u64;
            }
        }
        disk.sync_data().unwrap();
    }

    /// Of the distinct blocks that the boot reads.
    fn compressed_bytes(&self) -> u64 {
        let release = Release::open(&self.large.world.repo, "large", 1);
        let blocks =
            self.trace.iter().flat_map(|&(at, len)| at / BLOCK..(at + len as u64).div_ceil(BLOCK));
        let frames = blocks.filter_map(|block| release.frame(block));
        let distinct =
            BTreeSet::from_iter(frames.map(|it| (it.pack, it.range.start, it.range.end)));
        distinct.iter().map(|(_, start, end)| end - start).sum()
    }
}
