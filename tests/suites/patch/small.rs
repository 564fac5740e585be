//! Both kinds of patch on the default kernel, with one vCPU.

use std::fs;

use rekindle_e2e::World;
use rekindle_e2e::lab::{Guest, Lab};
use serde_json::{Value, json};

use crate::Fixture;

/// What `libc-user` prints. `memmove` and the obsolete `memcpy` share code with `memcpy`.
const PLAIN: &str = "?memcpy ?memcpy ?memcpy 7 /bin 0";
const PATCHED: &str = "!memcpy ?memcpy ?memcpy 7 4 9";
const BOTH_PATCHED: &str = "!memcpy ?memcpy ?memcpy 70 4 9";

fn boot(lab: &Lab, host: &World, name: &str) -> Guest {
    let mut guest = Guest::launch(host, name);
    guest.put("/metrics", json!({"metrics_path": guest.vm.folder.join("metrics")}));
    guest.put("/rekindle/patching", json!({}));
    guest.boot(Guest::source(lab, "small", ""), 1, false);
    guest.run("insmod /rekindle.ko");
    guest.start_agent();
    guest
}

/// Those that are not zero.
fn counts(guest: &Guest) -> Value {
    guest.put("/actions", json!({"action_type": "FlushMetrics"}));
    let lines = fs::read_to_string(guest.vm.folder.join("metrics")).unwrap();
    let line: Value = serde_json::from_str(lines.lines().last().unwrap()).unwrap();
    line["patches"].as_object().unwrap().clone().into_iter().filter(|it| it.1 != 0).collect()
}

pub fn the_kernel_and_nginx_are_patched_and_reverted(Fixture(lab): &Fixture) {
    let host = lab.world();
    let (_daemon, _) = host.daemon(&host.repo);
    let mut guest = boot(lab, &host, "vm");
    guest.start_nginx();

    for (name, probe, patched) in
        [("small-fix:1", "probe kernel", "100"), ("nginx-fix:1", "probe nginx", "001")]
    {
        assert_eq!(guest.run(probe), "000");
        guest.patch("apply", name);
        assert_eq!(guest.patches(), [format!("{name} applied")]);
        assert_eq!(guest.run(probe), patched);
        guest.patch("revert", name);
        assert_eq!(guest.run(probe), "000");
    }
    no_answer_is_unpatched_between_versions(&mut guest);
    a_stopped_agent_shows(&mut guest);
    the_c_library_is_patched_as_it_is_linked(&mut guest);
}

fn no_answer_is_unpatched_between_versions(guest: &mut Guest) {
    guest.put_vcpus_last();
    for (name, what, digits) in
        [("small-fix", "kernel", ["100", "200"]), ("web-fix", "nginx", ["001", "002"])]
    {
        guest.patch("apply", &format!("{name}:1"));
        // It prints a line at each change.
        guest.run(&format!("probe {what} @{what} &"));
        for (version, digits) in (1..=crate::VERSIONS).zip(digits.into_iter().cycle()) {
            if version > 1 {
                guest.patch("apply", &format!("{name}:{version}"));
            }
            let is_last = |console: &str| {
                console.rsplit(&format!("@{what}=")).next().unwrap().starts_with(digits)
            };
            guest.await_console(digits, is_last);
        }
        guest.run("killall probe");
        assert!(!guest.console().contains(&format!("@{what}=000")), "{}", guest.console());
    }
    let last = crate::VERSIONS;
    let both = [format!("small-fix:{last} applied"), format!("web-fix:{last} applied")];
    assert_eq!(guest.patches(), both);
    guest.request("apply", &format!("web-fix:{}", last + 1)).refuses("has been changed already");
    assert_eq!(guest.patches(), both);
    assert_eq!(guest.run("probe nginx"), "002");
}

