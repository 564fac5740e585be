//! Checkpoints and forks of a Debian guest with a Python server, beside Firecracker's snapshots of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use rekindle_e2e::function::{self, MEMORY_MIB, Vm};
use rekindle_e2e::lab::{self, Lab};
use rekindle_e2e::{Cmd, Link, MIB, Proxy, World, binary, guest};
use serde_json::{Value, json};

use crate::fixtures;
use crate::measure::{Samples, TIME_LIMIT, in_turns, long_rounds, megabytes, mib, remove, time};
use crate::table::{Goal, Table};

/// Makes this program measure with the files in that folder, where KVM works, and print the figures.
const LAB_VARIABLE: &str = "REKINDLE_CHECKPOINT_LAB";
const ROUNDS: usize = 5;
const WRITTEN_MIB: u64 = 4;
/// Where `rekindle serve` hands it out.
pub const ARCHIVE: &str =
    "warm/packs/0000000000000000000000000000000000000000000000000000000000000000";

pub fn run() -> Table {
    if let Some(folder) = std::env::var_os(LAB_VARIABLE) {
        println!("{}", measure(&Lab(folder.into())));
        std::process::exit(0);
    }
    let publisher = fixtures::world();
    function::make_root(&publisher.path("root"));
    publisher.publish_command(publisher.path("root"), "root").limit(TIME_LIMIT).ok();
    for (file, name) in [("small-vmlinux", "kernel"), ("agent", "agent.cpio")] {
        fs::copy(guest::file(file), publisher.path(name)).unwrap();
    }
    let (figures, is_emulated) =
        lab::with_kvm(&Lab(publisher.scratch.root().into()), LAB_VARIABLE, "checkpoint");
    let label = if is_emulated { ", under emulation" } else { "" };
    let of = |name: &str| Samples(serde_json::from_value(figures[name].clone()).unwrap());
    let peer = figures["peer"].as_str().unwrap();

    let mut table = Table::default();
    let case =
        format!("Repository bytes of a checkpoint, after {WRITTEN_MIB} MiB of noise to a file");
    let changed = ("the pages and blocks that changed", &of("changed"));
    table.compare(&case, &of("added"), changed, mib, Goal::AtMost(1.2));
    let idle = of("idle");
    let is_met = idle.median() < (2 * MIB) as f64;
    let case = "A second checkpoint of an idle guest";
    table.row(case, idle.show(megabytes), String::new(), "< 2 MiB", is_met);
    let diff = (&*format!("a diff snapshot of {peer}"), &of("peer pause"));
    table.compare(
        &format!("The guest's pause{label}"),
        &of("pause"),
        diff,
        time,
        Goal::AtMost(1.0),
    );
    let case = format!("The pause for its first checkpoint{label}");
    table.report(&case, of("first pause").show(time), String::new());
    let download = format!("a download of {peer}'s files");
    let case = format!("Resume on an empty host, 100 Mbit/s{label}");
    table.compare(&case, &of("resume"), (&download, &of("peer resume")), time, Goal::AtMost(0.25));
    let beside = format!("{download} ({})", of("peer fetched").show(megabytes));
    table.report("Bytes fetched for that", of("fetched").show(megabytes), beside);
    table.report(
        &format!("A whole `checkpoint`{label}"),
        of("checkpoint").show(time),
        String::new(),
    );
    table.report(
        &format!("`fork`, to a copy that runs{label}"),
        of("fork").show(time),
        String::new(),
    );
    table
}

struct Site {
    host: World,
    /// Stock Firecracker if there is one, and else our own monitor.
    peer: PathBuf,
    figures: Value,
}

fn measure(lab: &Lab) -> Value {
    let host = World::new();
    // Reading the lab may be slow.
    let files = ["repo", "key", "key.pub", "kernel", "agent.cpio", "root"].map(|it| lab.path(it));
    let programs = ["rekindle", "rekindle-vmm"].map(binary);
    let copy = host.command("cp").args(["-r", "--sparse=always"]).args(files).args(programs);
    copy.arg(".").limit(TIME_LIMIT).ok();
    let stock = std::env::var_os("FIRECRACKER_BIN").filter(|path| !path.is_empty());
    let name = if stock.is_some() { "Firecracker" } else { "rekindle-vmm" };
    let peer = host.path("peer");
    fs::copy(stock.map_or_else(|| binary("rekindle-vmm"), Into::into), &peer).unwrap();
    let mut site = Site { host, peer, figures: json!({ "peer": name }) };
    site.take_snapshots();
    site.take_checkpoints();
    site.resume();
    site.figures
}

/// `ask` has the guest run a line.
fn work(ask: impl Fn(&str) -> String, round: usize) {
    let script = format!("head -c {WRITTEN_MIB}M /dev/urandom >/srv/file-{round}; sync");
    assert_eq!(ask(&script), "");
}

impl Site {
    fn note(&mut self, name: &str, figure: f64) {
        let mut all = self.figures[name].as_array().cloned().unwrap_or_default();
        all.push(figure.into());
        self.figures[name] = all.into();
    }

    fn rekindle(&self, words: &str) -> Cmd {
        let command = self.host.command(self.host.path("rekindle")).args(words.split(' '));
        command.env("REKINDLE_GUEST_DIR", self.host.path("")).limit(TIME_LIMIT)
    }

    fn launch_peer(&self) -> Vm {
        remove(&self.host.path("vm"));
        Vm::launch(self.host.command(&self.peer), self.host.path("vm"))
    }

