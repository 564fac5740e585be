//! Drives, vsock, entropy and the balloon.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};

use rekindle_e2e::{Fault, MIB, Proxy, image};
use serde_json::{Value, json};

use crate::fixture::Fixture;
use crate::vm::{Vm, daily, sha256sum};

/// A number from the `status` file of a process or thread.
fn status_field(folder: &str, name: &str) -> u64 {
    let status = fs::read_to_string(format!("{folder}/status")).unwrap();
    status
        .split_once(&format!("\n{name}:"))
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// The main thread and the API's have a filter of their own. The `others` add one to the main thread's.
fn assert_sandboxed(vm: &Vm, others: &[&str]) {
    let inherited = status_field("/proc/self", "Seccomp_filters");
    let filters = |task: fs::DirEntry| {
        let name = fs::read_to_string(task.path().join("comm")).unwrap().trim().to_owned();
        (name, status_field(task.path().to_str().unwrap(), "Seccomp_filters") - inherited)
    };
    let tasks = fs::read_dir(format!("/proc/{}/task", vm.process.id())).unwrap();
    let mut found: BTreeMap<_, _> = tasks.map(Result::unwrap).map(filters).collect();
    assert_eq!(found.remove("rekindle-vmm"), Some(1));
    assert_eq!(found.remove("fc_api"), Some(1));
    assert!(found.values().all(|&count| count == 2), "{found:?}");
    assert!(others.iter().all(|&name| found.contains_key(name)), "{found:?}");
}

pub fn drives_of_each_kind_change_and_pause(fixture: &Fixture) {
    let host = fixture.host();
    let server = host.serve();
    let proxy = Proxy::start(&server.url);
    let (_daemon, _blk) = (host.daemon(&proxy.url), fixture.blk(&host, "data", "served"));
    fixture.damaged_root(&host.path("disk"));
    image::noise(&host.path("plain"), MIB, 2);
    image::noise(&host.path("larger"), 2 * MIB, 3);
    fs::write(host.path("empty"), "").unwrap();
    fs::write(host.path("late.rekindle"), "name = 'late'\nephemeral = true\nheal = 'off'").unwrap();

    let mut vm = Vm::configure(fixture, &host);
    vm.set_root(json!({"image": {"name": "root", "disk": "disk", "overlay": "overlay"}}));
    let add = |id: &str, mut drive: Value| {
        (drive["drive_id"], drive["is_root_device"]) = (json!(id), json!(false));
        vm.put(&format!("/drives/{id}"), drive);
    };
    add("b", json!({"path_on_host": "plain", "cache_type": "Writeback", "io_engine": "Async"}));
    add("c", json!({"socket": "blk.sock"}));
    add("d", json!({"path_on_host": "empty", "rate_limiter": {"ops": daily(20)}}));
    vm.boot();
    assert_sandboxed(&vm, &["block", "console", "fc_vcpu 0", "healer", "signals"]);

    let caches = vm.run("cd /sys/block; cat vd[abd]/queue/write_cache vdc/ro vdd/size");
    assert_eq!(caches, "write back\nwrite back\nwrite through\n1\n0");
    assert_eq!(vm.run("sha256sum </dev/vdc"), sha256sum(&fixture.path("data")));
    vm.patch("/drives/c", json!({"drive_id": "c"}));
    for step in ["init", "activate", "config_change"] {
        assert!(vm.total(&format!("vhost_user_block_c/{step}_time_us")) > 0, "{step}");
    }
    vm.run("printf written | dd of=/dev/vdb bs=1 seek=5000 conv=fsync && echo kept >/file && sync");
    assert_eq!(&fs::read(host.path("plain")).unwrap()[5000..5007], b"written");
    assert!(vm.total("block_b/flush_count") > 0 && vm.total("block_root/write_bytes") > 0);
    vm.api.wait_until_whole("root");
    image::assert_same(&host.path("disk"), &fixture.path("root"));
    assert_eq!(vm.get("/rekindle/start")["drives"]["root"]["version"], 1);

    let read = "dd if=/dev/vdd bs=32k iflag=direct 2>/dev/null | sha256sum";
    let await_size =
        |sectors: u64| format!("until [ $(cat vdd/size) = {sectors} ]; do sleep 0.1; done");
    vm.patch("/drives/d", json!({"drive_id": "d", "path_on_host": "larger"}));
    vm.run(&await_size(4096));
    vm.begin_throttled(read, "block_d/rate_limiter_throttled_events");
    vm.patch("/drives/d", json!({"drive_id": "d", "rate_limiter": {"ops": daily(0)}}));
    assert_eq!(vm.finish(), sha256sum(&host.path("larger")));

    // A pause waits for no origin, and what arrives during it reaches the guest only afterwards.
    vm.patch("/drives/d", json!({"drive_id": "d", "path_on_host": "late.rekindle"}));
    vm.run(&await_size(2048));
    proxy.set(Fault::Stall);
    vm.begin(read);
    vm.await_that("a read to wait", |vm| {
        vm.get("/rekindle/drives/d")["reads"]["waiting_requests"] != 0
    });
    vm.patch("/vm", json!({"state": "Paused"}));
    let progress = |vm: &Vm| ["block/read_count", "vcpu/exit_mmio_read"].map(|name| vm.total(name));
    let (before, fetched) = (progress(&vm), proxy.traffic().requests);
    proxy.set(Fault::None);
    host.host("heal", "late", &proxy.url).ok();
    assert!(proxy.traffic().requests > fetched);
    assert_eq!((progress(&vm), &vm.get("/")["state"]), (before, &json!("Paused")));
    vm.patch("/vm", json!({"state": "Resumed"}));
    assert_eq!(vm.finish(), sha256sum(&fixture.path("late")));

    vm.patch("/drives/d", json!({"drive_id": "d", "image": {"name": "root", "ephemeral": true}}));
    assert_eq!(vm.get("/rekindle/drives/d")["name"], "root");
    vm.patch("/drives/d", json!({"drive_id": "d", "path_on_host": "empty"}));
    vm.call("GET", "/rekindle/drives/d", &Value::Null).refuses("not verified");
    assert_eq!(vm.get("/vm/config")["drives"][3]["path_on_host"], "empty");
    vm.stop();
}

pub fn vsock_entropy_and_balloon(fixture: &Fixture) {
    let host = fixture.host();
    let mut vm = Vm::configure(fixture, &host);
    vm.put("/vsock", json!({"guest_cid": 7, "uds_path": "v"}));
    vm.put("/entropy", json!({"rate_limiter": {"bandwidth": daily(4096)}}));
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 60, "free_page_reporting": true});
    vm.put("/balloon", balloon);
    vm.boot();
    assert_sandboxed(&vm, &["devices"]);

    // The guest calls, and sends more than either side has room for.
    let listener = UnixListener::bind(host.path("v_52")).unwrap();
    vm.begin("vsock call 52 'dd if=/bin/busybox bs=64k 2>/dev/null'");
    let mut received = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut received).unwrap();
    assert!(received == fs::read(fixture.path("tree/bin/busybox")).unwrap());
    vm.finish();
    assert_eq!(vm.run("! vsock call 53 true"), "vsock: call: Connection reset by peer");

    // The host calls, and gets an answer after it has closed its own half.
    vm.run("vsock answer 99 sha256sum");
    let mut stream = BufReader::new(UnixStream::connect(host.path("v")).unwrap());
    let (mut greeting, mut answer) = (String::new(), String::new());
    stream.get_mut().write_all(b"CONNECT 99\n").unwrap();
    stream.read_line(&mut greeting).unwrap();
    assert_eq!(greeting, "OK 1073741824\n");
    stream.get_mut().write_all(&fs::read(fixture.path("data")).unwrap()).unwrap();
    stream.get_mut().shutdown(Shutdown::Write).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    assert_eq!(answer.trim(), sha256sum(&fixture.path("data")));

    assert!(vm.run("cat /sys/class/misc/hw_random/rng_current").starts_with("virtio_rng"));
    let draws = [(); 2].map(|()| vm.run("dd if=/dev/hwrng bs=16 count=1 2>/dev/null | xxd -p"));
    assert!(draws[0].len() == 32 && draws[0] != draws[1], "{draws:?}");
    vm.run("cat /dev/hwrng >/dev/null & true");
    vm.await_that("the limit on entropy", |vm| {
        vm.total("entropy/entropy_rate_limiter_throttled") > 0
    });
    assert!((4096..8192).contains(&vm.total("entropy/entropy_bytes")));

    let resident = |vm: &Vm| status_field(&format!("/proc/{}", vm.process.id()), "RssAnon") >> 10;
    vm.run("dd if=/dev/zero of=/tmp/fill bs=1M count=40");
    let full = resident(&vm);
    vm.run("rm /tmp/fill");
    vm.await_that("free pages to reach the host", |vm| resident(vm) < full - 10);
    assert!(vm.total("balloon/free_page_report_freed") > 0);

    vm.patch("/balloon", json!({"amount_mib": 32}));
    vm.patch("/balloon/statistics", json!({"stats_polling_interval_s": 1}));
    let statistic = |vm: &Vm, name: &str| vm.get("/balloon/statistics")[name].as_u64().unwrap();
    vm.await_that("the balloon to fill", |vm| statistic(vm, "actual_mib") == 32);
    vm.await_that("new statistics", |vm| {
        statistic(vm, "free_memory") < statistic(vm, "total_memory") - 32 * MIB
    });
    assert_eq!(vm.run("grep balloon_inflate /proc/vmstat"), "balloon_inflate 8192");
    vm.patch("/balloon", json!({"amount_mib": 0}));
    vm.await_that("the balloon to empty", |vm| statistic(vm, "actual_pages") == 0);
    vm.stop();
    assert!(!host.path("v").exists());
}
