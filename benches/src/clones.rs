//! The host's memory for twenty clones of a published snapshot, beside stock Firecracker's clones of
//! plain files. Without Firecracker, `rekindle-vmm` maps such files in its place.

use std::path::{Path, PathBuf};

use rekindle_e2e::function::{self, Vm};
use rekindle_e2e::pool::{figure, held_by};
use rekindle_e2e::{Process, World, binary, guest, suite};
use serde_json::{Value, json};

use crate::fixtures;
use crate::measure::{Samples, mib, remove};
use crate::table::{Goal, Table};

/// Makes this program take one of its steps in that folder, where KVM works.
pub const STEP_VARIABLE: &str = "REKINDLE_CLONES";
const CLONES: usize = 20;
/// With how many clones resume at once.
const ORDERS: [(&str, usize); 2] = [("one after another", 1), ("all at once", CLONES)];

pub fn run() -> Table {
    let mut table = Table::default();
    let world = fixtures::function_world();
    let step = |name| {
        let said = suite::run_again_with_kvm(&[name], STEP_VARIABLE, world.scratch.root());
        let said = said.unwrap_or_else(|said| panic!("{said}"));
        said.lines().find_map(|line| serde_json::from_str::<Vec<u64>>(line).ok()).expect(&said)
    };
    step("take");
    function::forget_processor_rate(&world.path("state"));
    let publish = world.publish_command(world.path("state"), "warm").arg("--plaintext");
    publish.flag("--memory", world.path("state.memory")).ok();
    let ours = step("ours");
    let plain = step("plain");
    let name =
        if stock_program().is_some() { "Firecracker" } else { "rekindle-vmm on plain files" };
    for (at, (order, _)) in ORDERS.iter().enumerate() {
        let case = format!("Host memory of {CLONES} clones that resume {order}");
        let [ours, peer] = [ours[at], plain[at]].map(Samples::exact);
        table.compare(&case, &ours, (name, &peer), mib, Goal::AtMost(1.1));
    }
    table
}

fn stock_program() -> Option<PathBuf> {
    std::env::var_os("FIRECRACKER_BIN").filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub fn step(folder: &Path) {
    let host =
        World { repo: folder.join("repo"), public_key: folder.join("key.pub"), ..World::new() };
    let save = |program: &Path, root: Value, state: &Path| {
        let mut vm = launch(&host, program, 0);
        vm.boot(&folder.join("kernel"), root, 1, false);
        vm.save("Full", state).done();
    };
    let ours = binary("rekindle-vmm");
    let figures = match std::env::args().nth(1).as_deref() {
        Some("take") => {
            let _daemon = host.daemon(&host.repo);
            let root = json!({"image": {"name": "root", "ephemeral": true, "heal": "off"}});
            save(&ours, root, &folder.join("state"));
            Vec::new()
        }
        Some("ours") => {
            // The peer has its files too.
            host.host("heal", "warm", &host.repo).limit(guest::LIMIT).ok();
            let body = json!({
                "image": {"name": "warm", "heal": "off"},
                "vsock_override": {"uds_path": "vsock"},
            });
            let measure = |(_, at_once)| {
                let (daemon, _) = host.daemon(&host.repo);
                let clones = resume(&host, &ours, at_once, &body);
                let processes = clones.iter().map(|vm| &vm.process).chain([&daemon]);
                // The pool counts as a whole, mapped or not.
                let own = |it: &Process| memory_of(it) - figure(it, "smaps_rollup", "Pss_Shmem");
                processes.map(own).sum::<u64>() + held_by(&daemon)
            };
            ORDERS.map(measure).into()
        }
        _ => {
            let stock = stock_program().unwrap_or(ours);
            let state = host.path("stock");
            save(
                &stock,
                json!({"path_on_host": folder.join("root"), "is_read_only": true}),
                &state,
            );
            let memory = json!({"backend_type": "File", "backend_path": host.path("stock.memory")});
            let body = json!({"snapshot_path": state, "mem_backend": memory});
            let measure = |(_, at_once)| {
                resume(&host, &stock, at_once, &body).iter().map(|vm| memory_of(&vm.process)).sum()
            };
            ORDERS.map(measure).into()
        }
    };
    println!("{}", json!(figures));
}

fn launch(host: &World, program: &Path, number: usize) -> Vm {
    let folder = host.path(&format!("vm-{number}"));
    remove(&folder);
    let socket = host.state.join("daemon.sock");
    Vm::launch(host.command(program).env("REKINDLE_DAEMON_SOCKET", socket), folder)
}

/// Each clone answers one request, and is paused again.
fn resume(host: &World, program: &Path, at_once: usize, body: &Value) -> Vec<Vm> {
    let clones = Vec::from_iter((0..CLONES).map(|number| launch(host, program, number)));
    for group in clones.chunks(at_once) {
        group.iter().for_each(|vm| vm.api.put("/snapshot/load", body).done());
        std::thread::scope(|scope| {
            for vm in group {
                scope.spawn(|| {
                    vm.set_state("Resumed").done();
                    assert_eq!(vm.hello().0, 2);
                    vm.set_state("Paused").done();
                });
            }
        });
    }
    clones
}

/// Its share of all that it maps, and its page tables.
fn memory_of(process: &Process) -> u64 {
    let [share, anonymous, tables] =
        [("smaps_rollup", "Pss"), ("smaps_rollup", "Pss_Anon"), ("status", "VmPTE")]
            .map(|(file, field)| figure(process, file, field));
    eprintln!("  {share} bytes, {anonymous} of them anonymous, and {tables} of page tables");
    share + tables
}
