//! What KASLR and shuffling add to a start, and the recovery VM's share of a cold boot.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use rekindle_e2e::lab::{self, Guest, Kernel, Lab};
use rekindle_e2e::{Api, World, guest, project_root};
use serde_json::{Value, json};

use crate::fixtures;
use crate::table::Table;

const STARTS: usize = 101;
const MAX_ADDED_US: u64 = 2000;
/// Makes this program boot the repository in that folder, where KVM works, and print the times.
pub const COLD_BOOT_VARIABLE: &str = "REKINDLE_COLD_BOOT";

/// The same for the boots of a lab's guest, shuffled and not.
const LAB_VARIABLE: &str = "REKINDLE_SHUFFLE_LAB";
const BOOTS: usize = 5;

fn ms(us: u64) -> String {
    format!("{:.2} ms", us as f64 / 1000.0)
}

pub fn run() -> Table {
    if let Some(folder) = std::env::var_os(LAB_VARIABLE) {
        println!("{}", json!(boot_times(&Lab(folder.into()))));
        std::process::exit(0);
    }
    let mut table = Table::default();
    shuffling(&mut table);
    for (kernel, label, has_goal) in
        [("small-vmlinux", "small", true), ("vmlinux", "Debian's", false)]
    {
        let [with, without] = load_times(&guest::file(kernel), false);
        let added = with.saturating_sub(without);
        let case = format!("KASLR, {label} kernel");
        let ours = format!("+{}", ms(added));
        let beside = format!("{} to load it without", ms(without));
        match has_goal {
            true => table.row(&case, ours, beside, "≤ 2 ms", added <= MAX_ADDED_US),
            false => table.report(&case, ours, beside),
        }
    }

    let publisher = fixtures::world();
    publisher.publish_command(guest::file("bootable"), "debian").limit(guest::LIMIT).ok();
    let mut command = Command::new(project_root().join("scripts/with-kvm"));
    command.arg(std::env::current_exe().unwrap()).env(COLD_BOOT_VARIABLE, publisher.scratch.root());
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    let times = said.lines().find_map(|line| serde_json::from_str::<[f64; 2]>(line).ok());
    let [recovery, boot] = times.unwrap_or_else(|| panic!("no times in {said}"));
    let is_emulated = String::from_utf8_lossy(&output.stderr).contains("under emulation");
    table.report(
        "Recovery VM, of a cold boot to Debian's login prompt",
        format!("{:.0}%", 100.0 * recovery / boot),
        if is_emulated { "under emulation".to_owned() } else { format!("{boot:.2} s in all") },
    );
    table
}

fn shuffling(table: &mut Table) {
    let scratch = fixtures::world();
    let lab = Lab(scratch.scratch.root().to_owned());
    lab.make_guest("small", Kernel::Small, &[], &[]);
    let [with, without] = load_times(&lab.path("small.vmlinux"), true);
    let added = with.saturating_sub(without);
    let beside = format!("{} with no randomization", ms(without));
    table.row(
        "Shuffling and KASLR, host time",
        format!("+{}", ms(added)),
        beside,
        "≤ 15 ms",
        added <= 15_000,
    );

    let (times, is_emulated) = lab::with_kvm(&lab, LAB_VARIABLE, "boot-chain");
    let [with, without] = serde_json::from_value::<[u64; 2]>(times).unwrap();
    let ratio = with as f64 / without as f64;
    let label = if is_emulated { ", under emulation" } else { "" };
    let case = format!("Shuffling and KASLR, time to guest init{label}");
    let beside = format!("{} ms with no randomization", without / 1000);
    table.row(&case, format!("{ratio:.2}×"), beside, "≤ 1.15×", ratio <= 1.15);
}

/// Median microseconds from the start to init, shuffled and with no randomization, in turns.
fn boot_times(lab: &Lab) -> [u64; 2] {
    let host = World::new();
    // Where reading the lab is slow, that would hide the difference.
    let local = Lab(host.scratch.root().to_owned());
    for file in ["small.vmlinux", "small.initrd"] {
        fs::copy(lab.path(file), local.path(file)).unwrap();
    }
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..2 * BOOTS {
        let mut guest = Guest::launch(&host, &turn.to_string());
        let arguments = ["boot_timer=1", "boot_timer=1 nokaslr"][turn % 2];
        guest.boot(Guest::source(&local, "small", arguments), 1, turn % 2 == 0);
        let log = guest.vm.process.stderr();
        let time =
            log.split_once("Guest-boot-time =").and_then(|(_, it)| it.split_whitespace().next());
        times[turn % 2].push(time.expect(&log).parse().unwrap());
    }
    times.map(|mut times| *times.select_nth_unstable(BOOTS / 2).1)
}

/// Median microseconds to load a kernel with KASLR and without, in turns. The guest need not get far,
/// so this runs on the machine's own KVM. With none, the time is that of the whole request, which is
/// refused right after the kernel has been loaded.
fn load_times(kernel: &Path, is_shuffled: bool) -> [u64; 2] {
    let world = fixtures::world();
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..2 * STARTS {
        let source = json!({"kernel_image_path": kernel, "boot_args": (["", "nokaslr"][turn % 2])});
        let socket = rekindle_e2e::Scratch::default();
        let (_vm, api) = Api::start(world.monitor_command(), &socket.path("api"));
        api.put("/boot-source", &source).done();
        let shuffle = json!({"shuffle_functions": is_shuffled && turn % 2 == 0}).to_string();
        api.send("PATCH", "/machine-config", &shuffle).response().done();
        let began = Instant::now();
        let response = api.start_instance().response();
        if !Path::new("/dev/kvm").exists() {
            times[turn % 2].push(began.elapsed().as_micros() as u64);
            response.refuses("cannot open /dev/kvm");
            continue;
        }
        response.done();
        let record = api.get("/rekindle/start");
        assert_eq!(record["boot"]["kaslr_us"].is_u64(), turn % 2 == 0, "{record}");
        times[turn % 2].push(record["phases_us"]["kernel"].as_u64().unwrap());
    }
    times.map(|mut times| *times.select_nth_unstable(STARTS / 2).1)
}

pub fn cold_boot(publisher: &Path) {
    let host = World::new();
    fs::copy(publisher.join("key.pub"), &host.public_key).unwrap();
    let host = World { repo: publisher.join("repo"), ..host };
    let server = host.serve();
    let run = host.host("run", "debian", &server.url).args(["--heal", "off"]);
    let run = run.flag("--cmdline", guest::ARGUMENTS).limit(guest::LIMIT);
    let began = Instant::now();
    let (mut vm, api) = Api::start(run, &host.path("api"));
    guest::wait_for_text(&mut vm, "login:");
    let boot = began.elapsed().as_secs_f64();
    let record: Value = api.get("/rekindle/start");
    println!("{}", json!([record["phases_us"]["recovery"].as_f64().unwrap() / 1e6, boot]));
}
