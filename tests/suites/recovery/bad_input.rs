//! Kernels, file systems and manifests that are wrong.

use std::fs;

use rekindle_e2e::{Fault, Proxy, Release, World};
use serde_json::{Value, json};

use crate::fixture::{Fixture, LIES, run};

pub fn a_release_that_cannot_boot_is_refused_with_the_cause(fixture: &Fixture) {
    let host = fixture.host();
    for (version, (_, cause)) in (2..).zip(LIES) {
        let release = format!("broken:{version}");
        run(&host, &release, &host.repo).run().refuses(1, &[&release, cause]);
    }

    let server = host.serve();
    let proxy = Proxy::start(&server.url);
    proxy.set(Fault::Lie(Release::open(&host.repo, "small", 1).frame(0).unwrap()));
    let output = run(&host, "small", &proxy.url).run().exits(1);
    let last = output.stderr.lines().last().unwrap();
    assert!(last.contains("block 0 of the disk cannot be had: block 0"), "{output}");
}

pub fn publish_refuses_boot_files_that_no_host_could_use(fixture: &Fixture) {
    let world = World::new();
    let (kernel, data) = (fixture.path("small-kernel"), fixture.path("data"));
    let publish = || world.publish_command(&data, "os");
    let cut = world.path("cut");
    fs::write(&cut, &fs::read(fixture.path("small-vmlinux")).unwrap()[..1 << 20]).unwrap();
    for (file, cause) in [
        (world.path("absent"), "No such file"),
        (data.clone(), "not an x86-64 kernel"),
        (cut, "cut short"),
        (fixture.path("broken/cut"), "gzip data is damaged"),
        (fixture.path("broken/bomb"), "unpacks to more than"),
    ] {
        publish().flag("--kernel", file).run().refuses(1, &[cause]);
    }
    publish().flag("--initrd", &data).run().refuses(1, &["no kernel"]);
    let with_kernel = || publish().flag("--kernel", &kernel);
    with_kernel().flag("--cmdline", "a=\"b").run().refuses(1, &["quotes"]);
    with_kernel().flag("--cmdline", "a".repeat(2000)).run().refuses(1, &["1,792 bytes"]);

    fs::create_dir(world.path("root")).unwrap();
    fs::write(world.path("root/vmlinuz"), "text").unwrap();
    let publish = || world.publish_command(world.path("root"), "os").arg("--json");
    publish().run().refuses(1, &["/vmlinuz on the disk", "--no-boot"]);
    assert_eq!(publish().arg("--no-boot").ok().json()["boot"], Value::Null);

    // Another command line is another release, and the same one is not.
    for (line, version) in [("a", 2), ("a", 2), ("b", 3)] {
        let report = publish().flag("--kernel", &kernel).flag("--cmdline", line).ok().json();
        assert_eq!(
            (&report["version"], &report["boot"]["cmdline"]),
            (&json!(version), &json!(line))
        );
    }
}

pub fn a_start_is_refused_before_any_vm_runs(fixture: &Fixture) {
    let host = fixture.host();
    let (_daemon, socket) = host.daemon(&host.repo);
    let start = |name: &str, memory: u32| {
        let config = json!({
            "boot-source": {"image": {"name": name}},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": memory},
        });
        fs::write(host.path("config.json"), config.to_string()).unwrap();
        let monitor = host.monitor_command().args(["--no-api", "--config-file", "config.json"]);
        monitor.flag("--daemon-socket", &socket).run()
    };
    start("data", 128).refuses(1, &["data:1 has no kernel"]);
    start("named", 16).refuses(1, &["boot files of named:1", "mem_size_mib"]);
    start("absent", 128).refuses(1, &["boot source", "absent"]);
}
