//! Snapshots as signed releases.

use std::fs;
use std::time::Duration;

use rekindle_e2e::function::Vm;
use rekindle_e2e::{Fault, Frame, MIB, Release, guest, image, wait_until};
use serde_json::{Value, json};

use crate::fixture::{Fixture, Host};

pub fn load_body(image: Value) -> Value {
    json!({
        "image": image,
        "network_overrides": [{"iface_id": "a", "host_dev_name": "tap%d"}],
        "vsock_override": {"uds_path": "vsock"},
        "resume_vm": true,
    })
}

fn await_memory(vm: &Vm, what: &str, is_done: impl Fn(&Value) -> bool) -> Value {
    let mut status = Value::Null;
    wait_until(what, guest::LIMIT, || {
        std::thread::sleep(Duration::from_millis(250));
        status = vm.api.get("/rekindle/memory");
        is_done(&status)
    });
    status
}

pub fn it_resumes_on_an_empty_host(fixture: &Fixture) {
    let host = fixture.host();
    let file = host.world.path("memory");
    let vm = host.monitor("first");
    vm.api
        .put("/snapshot/load", &load_body(json!({"name": "warm", "heal": "off", "disk": file})))
        .done();
    assert_eq!(vm.hello().0, 2);
    let fetched = host.proxy.traffic().bytes();
    let all: u64 = fs::read_to_string(fixture.path("rest.in-use")).unwrap().parse().unwrap();
    let paged =
        vm.api.get("/rekindle/memory")["reads"]["sources"]["origin"]["bytes"].as_u64().unwrap();
    println!("{paged} bytes of pages, in {fetched} bytes of traffic, of {all} that are not zeros");
    assert!(0 < paged && paged < all / 5 && fetched < all / 5);
    assert_eq!(vm.ask("cat /srv/note"), "before");
}

pub fn run_resumes_it_from_a_damaged_file(fixture: &Fixture) {
    let host = fixture.host();
    let file = host.world.path("memory");
    // Whole at first, since an absent page would count as damage too.
    image::copy(&fixture.path("rest.memory"), &file);
    image::damage(&file, 5, 1);
    let run = host
        .world
        .rekindle("run")
        .arg("warm")
        .flag("--state-dir", &host.world.state)
        .flag("--disk", &file);
    let run = run.args(["--tap", "tap0", "--vsock", "vsock", "--heal", "off"]);
    let vm = Vm::launch(run, host.world.path("run"));
    wait_until("the VM", guest::LIMIT, || vm.api.get("/")["state"] == "Running");
    assert_eq!(vm.hello().0, 2);
    assert_eq!(vm.ask("sha256sum </data"), format!("{}  -", image::sha256(&fixture.path("data"))));
    assert_ne!(vm.api.get("/rekindle/memory")["reads"]["damaged_blocks"], 0);
}

pub fn a_snapshot_of_it_has_the_pages_that_were_never_touched(fixture: &Fixture) {
    let host = fixture.host();
    let mut body = load_body(json!({"name": "warm", "heal": "off"}));
    body["resume_vm"] = false.into();
    let vm = host.monitor("vm");
    vm.api.put("/snapshot/load", &body).done();
    vm.save("Full", &host.world.path("again")).done();
    // The generation ID and VMClock are new, and KVM keeps the guest's clock in a page or two.
    let changed =
        image::differences(&host.world.path("again.memory"), &fixture.path("rest.memory"));
    assert!((2..=5).contains(&changed.len()), "{changed:?}");
}

fn lie_about_everything(host: &Host) {
    let pack = Release::open(&host.world.repo, "warm", 1).manifest.packs.0[0].sha256.to_string();
    host.proxy.set(Fault::Lie(Frame { pack, range: 0..64 * MIB }));
}

pub fn a_lying_origin_pauses_it_until_the_page_comes(fixture: &Fixture) {
    let host = fixture.host();
    let mut body = load_body(json!({"name": "warm", "heal": "delayed", "heal_delay": 30}));
    body["resume_vm"] = false.into();
    let vm = host.monitor("vm");
    vm.api.put("/snapshot/load", &body).done();
    lie_about_everything(&host);
    vm.set_state("Resumed").done();
    let status = await_memory(&vm, "a pause", |status| status["paused_because"].is_string());
    let why = status["paused_because"].as_str().unwrap();
    assert!(why.contains("does not match its signed digest"), "{why}");
    assert_eq!(vm.api.get("/")["state"], "Paused");
    assert!(
        vm.process.stderr().contains(&format!("paused until it has a page of its memory: {why}"))
    );
    vm.set_state("Resumed").refuses("paused until it has a page");

    host.proxy.set(Fault::None);
    await_memory(&vm, "the page", |status| status["paused_because"].is_null());
    assert_eq!(vm.hello().0, 2);
    await_memory(&vm, "the rest, in the background", |status| {
        status["healing"]["state"] == "whole"
    });
}

pub fn healing_it_needs_no_guest_and_brings_its_base(fixture: &Fixture) {
    let world = fixture.world();
    let memory = world.path("memory");
    world.host("heal", "warm", &world.repo).flag("--disk", &memory).ok();
    image::assert_same(&memory, &fixture.path("rest.memory"));
    world.host("check", "root:1", world.path("no origin")).ok();
    let blk = world.host("blk", "warm", &world.repo).args(["--socket", "socket"]);
    blk.run().refuses(1, &["warm:1 is a snapshot, not a disk"]);
    world.host("run", "warm", &world.repo).run().refuses(1, &["needs --tap 1 times, not 0"]);
    world
        .host("run", "warm", &world.repo)
        .args(["--cpus", "2"])
        .run()
        .refuses(1, &["leave out --cpus"]);
}
