//! Programs that start a monitor: a client library, the jailer and `rekindle run`. And stock
//! Firecracker as a client of `rekindle blk`.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use rekindle_e2e::{binary, guest, image, project_root};
use serde_json::json;

use crate::fixture::{self, Fixture, stock_firecracker};
use crate::vm::{ARGUMENTS, AWAIT_KEYBOARD, Vm, sha256sum};

const READ_ROOT: &str = "sha256sum </dev/vda";

/// The guest reads the whole of a damaged `disk`, which no healer looks at. Its reads mend it.
fn boot_and_read(fixture: &Fixture, mut vm: Vm, disk: &Path) {
    let is_damaged = || image::differences(disk, &fixture.path("root")).contains(&0);
    assert!(is_damaged());
    vm.boot();
    assert_eq!(vm.run(READ_ROOT), sha256sum(&fixture.path("root")));
    vm.await_that("the repair", |_| !is_damaged());
    vm.stop();
}

pub fn fctools_runs_a_vm_on_a_damaged_disk(fixture: &Fixture) {
    let host = fixture.host();
    let (_daemon, socket) = host.daemon(&host.repo);
    fixture.damaged_root(&host.path("disk"));
    fs::write(host.path("root.rekindle"), "name = 'root'\ndisk = 'disk'\nheal = 'off'").unwrap();
    let client = host.command(project_root().join("target/tools/fctools/debug/fctools-client"));
    let paths = [
        binary("rekindle-vmm"),
        host.path("api.sock"),
        fixture.path("kernel"),
        host.path("root.rekindle"),
    ];
    let client = client.args(paths).args([ARGUMENTS, &format!("{READ_ROOT}; {AWAIT_KEYBOARD}")]);
    let output = client.env("REKINDLE_DAEMON_SOCKET", socket).limit(guest::LIMIT / 2).ok();
    let sum = sha256sum(&fixture.path("root"));
    for line in [
        "version: 1.16.1",
        "memory: 96",
        "paused: true",
        "resumed: true",
        &sum,
        "stopped well: true",
    ] {
        assert!(output.stdout.contains(line), "no {line} from {output}");
    }
    assert!(!image::differences(&host.path("disk"), &fixture.path("root")).contains(&0));
}

pub fn stock_firecracker_boots_a_damaged_disk_through_blk(fixture: &Fixture) {
    let host = fixture.host();
    fixture.damaged_root(&host.path("disk"));
    let blk =
        host.host("blk", "root", &host.repo).args(["--read-only", "--heal=off", "--disk=disk"]);
    let mut blk = blk.flag("--socket", "blk.sock").spawn();
    blk.wait_for_line("listening on ");
    let stock = host.command(stock_firecracker().unwrap()).args([
        "--api-sock",
        "api.sock",
        "--level",
        "Error",
    ]);
    let vm = Vm::launch(stock, &host.path("api.sock"));
    vm.set_kernel(&fixture.path("kernel"));
    vm.set_root(json!({"socket": "blk.sock"}));
    boot_and_read(fixture, vm, &host.path("disk"));
}

/// As `docs/firecracker.md` shows it.
pub fn stock_jailer_runs_the_monitor_on_a_damaged_disk(fixture: &Fixture) {
    fixture::isolate_network();
    let host = fixture.host();
    let report = host.host("heal", "root", &host.repo).arg("--json").ok().json();
    let disk = Path::new(report["disk"].as_str().unwrap());
    fixture.damaged_root(disk);
    let _daemon = host.daemon(&host.repo);

    let jail = host.path("rekindle-vmm/vm-7/root");
    fs::create_dir_all(&jail).unwrap();
    fs::copy(fixture.path("kernel"), jail.join("kernel")).unwrap();
    fs::write(jail.join("root.rekindle"), "name = 'root'\nheal = 'off'").unwrap();
    fs::write(jail.join("data.rekindle"), "name = 'data'\nephemeral = true").unwrap();
    let grant = host.host("grant", "root", &host.repo).args(["data", "--uid", "1234"]);
    grant.flag("--socket", jail.join("rekindle.sock")).ok();

    let jailer = host.command(stock_firecracker().unwrap().with_file_name("jailer"));
    let jailer = jailer.args(["--id", "vm-7", "--uid", "1234", "--gid", "1234"]);
    let jailer = jailer
        .flag("--exec-file", binary("rekindle-vmm"))
        .flag("--chroot-base-dir", host.scratch.root());
    let vm = Vm::launch(jailer, &jail.join("run/firecracker.socket"));
    assert_eq!(vm.get("/")["id"], "vm-7");
    vm.set_kernel(Path::new("kernel"));
    vm.set_root(json!({"path_on_host": "root.rekindle", "is_read_only": true}));
    vm.put(
        "/drives/b",
        json!({"drive_id": "b", "is_root_device": false, "path_on_host": "data.rekindle"}),
    );
    vm.put("/network-interfaces/a", json!({"iface_id": "a", "host_dev_name": tap_for(1234)}));
    boot_and_read(fixture, vm, disk);
}

