//! Peak resident memory while a disk of distinct, non-zero blocks is healed from nothing.

use std::fs;

use rekindle_e2e::{GIB, KIB, MIB, Process, image};

use crate::fixtures;
use crate::measure::{self, TIME_LIMIT, work_and_peak};
use crate::table::Table;

const GOAL: u64 = 32 * MIB;

pub fn run() -> Table {
    let mib = |bytes: u64| measure::mib(bytes as f64);
    let mut table = Table::default();
    for gibibytes in [1, 10] {
        let world = fixtures::world();
        let source = world.path("source");
        let disk = world.path("disk");
        image::noise(&source, gibibytes * GIB, gibibytes);
        world.publish_command(&source, "noise").limit(TIME_LIMIT).ok();
        let expected = image::sha256(&source);
        fs::remove_file(source).unwrap();
        let server = world.serve();

        for (has_daemon, case) in [(false, "daemon inside `heal`"), (true, "daemon apart")] {
            let daemon = has_daemon.then(|| world.daemon(&server.url).0);
            let heal = match daemon {
                Some(_) => world.rekindle("heal").arg("noise").flag("--state-dir", &world.state),
                None => world.host("heal", "noise", &server.url),
            };
            let heal = work_and_peak(&world, heal.flag("--disk", &disk)).1;
            let daemon = daemon.map(|daemon| peak_so_far(&daemon));
            assert_eq!(image::sha256(&disk), expected);
            fs::remove_file(&disk).unwrap();
            fs::remove_dir_all(&world.state).unwrap();

            let total = heal + daemon.unwrap_or(0);
            let parts =
                daemon.map(|daemon| format!("`heal` {}, daemon {}", mib(heal), mib(daemon)));
            let case = format!("Healing {gibibytes} GiB, {case}");
            table.row(&case, mib(total), parts.unwrap_or_default(), "≤ 32 MiB", total <= GOAL);
        }
    }
    table
}

fn peak_so_far(process: &Process) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let mut words = status.split_whitespace().skip_while(|word| *word != "VmHWM:");
    words.nth(1).unwrap().parse::<u64>().unwrap() * KIB
}