    /// A full one for the archive, and then diffs. Their pauses are those that the monitor reports.
    fn take_snapshots(&mut self) {
        let mut vm = self.launch_peer();
        let metrics = self.host.path("metrics");
        fs::write(&metrics, "").unwrap();
        vm.api.put("/metrics", &json!({ "metrics_path": metrics })).done();
        fs::rename(self.host.path("root"), vm.folder.join("root")).unwrap();
        let root =
            json!({"path_on_host": "root", "is_read_only": false, "cache_type": "Writeback"});
        vm.tracks_dirty_pages = true;
        vm.boot(&self.host.path("kernel"), root, 1, false);
        vm.save("Full", &vm.folder.join("state")).done();
        fs::create_dir_all(self.host.repo.join(ARCHIVE).parent().unwrap()).unwrap();
        let tar =
            self.host.command("tar").current_dir(&vm.folder).args(["--sparse", "--zstd", "-cf"]);
        let tar = tar.arg(self.host.repo.join(ARCHIVE)).args(["state", "state.memory", "root"]);
        tar.limit(TIME_LIMIT).ok();
        vm.set_state("Resumed").done();
        for round in 0..ROUNDS {
            work(|line| vm.ask(line), round);
            vm.save("Diff", &vm.folder.join("diff")).done();
            vm.set_state("Resumed").done();
            remove(&vm.folder.join("diff.memory"));
            vm.api.put("/actions", &json!({"action_type": "FlushMetrics"})).done();
            let lines = fs::read_to_string(&metrics).unwrap();
            let last: Value = serde_json::from_str(lines.lines().last().unwrap()).unwrap();
            let steps = ["vmm_pause_vm", "vmm_diff_create_snapshot", "vmm_resume_vm"];
            let micros = steps.map(|step| last["latencies_us"][step].as_f64().unwrap());
            self.note("peer pause", micros.iter().sum::<f64>() / 1e6);
        }
    }

    fn take_checkpoints(&mut self) {
        let host = "--state-dir state --origin repo --trust key.pub";
        let run = format!("run root -d --name vm --memory {MEMORY_MIB} {host} --heal off");
        self.rekindle(&run).args(["--", "python3", "/function.py"]).ok();
        let logs = "logs vm -f --state-dir state";
        self.rekindle(logs).spawn().wait_for_line("the server is ready");
        let vsock = self.vsock("state");
        assert!(function::ask(&vsock, "hello").starts_with("1 "));
        let checkpoint = |site: &Self| {
            let words = "checkpoint vm --name warm --key key --repo repo --plaintext --json";
            let report = site.rekindle(words).args(["--state-dir", "state"]).ok().json();
            assert_eq!(report["warnings"], json!([]));
            move |field: &str| report[field].as_f64().unwrap()
        };
        let first = checkpoint(self);
        self.note("first pause", first("pause_us") / 1e6);
        for round in 0..ROUNDS {
            let idle = checkpoint(self);
            self.note("idle", idle("added_bytes"));
            work(|line| function::ask(&vsock, line), round);
            let began = Instant::now();
            let report = checkpoint(self);
            self.note("checkpoint", began.elapsed().as_secs_f64());
            self.note("added", report("added_bytes"));
            self.note("changed", report("changed_bytes"));
            self.note("pause", report("pause_us") / 1e6);
        }
        for _ in 0..long_rounds() {
            let began = Instant::now();
            self.rekindle("fork vm --name copy --state-dir state").ok();
            self.note("fork", began.elapsed().as_secs_f64());
            self.rekindle("stop -t 0 copy --state-dir state").ok();
        }
        self.rekindle("stop -t 0 vm --state-dir state").ok();
    }

    fn vsock(&self, state: &str) -> PathBuf {
        let uid = rustix::process::geteuid().as_raw();
        self.host.path(state).join(format!("sandboxes-{uid}/vms/vm/sockets/vsock"))
    }

    /// From an empty host to the server's answer.
    fn resume(&mut self) {
        let server = self.host.serve();
        let proxy = Proxy::start(&server.url);
        proxy.shape(Some(Link::SLOW));
        in_turns::<2>(long_rounds(), |who| {
            remove(&self.host.path("empty"));
            let vm = self.launch_peer();
            proxy.take_traffic();
            let began = Instant::now();
            let answer = if who == 0 {
                let run = "run warm:1 -d --name vm --heal off --state-dir empty --trust key.pub";
                self.rekindle(run).flag("--origin", &proxy.url).ok();
                function::ask(&self.vsock("empty"), "hello")
            } else {
                download(&self.host, &format!("{}/{ARCHIVE}", proxy.url), &vm.folder);
                vm.load(&vm.folder.join("state"), Value::Null).done();
                vm.ask("hello")
            };
            assert!(answer.starts_with("2 "), "{answer}");
            let prefix = ["", "peer "][who];
            self.note(&format!("{prefix}resume"), began.elapsed().as_secs_f64());
            self.note(&format!("{prefix}fetched"), proxy.traffic().bytes() as f64);
            if who == 0 {
                self.rekindle("stop -t 0 vm --state-dir empty").ok();
            }
            0.0
        });
    }
}

/// Unpacks a sparse zstd tar as it arrives.
pub fn download(host: &World, url: &str, folder: &Path) {
    let script = r#"curl -fsS "$0" | tar --zstd -x"#;
    let bash = host.command("bash").args(["-o", "pipefail", "-c", script]).current_dir(folder);
    bash.arg(url).limit(TIME_LIMIT).ok();
}
