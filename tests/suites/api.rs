//! The monitor's flags and REST API, and bad input to them. No guest runs, so this needs no KVM.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::path::PathBuf;

use rekindle_e2e::{Api, Fault, MIB, Process, Proxy, World, guest, image, wait_until};
use serde_json::{Value, json};

/// What a start says once all its drives are open, since no kernel here is real.
const GOT_TO_THE_KERNEL: &str = "neither an ELF file nor a bzImage";

/// A world with a file `junk`, which serves as a kernel, a plain drive and an image.
fn world() -> World {
    let world = World::new();
    image::noise(&world.path("junk"), MIB, 1);
    world
}

fn start(world: &World) -> (Process, Api) {
    let command = world.monitor_command().flag("--daemon-socket", world.state.join("daemon.sock"));
    Api::start(command, &world.path("api.sock"))
}

fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

fn drive(more: Value) -> Value {
    with(json!({"drive_id": "a", "is_root_device": false}), more)
}

fn config_file(world: &World, more: Value) -> PathBuf {
    let config = with(json!({"boot-source": {"kernel_image_path": "junk"}}), more);
    fs::write(world.path("config.json"), config.to_string()).unwrap();
    world.path("config.json")
}

#[test]
fn the_version_and_the_instance_have_firecrackers_shapes() {
    let world = world();
    let version = world.monitor_command().arg("--version").ok().stdout;
    assert!(version.starts_with("Firecracker v1.16.1\nrekindle-vmm "), "{version}");

    let command = world.monitor_command().flag("--id", "vm-7");
    let (_monitor, api) = Api::start(command, &world.path("api.sock"));
    let expected = json!({"id": "vm-7", "state": "Not started", "vmm_version": "1.16.1", "app_name": "Rekindle"});
    assert_eq!(api.get("/"), expected);
}

