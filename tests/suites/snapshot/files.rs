//! Snapshots in plain files.

use std::fs;
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rekindle_e2e::function::{self, MEMORY_MIB, Vm};
use rekindle_e2e::{Fault, MIB, World, guest, image, wait_until};
use serde_json::{Value, json};

use crate::fixture::Fixture;

const RESEEDS: &str = "dmesg | grep -c 'crng reseeded due to virtual machine fork'";

/// The guest's own `e2fsck` reads all of the file system's structure from the drive.
fn assert_passes_fsck(vm: &Vm) {
    vm.ask("write off");
    let check = "mount -o remount,ro / && echo 3 >/proc/sys/vm/drop_caches && e2fsck -fn /dev/vda";
    let said = vm.ask(check);
    assert!(
        said.contains("Pass 5") && !said.contains("failed with") && !said.contains("Fix?"),
        "{said}"
    );
}

pub fn two_clones_answer_pass_fsck_and_reseed(fixture: &Fixture) {
    let host = fixture.host();
    let layer = image::sha256(&fixture.path("state.root.overlay"));
    let kept = json!({"name": "root", "overlay": "kept", "heal": "off"});
    let clones = [host.monitor("one"), host.monitor("two")];
    let tap = json!({"network_overrides": [{"iface_id": "a", "host_dev_name": "tap0"}]});
    clones[0].load(&fixture.path("state"), tap).done();
    let more =
        json!({"drive_overrides": [{"drive_id": "root", "image": kept}], "resume_vm": false});
    clones[1].load(&fixture.path("state"), more).done();
    assert_eq!(clones[1].api.get("/")["state"], "Paused");
    clones[1].set_state("Resumed").done();

    for clone in &clones {
        wait_until("a reseed", guest::LIMIT, || clone.ask(RESEEDS) == "1");
    }
    let [one, two] = clones.each_ref().map(Vm::hello);
    assert!(one.0 == 2 && two.0 == 2 && one.1 != two.1, "{one:?} {two:?}");

    let mut stream = TcpStream::connect("192.0.2.2:80").unwrap();
    clones[0].api.put("/mmds", &json!({"name": "one"})).done();
    let ask_mmds = "printf 'GET /name HTTP/1.0\\r\\n\\r\\n' >&3; tail -1 <&3";
    writeln!(stream, "head -c8 /dev/hwrng | wc -c").unwrap();
    assert_eq!(io::read_to_string(stream).unwrap().trim(), "8");
    let line = format!("bash -c \"exec 3<>/dev/tcp/169.254.169.254/80; {ask_mmds}\"");
    assert_eq!(clones[0].ask(&line), "one");
    clones[0].api.send("PATCH", "/balloon", r#"{"amount_mib": 8}"#).response().done();
    wait_until("the balloon", guest::LIMIT, || {
        std::thread::sleep(Duration::from_millis(200));
        clones[0].api.get("/balloon/statistics")["actual_mib"] == 8
    });

    for (clone, word) in clones.iter().zip(["one", "two"]) {
        assert_eq!(clone.ask(&format!("echo {word} >>/srv/note")), "");
    }
    for (clone, word) in clones.iter().zip(["one", "two"]) {
        assert_passes_fsck(clone);
        assert_eq!(clone.ask("cat /srv/note"), format!("before\n{word}"));
    }
    assert_eq!(image::sha256(&fixture.path("state.root.overlay")), layer);
    assert!(clones[1].folder.join("kept").exists());
}

pub fn a_diff_and_one_with_reads_pending_restore(fixture: &Fixture) {
    let host = fixture.host();
    let path = |name| host.world.path(name);
    let first = host.monitor("first");
    first.load(&fixture.path("state"), json!({"track_dirty_pages": true})).done();
    first.ask("write off");
    // Only the device writes these pages, so KVM's log alone would miss them.
    assert_eq!(first.ask("head -c 512K /data >/dev/null; sha256sum </dev/null >/dev/null"), "");
    first.save("Full", &path("merged")).done();
    first.set_state("Resumed").done();
    assert_eq!(first.hello().0, 2);
    assert_eq!(first.ask("dd if=/data bs=4K skip=128 count=32 status=none >/dev/null"), "");

    host.proxy.set(Fault::Stall);
    assert_eq!(
        first.ask(
            "(sha256sum </data >/srv/sum.new && mv /srv/sum.new /srv/sum) >/dev/null 2>&1 & true"
        ),
        ""
    );
    wait_until("a read that waits", guest::LIMIT, || {
        std::thread::sleep(Duration::from_millis(200));
        first.api.get("/rekindle/drives/root")["reads"]["waiting_requests"] != 0
    });
    first.save("Diff", &path("merged")).done();
    first.save("Diff", &path("nothing")).done();
    let stored = |name| fs::metadata(path(name)).unwrap().blocks() * 512;
    assert!(stored("nothing.memory") < MIB / 4 && stored("merged.memory") > 16 * MIB);
    first.save("Full", &path("full")).done();
    drop(first);
    // KVM keeps the guest's clock in a page or two of its memory.
    let differences = image::differences(&path("merged.memory"), &path("full.memory"));
    assert!(differences.len() <= 2, "the diff lacks {differences:?}");

    let second = host.monitor("second");
    second.load(&path("merged"), Value::Null).done();
    assert_eq!(second.hello().0, 3);
    host.proxy.set(Fault::None);
    let sum = second.ask("until [ -e /srv/sum ]; do sleep 1; done; cat /srv/sum");
    assert_eq!(sum, format!("{}  -", image::sha256(&fixture.path("data"))));
}

pub fn an_outside_page_server_supplies_the_memory(fixture: &Fixture) {
    let host = fixture.host();
    let socket = host.world.path("pages");
    let mut server = host
        .world
        .command(fixture.path("page-server"))
        .args([&socket, &fixture.path("state.memory")])
        .spawn();
    server.wait_for_line("listening");
    let vm = host.monitor("vm");
    let backend = |path| json!({"mem_backend": {"backend_type": "Uffd", "backend_path": path}});
    host.monitor("unserved")
        .load(&fixture.path("state"), backend(host.world.path("nobody")))
        .refuses("cannot reach the page server");
    vm.load(&fixture.path("state"), backend(socket)).done();
    assert_eq!(server.wait_for_line("size "), format!("{} page 4096", MEMORY_MIB * MIB));
    assert_eq!(vm.hello().0, 2);
    assert_eq!(vm.ask("cat /srv/note"), "before");
}

pub fn two_vcpus_both_go_on(fixture: &Fixture) {
    let host = fixture.host();
    let (mut first, state) = (host.monitor("first"), host.world.path("two"));
    first.boot(
        &fixture.path("kernel"),
        json!({"path_on_host": fixture.path("root"), "is_read_only": true}),
        2,
        false,
    );
    first.save("Full", &state).done();
    drop(first);
    let second = host.monitor("second");
    second.load(&state, Value::Null).done();
    let on = |cpu| {
        second.ask(&format!("taskset -c {cpu} sh -c 'sleep 0.1; cut -d\\  -f39 /proc/self/stat'"))
    };
    assert_eq!([on(1), on(0)], ["1", "0"]);
}

/// Its guest answers each byte with the next, by a register that it set before the snapshot.
pub fn a_snapshot_of_format_version_1_resumes(_: &Fixture) {
    let world = World::with_stored_files();
    let (_daemon, socket) = world.daemon(&world.repo);
    let (console, mut keyboard) = io::pipe().unwrap();
    let monitor = world.monitor_command().flag("--daemon-socket", socket).stdin(console);
    let (mut vm, state) = (Vm::launch(monitor, world.path("vm")), world.path("snapshot"));
    function::forget_processor_rate(&state);
    let response = vm.load(&state, Value::Null);
    // It is from the emulator's processor. Any other is refused only once all files have been read.
    if !fs::read_to_string("/proc/cpuinfo").unwrap().contains("QEMU") && response.status != 204 {
        return response.refuses("processor");
    }
    response.done();
    keyboard.write_all(b"HAL").unwrap();
    guest::wait_for_text(&mut vm.process, "IBM");
}
