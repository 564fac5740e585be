//! `--seccomp-filter`.

use std::collections::BTreeMap;
use std::fs;

use rekindle_e2e::World;
use serde_json::json;

use crate::fixture::{self, Fixture};
use crate::vm::Vm;

const IOCTL: u64 = 16;
const OPENAT: u64 = 257;
const ACCEPT4: u64 = 288;
const SECCOMP: u64 = 317;
const FLAGS: [&str; 2] = ["--seccomp-filter", "filters"];

/// Each thread's filter traps one system call.
fn write_filters(host: &World, denied: &[(&str, u64)]) {
    let [load_call, if_equal, answer] = [0x20, 0x15 | 1 << 24, 0x06];
    let [trap, allow] = [0x3_0000 << 32, 0x7fff_0000 << 32];
    let program = |call: u64| vec![load_call, if_equal | call << 32, answer | trap, answer | allow];
    let filters = BTreeMap::from_iter(denied.iter().map(|&(thread, call)| (thread, program(call))));
    fs::write(host.path("filters"), bitcode::serialize(&filters).unwrap()).unwrap();
}

pub fn a_bad_filter_file_is_refused_and_a_good_one_binds_the_api(fixture: &Fixture) {
    let host = fixture.host();
    let refuses = |words: &str| {
        let output = host.monitor_command().args(FLAGS).spawn().wait().exits(1);
        assert!(output.stderr.contains(words), "{output}");
    };
    refuses("cannot read filters");
    fs::write(host.path("filters"), "{}").unwrap();
    refuses("not from seccompiler-bin");
    write_filters(&host, &[("vmm", 999), ("api", 999)]);
    refuses("no filter for `vcpu`");
    write_filters(&host, &[("vmm", 999), ("api", 999), ("vcpu", 999), ("gpu", 999)]);
    refuses("`gpu` is none of");

    write_filters(&host, &[("VMM", ACCEPT4), ("api", SECCOMP), ("vcpu", ACCEPT4)]);
    Vm::blank(&host, &FLAGS).put("/entropy", json!({}));
    write_filters(&host, &[("vmm", 999), ("api", ACCEPT4), ("vcpu", 999)]);
    let monitor = host.monitor_command().args(FLAGS).args(["--api-sock", "other.sock"]);
    let mut vm = Vm::launch(monitor, &host.path("other.sock"));
    assert!(vm.process.wait().exits(148).stderr.contains("system call 288"));
}

pub fn filters_bind_the_vcpus_and_the_started_main_thread(fixture: &Fixture) {
    let host = fixture.host();
    fixture::write_kernel(&host.path("kernel"), fixture::HALT);
    let start = |vmm, vcpu| {
        write_filters(&host, &[("vmm", vmm), ("api", 999), ("vcpu", vcpu)]);
        let vm = Vm::blank(&host, &FLAGS);
        vm.set_kernel(&host.path("kernel"));
        let waiting = vm.api.send("PUT", "/actions", r#"{"action_type": "InstanceStart"}"#);
        (vm, waiting)
    };
    let (mut vm, _waiting) = start(999, IOCTL);
    assert!(vm.process.wait().exits(148).stderr.contains("system call 16"));

    let (mut vm, mut waiting) = start(OPENAT, 999);
    waiting.response().done();
    vm.patch("/vm", json!({"state": "Paused"}));
    let files = r#"{"snapshot_path": "s", "mem_file_path": "m"}"#;
    let _waiting = vm.api.send("PUT", "/snapshot/create", files);
    assert!(vm.process.wait().exits(148).stderr.contains("system call 257"));
}
