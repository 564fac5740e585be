//! What live patches cost: the pause for a kernel patch, and a patched server's throughput.

use std::fs;

use rekindle_e2e::lab::{self, Guest, Kernel, Lab};
use serde_json::{Value, json};

use crate::fixtures;
use crate::measure::time;
use crate::table::Table;

/// Makes this program measure in that lab, where KVM works, and print the figures.
const LAB_VARIABLE: &str = "REKINDLE_PATCH_LAB";
const PAUSES: usize = 31;
/// Short turns, so that the machine's drift falls on both sides alike; but long enough for the agent to look.
const TURNS: usize = 61;
const TURN_SECONDS: f64 = 2.0;
const STARTS_PER_TURN: usize = 10;

pub fn run() -> Table {
    if let Some(folder) = std::env::var_os(LAB_VARIABLE) {
        println!("{}", measure(&Lab(folder.into())));
        std::process::exit(0);
    }
    let scratch = fixtures::world();
    let lab = Lab(scratch.path("lab"));
    fs::create_dir(&lab.0).unwrap();
    lab.make_web_guest("debian", Kernel::Debian6_1, &[]);
    lab.publish_nginx_fix(&lab::nginx());
    lab.publish_libc_fixes();
    let reports = lab.publish_fixes(Kernel::Debian6_1, &[("large", lab::LARGE)]);
    assert!(reports[0]["code_bytes"].as_u64() >= Some(4096));
    let (figures, is_emulated) = lab::with_kvm(&lab, LAB_VARIABLE, "patch");
    let [bare, patch, plain, share, start, ratio] =
        serde_json::from_value::<[f64; 6]>(figures).unwrap();

    let mut table = Table::default();
    let label = if is_emulated { ", under emulation" } else { "" };
    table.row(
        &format!("Pause for a 4 KB kernel patch{label}"),
        format!("{patch:.0} µs, {:.2}×", patch / bare),
        format!("{bare:.0} µs to pause and resume"),
        "≤ 1.5×",
        patch <= 1.5 * bare,
    );
    table.row(
        &format!("Throughput of a patched nginx{label}"),
        format!("{:.1}%", 100.0 * share),
        format!("{plain:.0} requests/s unpatched"),
        "≥ 97%",
        share >= 0.97,
    );
    table.row(
        &format!("Start of a process whose C library is patched{label}"),
        format!("{ratio:.2}×"),
        format!("{} unpatched", time(start)),
        "≤ 1.1×",
        ratio <= 1.1,
    );
    table
}

fn median(mut values: Vec<f64>) -> f64 {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

fn measure(lab: &Lab) -> Value {
    let host = lab.world();
    let (_daemon, _) = host.daemon(&host.repo);
    let mut guest = Guest::launch(&host, "vm");
    let metrics = host.path("metrics");
    guest.put("/metrics", json!({"metrics_path": metrics}));
    guest.put("/rekindle/patching", json!({}));
    guest.boot(Guest::source(lab, "debian", ""), 2, false);
    guest.run("insmod /rekindle.ko");

    // Both are timed by the monitor, with both vCPUs busy. The VM has no device to pause.
    guest.start_probes("kernel");
    let pauses = (0..PAUSES).map(|_| {
        guest.await_probes("000");
        guest.vm.set_state("Paused").done();
        guest.vm.set_state("Resumed").done();
        guest.put("/actions", json!({"action_type": "FlushMetrics"}));
        let lines = fs::read_to_string(&metrics).unwrap();
        let last = lines.lines().rev().find_map(|line| serde_json::from_str::<Value>(line).ok());
        let took = |name: &str| last.as_ref().unwrap()["latencies_us"][name].as_f64().unwrap();
        let patch = guest.patch("apply", "large")["pause_us"].as_f64().unwrap();
        guest.await_probes("100");
        guest.patch("revert", "large");
        (took("vmm_pause_vm") + took("vmm_resume_vm"), patch)
    });
    let (bare, patch) = pauses.unzip();
    guest.run("killall probe");

    // With no patch the agent sleeps, so its looking for new processes counts against the patch.
    guest.start_agent();
    guest.start_nginx();
    let (plain, shares) = with_and_without(&mut guest, "nginx-fix", |guest, is_patched| {
        let said = guest.run(&format!("probe nginx; probe nginx rate {TURN_SECONDS}"));
        let expected = if is_patched { "001" } else { "000" };
        said.strip_prefix(expected).expect(&said).trim().parse().unwrap()
    });
    let (start, ratios) = with_and_without(&mut guest, "libc-fix", |guest, is_patched| {
        let said = guest.run(&format!("libc-user; probe starts libc-user {STARTS_PER_TURN}"));
        assert_eq!(said.starts_with('!'), is_patched, "{said}");
        said.lines().last().unwrap().parse().unwrap()
    });
    json!([bare, patch, plain, shares, start, ratios].map(median))
}

/// The figures without the patch, and the ratio of each with it to its two neighbours.
fn with_and_without(
    guest: &mut Guest,
    patch: &str,
    figure: impl Fn(&mut Guest, bool) -> f64,
) -> (Vec<f64>, Vec<f64>) {
    let mut before = figure(guest, false);
    let turns = (0..TURNS).map(|_| {
        guest.patch("apply", patch);
        let patched = figure(guest, true);
        guest.patch("revert", patch);
        let after = figure(guest, false);
        (after, 2.0 * patched / (std::mem::replace(&mut before, after) + after))
    });
    turns.unzip()
}
