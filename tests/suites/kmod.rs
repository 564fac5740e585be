//! The guest's module, on both of Debian's kernels.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use rekindle_e2e::lab::{Guest, Kernel, Lab};
use rekindle_e2e::suite::{self, Case};
use rekindle_e2e::{Cmd, MIB, Release, Scratch, guest, image, project_root, wait_until};
use serde_json::json;

struct Fixture(Lab);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(Lab(folder))
    }

    fn prepare(&self) {
        let (lab, publisher) = (&self.0, self.0.world());
        lab.make_guest("6.1", Kernel::Debian6_1, &[], &[]);
        if suite::includes("on_linux_6_12") {
            lab.make_guest("6.12", Kernel::Debian6_12, &[], &[]);
        }
        for (file, name, seed) in [("os1", "os", 1), ("os2", "os", 2), ("other", "other", 3)] {
            image::noise(&lab.path(file), MIB, seed);
            publisher.publish(lab.path(file), name);
        }
    }
}

fn attributes(guest: &mut Guest, names: &str) -> String {
    guest.run(&format!("(cd /sys/class/misc/rekindle && cat {names})")).replace('\n', " ")
}

fn await_event(guest: &mut Guest, event: &str) {
    guest.await_console(event, |console| console.contains(&format!("@{event}\n")));
}

fn shows_each_attribute_and_event(Fixture(lab): &Fixture, name: &str) {
    let host = lab.world();
    let (_daemon, _) = host.daemon(&host.repo);
    let (mut guest, disk) = (Guest::launch(&host, "vm"), host.path("disk"));
    let drive = |image| json!({"drive_id": "root", "is_root_device": true, "is_read_only": true, "image": image});
    guest.put("/drives/root", drive(json!({"name": "os:1", "heal": "off", "disk": disk})));
    guest.boot(Guest::source(lab, name, ""), 1, false);
    assert!(guest.run("uname -r").starts_with(&format!("{name}.")));
    let taints: u32 = guest.run("cat /proc/sys/kernel/tainted").parse().unwrap();
    guest.run("insmod /rekindle.ko");
    guest.run(
        r#"uevent sh -c '[ -z "$REKINDLE_EVENT" ] || echo "@$REKINDLE_EVENT $REKINDLE_VALUE"' &"#,
    );

    let root_hash = Release::open(&host.repo, "os", 1).disk().root_hash;
    let expected = format!("os:1 {root_hash} off  0");
    assert_eq!(attributes(&mut guest, "release root_hash healing staged patching"), expected);
    guest.request("apply", "os").refuses("patching is off");
    assert!(guest.attempt("cat /dev/rekindle").0.contains("not supported"));

    // With no healer, the blocks that were asked for are the only right ones.
    let ask = |range| format!("echo {range} >/sys/class/misc/rekindle/heal_first");
    guest.run(&ask("40960 8193"));
    let others = Vec::from_iter((0..256).filter(|block| !(10..13).contains(block)));
    wait_until("the range", guest::LIMIT / 8, || {
        image::differences(&disk, &lab.path("os1")) == others
    });
    for range in ["1048576 1", "1 18446744073709551615", "1", "1 2 3"] {
        assert!(guest.attempt(&ask(range)).0.contains("Invalid argument"), "{range}");
    }

    assert_eq!(guest.vm.api.put("/rekindle/staging", &json!({"name": "os:2"})).status, 200);
    await_event(&mut guest, "staged os:2");
    assert_eq!(attributes(&mut guest, "staged"), "os:2");

    let swap = json!({"drive_id": "root", "image": {"name": "other"}}).to_string();
    guest.vm.api.send("PATCH", "/drives/root", &swap).response().done();
    for event in ["release other:1", "progress 100", "healing whole", "staged "] {
        await_event(&mut guest, event);
    }
    let counts = "healing progress total_blocks checked_blocks wrong_blocks repaired_blocks";
    assert_eq!(attributes(&mut guest, counts), "whole 100 256 256 0 256");

    let gone = "rmmod rekindle && [ ! -e /sys/class/misc/rekindle ] && [ ! -e /dev/rekindle ]";
    guest.run(&format!("{gone} && insmod /rekindle.ko"));
    assert_eq!(attributes(&mut guest, "release"), "other:1");
    guest.run(gone);
    // Only for being unsigned and from outside the tree.
    assert_eq!(guest.run("cat /proc/sys/kernel/tainted"), (taints | 1 << 12 | 1 << 13).to_string());
}

fn it_is_clean_under_sparse_and_checkpatch(_: &Fixture) {
    let (scratch, folder) = (Scratch::default(), project_root().join("guest-kmod"));
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let is_source = |path: &PathBuf| {
        path.extension().is_none_or(|it| matches!(it.to_str(), Some("c" | "h" | "S")))
    };
    let files = Vec::from_iter(files.filter(is_source));
    let checkpatch = Cmd::new(Kernel::Small.file("source").join("scripts/checkpatch.pl"));
    checkpatch.args(["--no-tree", "--terse", "--file"]).args(&files).ok();

    Cmd::new("cp").args(&files).arg(scratch.root()).ok();
    let make = Cmd::new("make").flag("-C", Kernel::Debian6_1.file("headers"));
    let make =
        make.arg(format!("M={}", scratch.root().display())).args(["C=1", "W=1", "rekindle.o"]);
    let output = make.limit(guest::LIMIT).ok();
    assert!(output.stdout.contains("CHECK") && output.stderr.is_empty(), "{output}");
}

const WITH_KVM: &[Case<Fixture>] = &[
    ("on_linux_6_1", |fixture| shows_each_attribute_and_event(fixture, "6.1")),
    ("on_linux_6_12", |fixture| shows_each_attribute_and_event(fixture, "6.12")),
];

fn main() -> ExitCode {
    suite::run(
        WITH_KVM,
        &[("it_is_clean_under_sparse_and_checkpatch", it_is_clean_under_sparse_and_checkpatch)],
    )
}
