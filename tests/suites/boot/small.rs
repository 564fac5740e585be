//! Debian's kernel with busybox alone, which starts in a fraction of systemd's time.

use std::fs;
use std::io::{self, Write};

use rekindle_e2e::{Api, Cmd, Fault, MIB, Proxy, Release, World, guest, image};
use rekindle_format::Digest;
use serde_json::{Value, json};

use crate::fixture::Fixture;

const BLOCK: usize = 4096;

/// For `rekindle run`, whose drive is the root device: the initrd is to keep the job to itself.
fn stay_in_the_initrd() -> String {
    format!("{} stay_in_initrd", guest::ARGUMENTS)
}

fn monitor(host: &World, config: &Value) -> Cmd {
    fs::write(host.path("config.json"), config.to_string()).unwrap();
    host.monitor_command().args(["--no-api", "--config-file", "config.json"]).limit(guest::LIMIT)
}

/// The ELF kernel, which need not unpack itself.
fn boot_source(fixture: &Fixture, host: &World, arguments: &str, job: &str) -> Value {
    json!({
        "kernel_image_path": fixture.path("vmlinux"),
        "initrd_path": fixture.initrd(host, job),
        "boot_args": format!("{} {arguments}", guest::ARGUMENTS),
    })
}

fn sha256sum(bytes: &[u8]) -> String {
    format!("{}  -", Digest::of(bytes))
}

pub fn an_elf_kernel_gets_two_vcpus_and_plain_drives(fixture: &Fixture) {
    let host = fixture.host();
    image::noise(&host.path("data"), MIB, 2);
    let mut data = fs::read(host.path("data")).unwrap();
    let job = r#"
        echo "cpus: $(nproc) $(taskset 2 awk '{print $39}' /proc/self/stat)"
        echo "drives: $(cat /sys/block/vda/serial) $(cat /sys/block/vda/ro) $(cat /sys/block/vdb/serial)"
        echo "arguments: $(cat /proc/cmdline)"
        echo "read: $(sha256sum </dev/vdb)"
        printf written | dd of=/dev/vdb bs=1 seek=5000 conv=fsync
    "#;
    let config = json!({
        "boot-source": boot_source(fixture, &host, "stay_in_initrd", job),
        "machine-config": {"vcpu_count": 2, "mem_size_mib": 4096},
        "drives": [
            {"drive_id": "data", "is_root_device": false, "path_on_host": "data"},
            {
                "drive_id": "system", "is_root_device": true, "is_read_only": true,
                "path_on_host": fixture.path("small"),
            },
        ],
    });
    let mut vm = monitor(&host, &config).spawn();
    assert_eq!(vm.wait_for_line("cpus: "), "2 1");
    assert_eq!(vm.wait_for_line("drives: "), "system 1 data");
    assert!(vm.wait_for_line("arguments: ").contains(" root=/dev/vda ro virtio_mmio.device=4K@"));
    assert_eq!(vm.wait_for_line("read: "), sha256sum(&data));
    let output = vm.wait().exits(0);
    assert!(output.stderr.contains("the guest has powered off"), "{output}");
    data[5000..5007].copy_from_slice(b"written");
    assert!(fs::read(host.path("data")).unwrap() == data);
}

pub fn a_reboot_ends_the_monitor(fixture: &Fixture) {
    let host = fixture.host();
    // By the keyboard controller, by the firmware's reset vector, and by a triple fault.
    for (way, report) in [("k", "has rebooted"), ("b", "has rebooted"), ("t", "triple fault")] {
        let job = "echo ready; stty sane; reboot -f";
        let source = boot_source(fixture, &host, &format!("reboot={way}"), job);
        let output = monitor(&host, &json!({"boot-source": source})).ok();
        assert!(output.stdout.contains("ready") && output.stderr.contains(report), "{output}");
    }
}

