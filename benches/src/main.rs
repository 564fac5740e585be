//! Measures the real binaries against their goals. `docs/performance.md` has the method.
//!
//! A figure counts only once the disk that it paid for has been compared with its source. A missed
//! goal is printed as one, and fails the run.

mod attest;
mod boot_chain;
mod checkpoint;
mod clones;
mod commands;
mod delay;
mod encryption;
mod fixtures;
mod fleet;
mod io;
mod large;
mod measure;
mod memory;
mod monitor;
mod names;
mod overlay;
mod patch;
mod peers;
mod plot;
mod restore;
mod sandbox;
mod sharing;
mod soak;
mod sources;
mod table;
mod traffic;

use std::process::ExitCode;

use rekindle_e2e::Link;

use crate::table::Table;

type Benchmark = fn() -> Table;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("reads", io::warm_reads),
    ("misses", io::misses),
    ("page-cache", io::page_cache),
    ("clones", clones::run),
    ("writes", io::writes),
    ("healer", io::beside_the_healer),
    ("commands", commands::run),
    ("sources", sources::run),
    ("monitor", monitor::run),
    // It leaves the large image published for those after it.
    ("scaling", commands::scaling),
    ("heal-fast", || large::heal(Link::FAST)),
    ("heal-slow", || large::heal(Link::SLOW)),
    ("delay-fast", || delay::run(Link::FAST)),
    ("delay-slow", || delay::run(Link::SLOW)),
    ("traffic", traffic::run),
    ("sharing", sharing::run),
    ("names", names::run),
    ("encryption", encryption::run),
    ("memory", memory::run),
    ("fleet", fleet::run),
    ("boot-chain", boot_chain::run),
    ("sandbox", sandbox::run),
    ("restore", restore::run),
    ("overlay", overlay::run),
    ("checkpoint", checkpoint::run),
    ("patch", patch::run),
    ("attest", attest::run),
    ("soak", soak::run),
];

fn main() -> ExitCode {
    rekindle_e2e::kill_descendants_on_panic();
    if let Some(folder) = std::env::var_os(boot_chain::COLD_BOOT_VARIABLE) {
        boot_chain::cold_boot(folder.as_ref());
        return ExitCode::SUCCESS;
    }
    if let Some(folder) = std::env::var_os(encryption::BOOTS_VARIABLE) {
        encryption::cold_boots(folder.as_ref());
        return ExitCode::SUCCESS;
    }
    if let Ok(files) = std::env::var(monitor::GUESTS_VARIABLE) {
        monitor::boot_guests(&files);
        return ExitCode::SUCCESS;
    }
    if let Some(folder) = std::env::var_os(restore::STEP_VARIABLE) {
        restore::step(folder.as_ref());
        return ExitCode::SUCCESS;
    }
    if let Some(folder) = std::env::var_os(clones::STEP_VARIABLE) {
        clones::step(folder.as_ref());
        return ExitCode::SUCCESS;
    }
    if let Ok(setup) = std::env::var(soak::HOST_VARIABLE) {
        soak::run_host(&setup);
        return ExitCode::SUCCESS;
    }
    let names: Vec<String> = std::env::args().skip(1).collect();
    let known = Vec::from_iter(BENCHMARKS.iter().map(|(name, _)| *name));
    if !names.iter().all(|name| known.contains(&name.as_str())) {
        eprintln!("usage: ./dev bench [micro | {}]", known.join(" | "));
        return ExitCode::from(2);
    }
    let mut all_met = true;
    for &(name, run) in BENCHMARKS {
        if names.is_empty() || names.iter().any(|wanted| wanted == name) {
            let table = run();
            println!("{table}");
            all_met &= table.all_met();
        }
    }
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
