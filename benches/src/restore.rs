//! From a snapshot to its guest's first answer: published, beside a download; and from plain files,
//! beside stock Firecracker.

use std::path::{Path, PathBuf};
use std::time::Instant;

use rekindle_e2e::function::{self, Vm};
use rekindle_e2e::{Link, Proxy, World, binary, suite};
use serde_json::{Value, json};

use crate::checkpoint::{ARCHIVE, download};
use crate::fixtures;
use crate::measure::{Samples, in_turns, long_rounds, remove, time};
use crate::table::{Goal, Table};

/// Makes this program take one of its steps in that folder, where KVM works.
pub const STEP_VARIABLE: &str = "REKINDLE_RESTORE";
const LINKS: [(Link, &str); 2] = [(Link::SLOW, "100 Mbit/s"), (Link::FAST, "1 Gbit/s")];
const LOADS: usize = 15;

pub fn run() -> Table {
    let mut table = Table::default();
    let world = fixtures::function_world();
    let step = |name| {
        let said = suite::run_again_with_kvm(&[name], STEP_VARIABLE, world.scratch.root());
        let said = said.unwrap_or_else(|said| panic!("{said}"));
        let figures =
            said.lines().find_map(|line| serde_json::from_str::<Vec<Vec<f64>>>(line).ok());
        let label = if said.contains("under emulation") { ", under emulation" } else { "" };
        (Vec::from_iter(figures.expect(&said).into_iter().map(Samples)), label)
    };

    let (local, label) = step("take");
    function::forget_processor_rate(&world.path("state"));
    let publish = || {
        world
            .publish_command(world.path("state"), "warm")
            .flag("--memory", world.path("state.memory"))
            .arg("--plaintext")
    };
    publish().ok();
    step("record");
    publish().flag("--profile", world.path("profile")).ok();
    let pack =
        world.command("tar").args(["--sparse", "--zstd", "-cf"]).arg(world.repo.join(ARCHIVE));
    pack.args(["state", "state.memory", "state.root.overlay"]).ok();
    let (fetched, _) = step("fetch");
    for ((_, link), figures) in LINKS.iter().zip(fetched.chunks(4)) {
        let [our_time, peer_time, our_bytes, peer_bytes] = figures else { unreachable!() };
        let case = format!("Bytes to the first answer, {link}");
        let mb = |bytes| format!("{:.2} MB", bytes / 1e6);
        table.compare(&case, our_bytes, ("a download", peer_bytes), mb, Goal::AtMost(0.2));
        let beside = format!(
            "{:.2}× a download ({})",
            our_time.median() / peer_time.median(),
            peer_time.show(time)
        );
        table.report(
            &format!("Time to the first answer, {link}{label}"),
            our_time.show(time),
            beside,
        );
    }
    let case = format!("Time to the first answer, from plain files{label}");
    match &local[..] {
        [ours, stock] => {
            table.compare(&case, ours, ("Firecracker", stock), time, Goal::AtMost(1.0))
        }
        _ => table.report(
            &case,
            "left out: FIRECRACKER_BIN names no stock Firecracker".into(),
            String::new(),
        ),
    }
    table
}

pub fn step(folder: &Path) {
    let host =
        World { repo: folder.join("repo"), public_key: folder.join("key.pub"), ..World::new() };
    let samples = match std::env::args().nth(1).as_deref() {
        Some("take") => take(&host, folder),
        Some("record") => record(&host, folder),
        _ => LINKS.iter().flat_map(|&(link, _)| fetch(&host, link)).collect(),
    };
    println!("{}", json!(Vec::from_iter(samples.into_iter().map(|samples| samples.0))));
}

fn launch(host: &World, program: &Path) -> Vm {
    remove(&host.path("vm"));
    let monitor =
        host.command(program).env("REKINDLE_DAEMON_SOCKET", host.state.join("daemon.sock"));
    Vm::launch(monitor, host.path("vm"))
}

/// Takes the snapshot that is to be published. Then times each monitor on one of its own.
fn take(host: &World, folder: &Path) -> Vec<Samples> {
    let save = |program: &Path, root: Value, state: &Path| {
        let mut vm = launch(host, program);
        vm.boot(&folder.join("kernel"), root, 1, false);
        vm.save("Full", state).done();
    };
    let ours = binary("rekindle-vmm");
    let _daemon = host.daemon(&host.repo);
    save(
        &ours,
        json!({"image": {"name": "root", "ephemeral": true, "heal": "off"}}),
        &folder.join("state"),
    );
    let Some(stock) = std::env::var_os("FIRECRACKER_BIN").filter(|path| !path.is_empty()) else {
        return Vec::new();
    };
    let programs = [ours, PathBuf::from(stock)];
    let states = [host.path("ours"), host.path("stock")];
    for (program, state) in programs.iter().zip(&states) {
        save(program, json!({"path_on_host": folder.join("root"), "is_read_only": true}), state);
    }
    let samples = in_turns::<2>(LOADS, |who| {
        let vm = launch(host, &programs[who]);
        let began = Instant::now();
        vm.load(&states[who], Value::Null).done();
        assert_eq!(vm.hello().0, 2);
        began.elapsed().as_secs_f64()
    });
    samples.into()
}

fn load_published(vm: &Vm, image: Value) {
    let body = json!({"image": image, "vsock_override": {"uds_path": "vsock"}, "resume_vm": true});
    vm.api.put("/snapshot/load", &body).done();
}

/// Lists the pages that one resume touches, for the release's profile.
fn record(host: &World, folder: &Path) -> Vec<Samples> {
    let _daemon = host.daemon(&host.repo);
    let vm = launch(host, &binary("rekindle-vmm"));
    load_published(
        &vm,
        json!({"name": "warm", "heal": "off", "record_profile": folder.join("profile")}),
    );
    assert_eq!(vm.hello().0, 2);
    Vec::new()
}

/// Seconds, ours and the download's, and then bytes. Each starts on an empty host, with the healer off.
fn fetch(host: &World, link: Link) -> Vec<Samples> {
    let server = host.serve();
    let proxy = Proxy::start(&server.url);
    proxy.shape(Some(link));
    let mut bytes = [Samples::default(), Samples::default()];
    let times = in_turns::<2>(long_rounds(), |who| {
        remove(&host.state);
        let _daemon = host.daemon(&proxy.url);
        let vm = launch(host, &binary("rekindle-vmm"));
        proxy.take_traffic();
        let began = Instant::now();
        if who == 0 {
            load_published(&vm, json!({"name": "warm", "heal": "off"}));
        } else {
            download(host, &format!("{}/{ARCHIVE}", proxy.url), &vm.folder);
            vm.load(&vm.folder.join("state"), Value::Null).done();
        }
        assert_eq!(vm.hello().0, 2);
        bytes[who].0.push(proxy.traffic().bytes() as f64);
        began.elapsed().as_secs_f64()
    });
    times.into_iter().chain(bytes).collect()
}