pub fn a_lie_about_one_block_fails_that_block_alone(fixture: &Fixture) {
    let (host, bad) = (fixture.host(), 200);
    let server = host.serve();
    let proxy = Proxy::start(&server.url);
    proxy.set(Fault::Lie(Release::open(&host.repo, "small", 1).frame(bad as u64).unwrap()));
    let job = format!(
        r#"
        blocks() {{ dd if=/dev/vda bs=4096 iflag=direct "$@"; }}
        echo "bad: $(blocks skip={bad} count=1 of=/dev/null 2>&1 | head -1)"
        echo "others: $({{ blocks count={bad}; blocks skip=$(({bad} + 1)); }} 2>/dev/null | sha256sum)"
        "#
    );
    let run = fixture.run(&host, "small", &proxy.url, &host.path("disk"), &job);
    let mut vm = run.flag("--cmdline", stay_in_the_initrd()).spawn();

    assert_eq!(vm.wait_for_line("bad: "), "dd: /dev/vda: Input/output error");
    let mut others = fs::read(fixture.path("small")).unwrap();
    others.drain(bad * BLOCK..(bad + 1) * BLOCK);
    assert_eq!(vm.wait_for_line("others: "), sha256sum(&others));
    let output = vm.wait().exits(0);
    assert!(output.stderr.contains("the guest has powered off"), "{output}");
}

pub fn guest_writes_go_to_the_overlay(fixture: &Fixture) {
    let host = fixture.host();
    let (server, disk) = (host.serve(), host.path("disk"));
    image::copy(&fixture.path("small"), &disk);
    let run = |job| {
        let run = fixture.run(&host, "small", &server.url, &disk, job);
        run.flag("--cmdline", stay_in_the_initrd()).flag("--overlay", host.path("overlay")).spawn()
    };

    // What the guest has flushed survives a kill.
    let mut vm =
        run("printf written | dd of=/dev/vda bs=1 seek=5000 conv=fsync; echo flushed; read -r _");
    vm.wait_for_line("flushed");
    vm.kill();

    let mut vm = run(r#"echo "read: $(sha256sum </dev/vda)""#);
    let mut expected = fs::read(fixture.path("small")).unwrap();
    expected[5000..5007].copy_from_slice(b"written");
    assert_eq!(vm.wait_for_line("read: "), sha256sum(&expected));
    vm.wait().exits(0);
    image::assert_same(&disk, &fixture.path("small"));
}

pub fn the_api_sets_up_verified_drives_and_reports_on_them(fixture: &Fixture) {
    let host = fixture.host();
    let server = host.serve();
    let (_daemon, daemon_socket) = host.daemon(&server.url);
    let [healed, unhealed] = ["healed", "unhealed"].map(|name| host.path(name));
    let source = fixture.path("small");
    image::copy(&source, &healed);
    image::damage_blocks(&healed, &[100, 300, 301], 1);
    let descriptor = "name = 'small'\ndisk = 'unhealed'\nheal = 'off'";
    fs::write(host.path("b.rekindle"), descriptor).unwrap();

    let (console, mut keyboard) = io::pipe().unwrap();
    let command = host.monitor_command().flag("--daemon-socket", daemon_socket).stdin(console);
    let (mut vm, api) = Api::start(command.limit(guest::LIMIT), &host.path("api.sock"));
    let job = r#"echo "read: $(sha256sum </dev/vdb)"; read -r _"#;
    let machine = json!({"vcpu_count": 1, "mem_size_mib": 160});
    api.put("/machine-config", &machine).done();
    api.put("/boot-source", &boot_source(fixture, &host, "", job)).done();
    for (id, field, value) in [
        ("a", "image", json!({"name": "small:latest", "disk": healed})),
        ("b", "path_on_host", json!("b.rekindle")),
        ("c", "path_on_host", json!(source)),
    ] {
        let drive =
            json!({"drive_id": id, "is_root_device": false, "is_read_only": true, field: value});
        api.put(&format!("/drives/{id}"), &drive).done();
    }
    api.start_instance().response().done();

    assert_eq!(api.get("/")["state"], "Running");
    api.put("/machine-config", &machine).refuses("once the microVM runs");
    api.start_instance().response().refuses("once the microVM runs");
    api.send("GET", "/rekindle/drives/c", "").response().refuses("not verified");

    let status = api.wait_until_whole("a");
    assert_eq!((&status["name"], &status["version"]), (&json!("small"), &json!(1)));
    assert_eq!(status["healing"]["checked_blocks"], 512);
    assert_eq!(status["healing"]["repaired_blocks"], 3);
    image::assert_same(&healed, &source);

    assert_eq!(vm.wait_for_line("read: "), sha256sum(&fs::read(&source).unwrap()));
    let status = api.get("/rekindle/drives/b");
    assert_eq!(status["healing"]["state"], "off");
    assert_ne!(status["reads"]["damaged_blocks"], 0);

    writeln!(keyboard).unwrap();
    vm.wait().exits(0);
    assert!(!api.socket.exists());
    image::assert_same(&unhealed, &source);
}
