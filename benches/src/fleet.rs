//! Hundreds of drives on one daemon: what the origin sees, and whether the cache keeps its limit.

use rekindle_e2e::fleet::{Host, space_taken};
use rekindle_e2e::{KIB, MIB};

use crate::fixtures;
use crate::table::Table;

const CLIENTS: usize = 200;
const KILLS: u64 = 10;
/// Each reads the whole image, nine tenths of it from the origin.
const CLIENTS_OF_SMALL_CACHE: usize = 8;

pub fn run() -> Table {
    let mut table = Table::default();
    let source = fixtures::guest_image("a");
    let size = source.metadata().unwrap().len();
    let data = space_taken(&source);
    // Like a boot: 24 MiB in scattered runs, the same for every guest.
    let boot: Vec<_> = (0..96)
        .map(|run| run * 37 % 96 * (data / 96 / MIB) * MIB)
        .map(|at| at..at + 256 * KIB)
        .collect();

    let mut host = Host::new(fixtures::world(), &source, "");
    let one = host.cold_start(&source, 1, &boot, &[], true);
    host.start_afresh("");
    let kill_at: Vec<_> = (1..=KILLS).map(|kill| one.origin_bytes * kill / (KILLS + 4)).collect();
    let all = host.cold_start(&source, CLIENTS, &boot, &kill_at, true);
    let ratio = all.origin_bytes as f64 / one.origin_bytes as f64;
    let ours = format!("{} ({ratio:.3}×)", mb(all.origin_bytes));
    let beside = format!("one client {}", mb(one.origin_bytes));
    table.row(
        &format!("Origin traffic, {CLIENTS} clients"),
        ours,
        beside,
        "≤ 1.05×",
        ratio <= 1.05,
    );
    table.row(
        "Kills of the daemon meanwhile",
        all.kills.to_string(),
        String::new(),
        "10",
        all.kills == KILLS,
    );
    let bad = one.bad_reads + all.bad_reads;
    table.row("Failed or wrong reads", bad.to_string(), String::new(), "0", bad == 0);

    let limit = data / 10;
    host.start_afresh(&format!("cache_limit = {limit}"));
    let tight = host.cold_start(
        &source,
        CLIENTS_OF_SMALL_CACHE,
        std::slice::from_ref(&(0..size)),
        &[],
        false,
    );
    let ours = mb(tight.peak_bytes);
    let beside = format!("working set {}", mb(data));
    table.row(
        "Peak of the state folder, small cache",
        ours,
        beside,
        &format!("≤ {}", mb(limit)),
        tight.peak_bytes <= limit,
    );
    table.row(
        "Failed or wrong reads, small cache",
        tight.bad_reads.to_string(),
        String::new(),
        "0",
        tight.bad_reads == 0,
    );
    table
}

fn mb(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}