fn tap_for(user: u32) -> &'static str {
    rekindle_e2e::Cmd::new("ip")
        .args(["tuntap", "add", "tap0", "mode", "tap", "user", &user.to_string()])
        .ok();
    "tap0"
}

pub fn rekindle_run_has_a_network_drives_and_a_terminal(fixture: &Fixture) {
    fixture::make_tap();
    let host = fixture.host();
    image::noise(&host.path("plain"), 4096, 2);
    fs::write(host.path("data.rekindle"), "name = 'data'").unwrap();
    let program = r#"
        echo "drives: $(sha256sum </dev/vdc) $(cat /sys/block/vd[bc]/ro | xargs)"
        echo "network: $(cat /sys/class/net/eth0/address) $(grep nameserver /etc/resolv.conf)"
        echo "route: $(ip route | head -1)"
        echo "ping: $(ping -qc1 -W99 192.0.2.1 | grep -o '. packets received')"
        trap 'echo caught Ctrl-C' INT
        echo type; read -r line; echo "typed: $line"
        while true; do sleep 1; done
    "#;
    let flags = "--drive plain --drive data.rekindle,ro --tap tap0,mac=06:00:00:00:00:09 --memory 128 \
                 --ip 192.0.2.2/24 --gateway 192.0.2.1 --dns 192.0.2.53";
    let session = format!(
        "echo \"before: $(stty -g)\"; {:?} run root --origin {:?} --trust {:?} --state-dir state {flags} \
         -- sh -c \"$PROGRAM\"; echo \"status: $?\"; echo \"after: $(stty -g)\"",
        binary("rekindle"),
        host.repo,
        host.public_key,
    );
    let (console, mut keyboard) = io::pipe().unwrap();
    let terminal =
        host.command("script").args(["--quiet", "--flush", "--command", &session, "/dev/null"]);
    let terminal = terminal
        .env("SHELL", "/bin/sh")
        .env("PROGRAM", program)
        .env("REKINDLE_GUEST_DIR", fixture.path(""));
    let mut run = terminal.stdin(console).limit(guest::LIMIT / 2).spawn();

    assert_eq!(run.wait_for_line("drives: "), format!("{} 0 1", sha256sum(&fixture.path("data"))));
    assert_eq!(run.wait_for_line("network: "), "06:00:00:00:00:09 nameserver 192.0.2.53");
    assert_eq!(run.wait_for_line("route: "), "default via 192.0.2.1 dev eth0");
    assert_eq!(run.wait_for_line("ping: "), "1 packets received");
    run.wait_for_line("type");
    keyboard.write_all(b"wordx\x7f\r").unwrap();
    assert_eq!(run.wait_for_line("typed: "), "word");
    assert_eq!(run.stdout().matches("wordx").count(), 1, "only the guest echoes");
    keyboard.write_all(b"\x03").unwrap();
    run.wait_for_line("caught Ctrl-C");
    keyboard.write_all(b"\x1d").unwrap();
    assert_eq!(run.wait_for_line("status: "), "143");
    assert_eq!(run.wait_for_line("after: "), run.wait_for_line("before: "));
}