#[test]
fn the_machine_is_replaced_or_patched_whole_or_not_at_all() {
    let world = world();
    let (_monitor, api) = start(&world);
    let machine = |vcpus, mib| {
        let fixed = json!({"smt": false, "track_dirty_pages": false, "huge_pages": "None"});
        with(fixed, json!({"vcpu_count": vcpus, "mem_size_mib": mib}))
    };
    assert_eq!(api.get("/machine-config"), machine(1, 128));
    api.put("/machine-config", &machine(4, 512)).done();
    api.send("PATCH", "/machine-config", r#"{"mem_size_mib": 64}"#).response().done();
    let half_right = r#"{"mem_size_mib": 32, "vcpu_count": 0}"#;
    api.send("PATCH", "/machine-config", half_right).response().refuses("vcpu_count");
    assert_eq!(api.get("/machine-config"), machine(4, 64));
}

#[test]
fn each_bad_body_is_refused_by_name() {
    let world = world();
    world.command("mkfifo").args(["fifo", "fifo.rekindle"]).ok();
    fs::write(world.path("bad.rekindle"), "name = 'os'\ntrust = 'mine.pub'").unwrap();
    let (_monitor, api) = start(&world);
    let machine =
        |more| ("/machine-config", with(json!({"vcpu_count": 1, "mem_size_mib": 64}), more));
    let boot = |more| ("/boot-source", with(json!({"kernel_image_path": "junk"}), more));
    let plain = |more| ("/drives/a", with(drive(json!({"path_on_host": "junk"})), more));
    let verified = |image| ("/drives/a", drive(json!({"image": image})));
    for ((path, body), cause) in [
        (("/machine-config", json!({"vcpu_count": 1})), "mem_size_mib"),
        (("/machine-config", json!([1, 64])), "expected an object"),
        (machine(json!({"vcpu_count": 33})), "vcpu_count"),
        (machine(json!({"vcpu_count": "1"})), "vcpu_count"),
        (machine(json!({"mem_size_mib": 0})), "mem_size_mib"),
        (machine(json!({"mem_size_mib": -1})), "mem_size_mib"),
        (machine(json!({"cpu_template": "T9"})), "cpu_template"),
        (machine(json!({"two\nlines": null})), "unknown field `two lines`"),
        (("/boot-source", json!({})), "kernel_image_path"),
        (boot(json!({"kernel_image_path": "absent"})), "kernel absent: No such file"),
        (boot(json!({"kernel_image_path": "fifo"})), "not a regular file"),
        (boot(json!({"initrd_path": "."})), "initrd .: not a regular file"),
        (boot(json!({"boot_args": "a".repeat(2048)})), "boot_args"),
        (boot(json!({"boot_args": "a\0b"})), "boot_args"),
        (plain(json!({"drive_id": "b"})), "differs from the ID in the path"),
        (("/drives/a.b", plain(json!({"drive_id": "a.b"})).1), "drive_id"),
        (plain(json!({"path_on_host": "absent"})), "drive absent: No such file"),
        (plain(json!({"path_on_host": "fifo"})), "neither a file nor a block device"),
        (plain(json!({"path_on_host": "fifo.rekindle"})), "not a regular file"),
        (plain(json!({"path_on_host": "bad.rekindle"})), "unknown field `trust`"),
        (plain(json!({"path_on_host": null})), "exactly one of"),
        (plain(json!({"image": {"name": "os"}})), "exactly one of"),
        (plain(json!({"partuuid": "1 init=/bin/sh"})), "partuuid"),
        (plain(json!({"cache_type": "Sometimes"})), "cache_type"),
        (verified(json!({"name": "os"})), "overlay or say ephemeral"),
        (verified(json!({"name": "../os", "ephemeral": true})), "image.name"),
        (verified(json!({"name": "os", "trust": "mine.pub"})), "unknown field `trust`"),
        (("/actions", json!({"action_type": "InstanceStart", "payload": 1})), "payload"),
        (("/actions", json!({"action_type": "InstanceStart"})), "no kernel"),
    ] {
        api.put(path, &body).refuses(cause);
    }
    for body in ["", "{", "{} {}", "\u{feff}{}", &format!("{{\"a\":{}", "[".repeat(50_000))] {
        api.send("PATCH", "/machine-config", body).response().refuses("invalid JSON");
    }
    api.send("GET", "/", "{}").response().refuses("cannot have a body");
    api.send("GET", "/rekindle/drives/a", "").response().refuses("there is no drive a");
}

#[test]
fn there_is_one_root_device_and_a_limit_to_drives() {
    let world = world();
    let (_monitor, api) = start(&world);
    let put = |id: u32, root| {
        let body =
            json!({"drive_id": id.to_string(), "is_root_device": root, "path_on_host": "junk"});
        api.put(&format!("/drives/{id}"), &body)
    };
    (0..19).for_each(|id| put(id, id == 3).done());
    put(4, true).refuses("3 is the root device already");
    put(3, true).done();
    put(3, false).done();
    put(4, true).done();
    put(19, false).done();
    api.put("/boot-source", &json!({"kernel_image_path": "junk"})).done();
    api.put("/actions", &json!({"action_type": "InstanceStart"})).refuses("room for 19 devices");
    (20..256).for_each(|id| put(id, false).done());
    put(256, false).refuses("room for at most 31 devices");
}

#[test]
fn malformed_http_is_refused_and_ends_only_its_connection() {
    let world = world();
    let (_monitor, api) = start(&world);
    let put = |headers: &str| format!("PUT /actions HTTP/1.1\r\n{headers}\r\n\r\n");
    for (request, cause) in [
        ("\0\u{1}\u{ff}\r\n\r\n".to_owned(), "malformed HTTP"),
        ("GET / HTTP/3\r\n\r\n".to_owned(), "malformed HTTP"),
        (put(&format!("Long: {}", "a".repeat(9000))), "headers are over"),
        (put("Content-Length: 51201"), "body is over"),
        (put("Content-Length: -1"), "Content-Length"),
        (put("Content-Length: 1\r\nContent-Length: 2"), "Content-Length"),
        (put("Transfer-Encoding: chunked"), "Transfer-Encoding"),
    ] {
        let mut connection = api.connect();
        connection.write(request);
        connection.response().refuses(cause);
        let end = connection.0.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "{end:?}");
    }
    assert_eq!(api.get("/")["state"], "Not started");
}