fn a_stopped_agent_shows(guest: &mut Guest) {
    assert_eq!(counts(guest), json!({"applied": 2}));
    guest.run("killall -STOP rekindle-patcher; killall nginx; while pidof nginx; do sleep 1; done");
    guest.start_nginx();
    let list = guest.vm.api.get("/rekindle/patches");
    let patch = &list["patches"][1];
    assert_eq!(
        json!([list["agent"], patch["state"], patch["processes"]]),
        json!([false, "unconfirmed", null])
    );
    assert_eq!(counts(guest), json!({"applied": 1, "unconfirmed": 1}));
    guest.request("apply", "libc-fix").refuses("does not answer");
    // The module has seen to that.
    assert_eq!(guest.run("probe nginx"), "002");

    guest.run("killall -CONT rekindle-patcher");
    guest.await_agent();
    assert_eq!(guest.vm.api.get("/rekindle/patches")["patches"][1]["processes"], 3);
    guest.patch("revert", "web-fix");
    assert_eq!(guest.run("probe nginx"), "000");
}

/// In a program that runs already, and in one that ends before any agent could see it.
fn the_c_library_is_patched_as_it_is_linked(guest: &mut Guest) {
    guest.run("mkfifo /looks; libc-user /looks &");
    let expect = |guest: &mut Guest, line: &str| {
        let said = guest.run("cat /looks; libc-user; libc-user; libc-user");
        assert_eq!(said, [line; 4].join("\n"));
    };
    expect(guest, PLAIN);
    for (verb, name, line) in [
        ("apply", "libc-fix", PATCHED),
        ("apply", "strlen-fix", BOTH_PATCHED),
        ("revert", "strlen-fix", PATCHED),
        ("revert", "libc-fix", PLAIN),
        ("apply", "libc-fix", PATCHED),
    ] {
        guest.patch(verb, name);
        expect(guest, line);
    }
    assert_eq!(guest.run("probe nginx"), "000");
}

pub fn one_command_patches_all_vms_that_it_fits(Fixture(lab): &Fixture) {
    let host = lab.world();
    let (_daemon, _) = host.daemon(&host.repo);
    let [mut web, mut idle] = ["web", "idle"].map(|name| boot(lab, &host, name));
    let mut off = Guest::launch(&host, "off");
    off.boot(Guest::source(lab, "small", ""), 1, false);
    web.start_nginx();
    // Other cases' VMs may run on this machine too.
    let patch = |words: &[&str]| {
        host.rekindle("patch").args(words).arg("--all").flag("--under", host.path("")).run()
    };
    let outcomes = |words: &[&str]| {
        let report = patch(&[words, &["--json"]].concat()).json();
        let outcome = |it: &Value| it["outcome"].as_str().unwrap().to_owned();
        Vec::from_iter(report["vms"].as_array().unwrap().iter().map(outcome)).join(" ")
    };

    let said = patch(&["apply", "nginx-fix"]).exits(0).stdout;
    let lines = Vec::from_iter(said.lines());
    assert!(lines[0].starts_with(web.socket().to_str().unwrap()), "{said}");
    assert!(lines[0].ends_with(": applied nginx-fix:1 to 3 processes"), "{said}");
    assert!(lines[1].contains(": skipped: no process has its build ID"), "{said}");
    assert!(lines[2].contains(": skipped: patching is off"), "{said}");
    assert_eq!(lines[3], "1 applied, 2 skipped, 0 failed");
    assert!(idle.patches().is_empty());

    assert_eq!(outcomes(&["apply", "nginx-fix", "--allow-idle"]), "skipped applied skipped");
    idle.start_nginx();
    assert_eq!([web.run("probe nginx"), idle.run("probe nginx")], ["001"; 2]);
    assert_eq!(outcomes(&["apply", "small-fix:1"]), "applied applied skipped");
    assert_eq!(outcomes(&["list"]), "listed listed skipped");

    idle.vm.set_state("Paused").done();
    let refused = patch(&["revert", "nginx-fix"]).exits(1);
    assert!(refused.stdout.contains("failed: cannot revert nginx-fix:1: the microVM is paused"));
    idle.vm.set_state("Resumed").done();
    assert_eq!(outcomes(&["revert", "nginx-fix"]), "skipped reverted skipped");
    assert_eq!([web.run("probe nginx"), idle.run("probe nginx")], ["000"; 2]);
}
