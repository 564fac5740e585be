//! The monitor beside stock Firecracker: the time to its API, the time to a guest's init, and memory.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use rekindle_e2e::{KIB, MIB, World, binary, guest, project_root};
use serde_json::json;

use crate::large::make_disk;
use crate::measure::{Samples, in_turns, mib, remove, time};
use crate::table::{Goal, Table};

/// Makes this program boot guests from that kernel and disk, where KVM works, and print the figures.
pub const GUESTS_VARIABLE: &str = "REKINDLE_BENCH_GUESTS";
const PEER_VARIABLE: &str = "FIRECRACKER_BIN";
const GUEST_MIB: u64 = 128;
const STARTS: usize = 201;
const BOOTS: usize = 9;

/// Ends with the value, however the benchmark does.
struct Monitor(Child);

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn run() -> Table {
    let mut table = Table::default();
    if std::env::var_os(PEER_VARIABLE).is_none_or(|path| path.is_empty()) {
        let why = format!("left out: {PEER_VARIABLE} names no stock Firecracker");
        table.report("The monitor", why, String::new());
        return table;
    }
    let world = World::new();
    let programs = programs(&world);
    let socket = world.path("api");
    let [ours, stock] = in_turns(STARTS, |who| time_to_api(&programs[who], &socket));
    let case = "Process start to API ready";
    table.compare(case, &ours, ("Firecracker", &stock), time, Goal::AtMost(1.0));

    let files = json!([guest::file("small-vmlinux"), make_disk(&["tiny"]).join("disk")]);
    let mut command = Command::new(project_root().join("scripts/with-kvm"));
    command.arg(std::env::current_exe().unwrap()).env(GUESTS_VARIABLE, files.to_string());
    let output = command.output().unwrap();
    let [said, notes] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let figures =
        said.lines().find_map(|line| serde_json::from_str::<[[Vec<f64>; 3]; 3]>(line).ok());
    let [times, memory, private] = figures
        .unwrap_or_else(|| panic!("no figures in {said}{notes}"))
        .map(|all| all.map(Samples));

    let is_emulated = notes.contains("under emulation");
    let label = if is_emulated { ", under emulation" } else { "" };
    // Emulated times mean something only as ratios.
    let unit = |seconds| match is_emulated {
        true => format!("{:.2}", seconds / times[1].median()),
        false => time(seconds),
    };
    for (who, drive, most) in [(0, "plain", 1.0), (2, "verified", 1.05)] {
        let case = format!("Start to guest init, {drive} drive{label}");
        table.compare(&case, &times[who], ("Firecracker", &times[1]), unit, Goal::AtMost(most));
    }
    let stock = &memory[1];
    let most = 1.0 + (3 * MIB) as f64 / stock.median();
    for (who, drive, most) in [(0, "plain", 1.0), (2, "verified", most)] {
        let case = format!("Memory outside guest RAM, {drive} drive{label}");
        table.compare(&case, &memory[who], ("Firecracker", stock), mib, Goal::AtMost(most));
        let beside = format!("Firecracker ({})", private[1].show(mib));
        table.report("Of that, pages that no monitors share", private[who].show(mib), beside);
    }
    table
}

/// Ours and the peer, copied so that both start from the same file system.
fn programs(world: &World) -> [PathBuf; 2] {
    let peer = PathBuf::from(std::env::var_os(PEER_VARIABLE).unwrap());
    [(binary("rekindle-vmm"), "ours"), (peer, "stock")].map(|(program, name)| {
        fs::copy(program, world.path(name)).unwrap();
        world.path(name)
    })
}

fn start(program: &Path, socket: &Path, more: &[&Path]) -> Monitor {
    let mut command = Command::new(program);
    command.arg("--api-sock").arg(socket).args(more);
    Monitor(
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap(),
    )
}

/// Until the first answer.
fn time_to_api(program: &Path, socket: &Path) -> f64 {
    remove(socket);
    let began = Instant::now();
    let _monitor = start(program, socket, &[]);
    let mut api = loop {
        assert!(began.elapsed().as_secs() < 60, "{program:?} does not listen");
        match UnixStream::connect(socket) {
            Ok(api) => break api,
            Err(_) => std::thread::yield_now(),
        }
    };
    let mut status = [0; 12];
    api.write_all(b"GET / HTTP/1.1\r\n\r\n").and_then(|()| api.read_exact(&mut status)).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    began.elapsed().as_secs_f64()
}

/// The contestants are ours with a plain drive, the peer, and ours with a verified drive.
pub fn boot_guests(files: &str) {
    let world = World::new();
    let [kernel, disk] = ["kernel", "disk"].map(|name| world.path(name));
    for (from, to) in
        serde_json::from_str::<[PathBuf; 2]>(files).unwrap().iter().zip([&kernel, &disk])
    {
        fs::copy(from, to).unwrap();
    }
    world.publish_command(&disk, "tiny").limit(guest::LIMIT).ok();
    world.host("heal", "tiny", &world.repo).limit(guest::LIMIT).ok();
    let (_daemon, daemon_socket) = world.daemon(&world.repo);
    let programs = programs(&world);
    let socket = world.path("api");
    let config = world.path("config");
    let mut memory = [(); 3].map(|()| Vec::new());
    let mut private = memory.clone();
    let times: [Samples; 3] = in_turns(BOOTS, |who| {
        let mut drive = json!({"drive_id": "root", "is_root_device": true, "is_read_only": true});
        let mut flags = vec![Path::new("--config-file"), &config];
        if who == 2 {
            drive["image"] = json!({"name": "tiny"});
            flags.extend([Path::new("--daemon-socket"), &daemon_socket]);
        } else {
            drive["path_on_host"] = json!(disk);
        }
        let source = json!({"kernel_image_path": kernel, "boot_args": "console=ttyS0 quiet reboot=k panic=-1 init=/init"});
        let machine = json!({"vcpu_count": 1, "mem_size_mib": GUEST_MIB});
        let all = json!({"boot-source": source, "drives": [drive], "machine-config": machine});
        fs::write(&config, all.to_string()).unwrap();
        remove(&socket);
        let began = Instant::now();
        let mut monitor = start(&programs[who % 2], &socket, &flags);
        let mut lines =
            BufReader::new(monitor.0.stdout.as_mut().unwrap()).lines().map_while(Result::ok);
        assert!(
            lines.any(|line| line.contains("init is running")),
            "contestant {who} did not boot"
        );
        let took = began.elapsed().as_secs_f64();
        let maps = fs::read_to_string(format!("/proc/{}/smaps", monitor.0.id())).unwrap();
        memory[who].push(outside_ram(&maps, "Rss:") as f64);
        private[who].push(outside_ram(&maps, "Anonymous:") as f64);
        took
    });
    println!("{}", json!([times.map(|samples| samples.0), memory, private]));
}

/// The sum of a field of `smaps` over every mapping but the guest's RAM, which is the only one of its
/// size with pages in it.
fn outside_ram(maps: &str, name: &'static str) -> u64 {
    let field = |name: &'static str| {
        let values =
            maps.lines().filter_map(move |line| line.strip_prefix(name)?.strip_suffix("kB"));
        values.map(|value| value.trim().parse::<u64>().unwrap() * KIB)
    };
    let (ram, others): (Vec<_>, Vec<_>) = field("Size:")
        .zip(field(name))
        .partition(|&(size, rss)| size >= GUEST_MIB * MIB && rss > 0);
    assert_eq!(ram.len(), 1, "{maps}");
    others.iter().map(|(_, resident)| resident).sum()
}