#[test]
fn one_connection_carries_requests_however_they_are_cut() {
    let world = world();
    let (_monitor, api) = start(&world);
    let mut connection = api.connect();
    connection.write(
        "PATCH /machine-config HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 16\r\n\r\n",
    );
    assert_eq!(connection.response().status, 100);
    r#"{"vcpu_count":3}"#.bytes().for_each(|byte| connection.write([byte]));
    connection.response().done();

    let start = r#"{"action_type":"InstanceStart"}"#;
    let start = format!("PUT /actions HTTP/1.1\r\nContent-Length: {}\r\n\r\n{start}", start.len());
    connection.write(start + "GET /nowhere HTTP/1.1\r\n\r\nGET /machine-config HTTP/1.1\r\n\r\n");
    connection.response().refuses("no kernel");
    connection.response().refuses("/nowhere");
    assert_eq!(connection.response().body["vcpu_count"], 3);
}

#[test]
fn clients_that_stall_or_never_read_hold_up_nobody() {
    let world = world();
    let (monitor, api) = start(&world);
    let mut stalled = Vec::new();
    for half in ["", "GET / HT", "PUT /actions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"].repeat(100)
    {
        stalled.push(api.connect());
        stalled.last_mut().unwrap().write(half);
    }
    let mut deaf = api.connect().0.into_inner();
    deaf.set_nonblocking(true).unwrap();
    // The API answers a later client in between, so what the deaf one cannot send stays unread.
    let mut rounds = 0..10_000;
    while deaf.write("GET / HTTP/1.1\r\n\r\n".repeat(400).as_bytes()).is_ok() {
        assert_eq!(api.get("/")["state"], "Not started");
        rounds.next().expect("the monitor buffers without bound");
    }
    assert_eq!(api.get("/")["state"], "Not started");
    let descriptors = fs::read_dir(format!("/proc/{}/fd", monitor.id())).unwrap().count();
    assert!(descriptors < 100, "{descriptors} descriptors are open");
}

#[test]
fn a_start_that_waits_for_an_origin_holds_up_nobody_and_can_be_tried_again() {
    let world = world();
    world.publish(world.path("junk"), "os");
    let server = world.serve();
    let proxy = Proxy::start(&server.url);
    let _daemon = world.daemon(&proxy.url);
    proxy.set(Fault::Stall);

    let (_monitor, api) = start(&world);
    let root = drive(json!({"image": {"name": "os", "overlay": "overlay"}}));
    api.put("/boot-source", &json!({"kernel_image_path": "junk"})).done();
    api.put("/drives/a", &root).done();
    assert_eq!(proxy.traffic().requests, 0);

    let mut starting = api.start_instance();
    wait_until("the start to reach the origin", guest::LIMIT, || proxy.stalled() > 0);
    assert_eq!(api.get("/")["state"], "Not started");
    assert_eq!(api.get("/machine-config")["vcpu_count"], 1);
    api.send("GET", "/rekindle/drives/a", "").response().refuses("until the microVM runs");
    api.put("/drives/a", &root).refuses("while the microVM starts");
    api.start_instance().response().refuses("while the microVM starts");

    proxy.set(Fault::None);
    starting.response().refuses(GOT_TO_THE_KERNEL);
    // The failed start has let go of its overlay.
    api.put("/drives/a", &root).done();
    api.start_instance().response().refuses(GOT_TO_THE_KERNEL);
}

#[test]
fn an_untrusted_release_is_refused_at_the_start() {
    let (world, stranger) = (world(), world());
    stranger.publish(stranger.path("junk"), "os");
    let (_daemon, socket) = world.daemon(&stranger.repo);
    let untrusted = drive(json!({"image": {"name": "os", "ephemeral": true}}));

    let (_monitor, api) = start(&world);
    api.put("/boot-source", &json!({"kernel_image_path": "junk"})).done();
    api.put("/drives/a", &untrusted).done();
    api.start_instance().response().refuses("trust");

    let config = config_file(&world, json!({"drives": [untrusted]}));
    let from_file = || world.monitor_command().arg("--no-api").flag("--config-file", &config);
    from_file().env("REKINDLE_DAEMON_SOCKET", socket).run().refuses(4, &["drive a", "trust"]);
    from_file().flag("--daemon-socket", "nobody.sock").run().refuses(1, &["nobody.sock"]);
}

