//! What KASLR adds to a start, and the recovery VM's share of a cold boot.

use std::fs;
use std::process::Command;
use std::time::Instant;

use rekindle_e2e::{Api, World, guest, project_root};
use serde_json::{Value, json};

use crate::table::Table;

const STARTS: usize = 101;
const MAX_ADDED_US: u64 = 2000;
/// Makes this program boot the repository in that folder, where KVM works, and print the times.
pub const COLD_BOOT_VARIABLE: &str = "REKINDLE_COLD_BOOT";

pub fn run() -> Table {
    let mut table = Table::default();
    for (kernel, label, has_goal) in
        [("small-vmlinux", "small", true), ("vmlinux", "Debian's", false)]
    {
        let [with, without] = load_times(kernel);
        let added = with.saturating_sub(without);
        let ms = |us: u64| format!("{:.2} ms", us as f64 / 1000.0);
        let case = format!("KASLR, {label} kernel");
        let (ours, beside) =
            (format!("+{}", ms(added)), format!("{} to load it without", ms(without)));
        match has_goal {
            true => table.row(&case, ours, beside, "≤ 2 ms", added <= MAX_ADDED_US),
            false => table.report(&case, ours, beside),
        }
    }

    let publisher = crate::world();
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

/// Median microseconds to load a kernel with KASLR and without, in turns. The guest need not get far,
/// so this runs on the machine's own KVM.
fn load_times(kernel: &str) -> [u64; 2] {
    let (world, kernel) = (crate::world(), guest::file(kernel));
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..2 * STARTS {
        let source = json!({"kernel_image_path": kernel, "boot_args": (["", "nokaslr"][turn % 2])});
        let socket = rekindle_e2e::Scratch::default();
        let (_vm, api) = Api::start(world.monitor_command(), &socket.path("api"));
        api.put("/boot-source", &source).done();
        api.start_instance().response().done();
        let record = api.get("/rekindle/start");
        assert_eq!(record["boot"]["kaslr_us"].is_u64(), turn % 2 == 0, "{record}");
        times[turn % 2].push(record["phases_us"]["kernel"].as_u64().unwrap());
    }
    times.map(|mut times| *times.select_nth_unstable(STARTS / 2).1)
}

pub fn cold_boot(publisher: &std::path::Path) {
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
