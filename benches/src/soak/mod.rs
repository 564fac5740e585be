//! Half an hour of drives and guests under faults, all drawn from one seed.
//!
//! Guests may need an emulated machine, which cannot reach this one's sockets. So they have a host of
//! their own, with the same kinds of fault at the same time.

mod client;
mod faults;
mod guest;
mod site;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;
use rekindle_e2e::{Scratch, project_root};

use self::guest::GUEST_DIR;
use self::site::{Counts, Site};
use crate::table::Table;

/// Makes this program run one host, as `CLIENTS GUESTS`, and print its counts.
pub const HOST_VARIABLE: &str = "REKINDLE_SOAK_HOST";
const CLIENTS: u64 = 100;
const GUESTS: u64 = 3;
/// Of each kind of process, the growth that still counts as flat.
const MEMORY_SLACK: f64 = 1.1;
const DESCRIPTOR_SLACK: f64 = 1.1;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

pub fn run() -> Table {
    let guest_files = Scratch::default();
    assert!(
        Command::new(project_root().join("images/guests/install"))
            .arg(guest_files.root())
            .status()
            .unwrap()
            .success()
    );
    let start = |mut command: Command, clients: u64, guests: u64| {
        // A mount namespace, for a file system that can be filled.
        let flags = if rustix::process::geteuid().is_root() || guests > 0 && !has_kvm() {
            "-m"
        } else {
            "-mr"
        };
        command.args(["unshare", flags]).arg(env::current_exe().unwrap());
        command
            .env(HOST_VARIABLE, format!("{clients} {guests}"))
            .env(GUEST_DIR, guest_files.root());
        let output = command.env("KVM_TIMEOUT_S", "86400").output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let counts = said.lines().find_map(|line| serde_json::from_str::<Counts>(line).ok());
        counts.unwrap_or_else(|| panic!("a host has hung or failed:\n{said}"))
    };
    let (drives, guests) = thread::scope(|scope| {
        let guests =
            scope.spawn(|| start(Command::new(project_root().join("scripts/with-kvm")), 0, GUESTS));
        (start(Command::new("env"), CLIENTS, 0), guests.join().unwrap())
    });

    let mut table = Table::default();
    let count =
        |name: &str| [&drives, &guests].iter().filter_map(|host| host.get(name)).sum::<u64>();
    let list = |names: &[&str]| {
        Vec::from_iter(names.iter().map(|name| format!("{} {name}", count(name)))).join(", ")
    };
    table.report(
        "Work",
        list(&["reads", "writes", "flushes", "guest rounds"]),
        list(&["writes refused while full"]),
    );
    table.report("Faults", list(faults::NAMES), list(&["drive kills", "guest kills"]));
    for name in ["wrong blocks", "lost flushed writes", "failed requests", "failed guest rounds"] {
        table.row(name, count(name).to_string(), String::new(), "0", count(name) == 0);
    }
    for (kind, host) in
        [("daemon", &drives), ("origin", &drives), ("drive", &drives), ("monitor", &guests)]
    {
        for (what, slack) in [("KiB", MEMORY_SLACK), ("descriptors", DESCRIPTOR_SLACK)] {
            let [early, late] =
                ["early", "late"].map(|when| host[&format!("{kind} {what} {when}")]);
            let is_flat = late as f64 <= early as f64 * slack;
            table.row(
                &format!("{kind}, {what}"),
                format!("{late} at the end"),
                format!("{early} before"),
                "≤ 1.1×",
                is_flat,
            );
        }
    }
    table
}

/// Whether `with-kvm` runs a command here, and not as root in an emulated machine.
fn has_kvm() -> bool {
    Command::new(project_root().join("scripts/with-kvm"))
        .arg("true")
        .output()
        .unwrap()
        .stderr
        .is_empty()
}

pub fn run_host(setup: &str) {
    let [clients, guests] =
        [0, 1].map(|at| setup.split(' ').nth(at).unwrap().parse::<u64>().unwrap());
    let mut rng = Rng::with_seed(setting("REKINDLE_SEED", 1) + guests);
    let length = Duration::from_secs(setting("REKINDLE_SOAK_SECONDS", 1800));
    let site = &Site::new(&mut rng, length);
    thread::scope(|scope| {
        for number in 0..clients {
            let rng = rng.fork();
            scope.spawn(move || client::run(site, number, rng));
        }
        for number in 0..guests {
            let rng = rng.fork();
            scope.spawn(move || guest::run(site, number, rng));
        }
        // Emulation makes every repair slower, so there the faults come less often.
        let pause = Duration::from_secs(if guests > 0 { 30 } else { 8 });
        scope.spawn(move || faults::run(site, rng, pause));
        watch(site, length);
    });
    println!("{}", serde_json::json!(*site.counts.lock().unwrap()));
}

/// Compares the last fifth with the one before it, over which the same processes have lived.
fn watch(site: &Site, length: Duration) {
    let mut samples = BTreeMap::<String, Vec<u64>>::new();
    for (when, fifth) in [("early", 3), ("late", 4)] {
        for step in 0..20 {
            let at = site.began + length * (20 * fifth + step) / 100;
            thread::sleep(at.saturating_duration_since(Instant::now()));
            for (kind, pid) in site.watched.lock().unwrap().clone() {
                let process = Path::new("/proc").join(pid.to_string());
                let status = fs::read_to_string(process.join("status")).unwrap();
                let mut words = status.split_whitespace().skip_while(|word| *word != "RssAnon:");
                let kib = words.nth(1).unwrap().parse().unwrap();
                let descriptors = fs::read_dir(process.join("fd")).unwrap().count();
                for (what, value) in [("KiB", kib), ("descriptors", descriptors as u64)] {
                    samples.entry(format!("{kind} {what} {when}")).or_default().push(value);
                }
            }
        }
    }
    for (name, mut values) in samples {
        values.sort_unstable();
        // Pooled connections come and go with the faults. A leak raises the least count as much.
        site.count(&name, values[if name.contains("descriptors") { 0 } else { values.len() / 2 }]);
    }
}