#[test]
fn a_drive_writes_over_a_strange_file_only_if_it_says_so() {
    let world = world();
    world.publish(world.path("junk"), "os");
    let _daemon = world.daemon(&world.repo);
    fs::write(world.path("notes"), "buy milk").unwrap();
    let (_monitor, api) = start(&world);
    api.put("/boot-source", &json!({"kernel_image_path": "junk"})).done();
    let image = json!({"name": "os", "ephemeral": true, "disk": "notes"});

    api.put("/drives/a", &drive(json!({"image": image}))).done();
    api.start_instance().response().refuses("`overwrite`");
    assert_eq!(fs::read(world.path("notes")).unwrap(), b"buy milk");
    api.put("/drives/a", &drive(json!({"image": with(image, json!({"overwrite": true}))}))).done();
    api.start_instance().response().refuses(GOT_TO_THE_KERNEL);
}

#[test]
fn a_bad_configuration_file_gets_one_line() {
    let world = world();
    let run = |path: &str| world.monitor_command().args(["--no-api", "--config-file", path]);
    for (more, cause) in [
        (json!({"vsock": null, "network-interfaces": []}), GOT_TO_THE_KERNEL),
        (json!({"pmem": [{}]}), "missing field `id`"),
        (json!({"memory-hotplug": {}}), "missing field `total_size_mib`"),
        (json!({"drives": [drive(json!({"is_read_only": 1}))]}), "drives[0].is_read_only"),
        (json!({"machine-config": {"vcpu_count": 1, "mem_size_mib": u32::MAX}}), "cannot allocate"),
    ] {
        config_file(&world, more);
        run("config.json").run().refuses(1, &[cause]);
    }
    config_file(&world, json!({"machine_config": {}}));
    assert!(run("config.json").run().stderr.contains("unknown field `machine_config`"));
    run("absent.json").run().refuses(1, &["absent.json", "No such file"]);
    run("junk").run().refuses(1, &["junk", "invalid JSON"]);
    run("/dev/zero").run().refuses(1, &["over 16 MiB"]);

    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&fs::read(config_file(&world, json!({}))).unwrap()).unwrap();
    drop(writer);
    run("/proc/self/fd/0").stdin(reader).run().refuses(1, &[GOT_TO_THE_KERNEL]);
}

#[test]
fn wrong_usage_has_firecrackers_exit_statuses() {
    let world = world();
    for arguments in [
        &["--no-api"][..],
        &["--id", "a b"],
        &["--no-seccomp", "--seccomp-filter", "junk"],
        &["--no-landlock", "--allow-path=a"],
        &["--unknown"],
        &["stray"],
        &["--api-sock", "twice"],
        &["--metadata"],
        &["--metadata", "--boot-timer"],
        &["--metadata", ""],
        &["--mmds-size-limit", "-1"],
    ] {
        let output = world.monitor_command().flag("--api-sock", "api.sock").args(arguments).run();
        assert!(output.exits(153).stderr.contains(arguments[0]));
    }
    world
        .monitor_command()
        .args(["--api-sock", "api.sock", "--level", "Loud"])
        .run()
        .refuses(152, &["Loud"]);
}

#[test]
fn only_a_dead_monitors_socket_is_taken_over() {
    let world = world();
    let listen_on = |path| world.monitor_command().flag("--api-sock", path).run();
    let (mut first, api) = start(&world);
    listen_on("api.sock").refuses(1, &["api.sock", "in use"]);
    listen_on("junk").refuses(1, &["junk", "not a socket"]);
    listen_on("absent/api.sock").refuses(1, &["absent/api.sock", "No such file"]);
    assert_eq!(api.get("/")["state"], "Not started");

    first.kill();
    assert!(api.socket.exists());
    let (_second, api) = start(&world);
    assert_eq!(api.get("/")["state"], "Not started");
}
