//! Floors that a TPM vouches for: what cannot lower them, and what an operator can.

use std::fs;

use rekindle_e2e::tpm::TpmFault;
use rekindle_e2e::{Cmd, wait_until};
use rekindle_format::Digest;

use crate::host::{Host, INDEX, LIMIT, TOP_LEVEL};

const UNVOUCHED: &str = "not those that the TPM vouches for";

/// Its floor is 2. `old-repo` and `old-state` are from when version 1 was the newest.
fn updated_host() -> Host {
    let host = Host::with_tpm();
    assert_eq!(host.healed("web"), 1);
    host.copy("repo", "old-repo");
    host.copy("state", "old-state");
    host.publish_fix(2);
    assert_eq!(host.healed("web"), 2);
    host
}

#[test]
fn an_old_manifest_from_the_origin_is_refused() {
    let host = updated_host();
    host.copy("old-repo/web", "repo/web");
    host.heal("web:1").refuses(4, &["below this host's floor of 2"]);
    assert_eq!(host.healed("web"), 2);

    // Even where the host has nothing better to start.
    fs::remove_dir_all(host.world.state.join("domains")).unwrap();
    host.heal("web").refuses(4, &["the channel is an old one"]);
    host.heal("web:1").refuses(4, &["floor of 2"]);
}

#[test]
fn an_old_state_folder_is_refused_with_or_without_an_old_origin() {
    let host = updated_host();
    host.copy("state", "true-state");
    host.copy("old-state", "state");
    for origin in ["repo", "old-repo"] {
        for image in ["web", "web:1"] {
            let heal = host.rekindle("heal").arg(image).flag("--origin", origin);
            heal.run().refuses(4, &[UNVOUCHED]);
        }
    }
    host.rekindle("daemon").run().refuses(4, &[UNVOUCHED]);
    assert!(matches!(host.finding("version floors"), (false, why) if why.contains(UNVOUCHED)));

    host.copy("true-state", "state");
    assert_eq!(host.healed("web"), 2);
}

/// It shows that the cases above are the TPM's doing.
#[test]
fn without_a_tpm_the_same_rollback_works_and_doctor_says_so() {
    let host = Host::new();
    host.healed("web");
    host.copy("state", "old-state");
    host.publish_fix(2);
    host.healed("web");
    host.copy("old-state", "state");
    assert_eq!(host.healed("web:1"), 1);
    assert!(matches!(host.finding("version floors"), (true, what) if what.contains("in no TPM")));
}

#[test]
fn a_running_daemon_is_not_fooled_by_the_floors_that_it_last_saw() {
    let host = Host::with_tpm();
    let mut daemon = host.daemon();
    host.healed("web");
    let copies = ["floors.a", "floors.b"].map(|name| host.world.state.join(name));
    let old = fs::read(&copies[0]).unwrap();
    host.publish_fix(2);
    // With a key of its own, the command does not go through the daemon.
    host.rekindle("heal").args(["web", "--trust", "key.pub"]).ok();
    copies.iter().for_each(|copy| fs::write(copy, &old).unwrap());
    host.heal("web:1").refuses(4, &[UNVOUCHED]);
    host.assert_metrics(&mut daemon, &["floors_in_tpm 1", "floors_usable 0"]);
}

#[test]
fn forged_floors_are_refused() {
    let host = updated_host();
    let file = fs::read_to_string(host.world.state.join("floors.a")).unwrap();
    let lines = String::from_iter(file.split_inclusive('\n').take(3));
    let write = |lines: &str| {
        let forged = format!("{lines}{}\n", Digest::of(lines.as_bytes()));
        for copy in ["floors.a", "floors.b"] {
            fs::write(host.world.state.join(copy), &forged).unwrap();
        }
    };
    let lowered = lines.replace("/web\":2", "/web\":0");
    for forged in [
        &lowered,
        &lowered.replace("\"epoch\":1", "\"epoch\":9"),
        &lowered.replace("true", "false"),
    ] {
        write(forged);
        host.heal("web:1").refuses(4, &[UNVOUCHED]);
    }
    write(&lines);
    host.heal("web:1").refuses(4, &["floor of 2"]);
}

#[test]
fn one_index_vouches_for_all_images_and_is_written_only_when_a_floor_rises() {
    let host = updated_host();
    let before = host.tpm().writes();
    host.publish(3).ok();
    for image in ["web", "web:2", "web"] {
        host.healed(image);
    }
    host.publish_fix(4);
    host.rekindle("check").arg("web").run().exits(3);
    host.rekindle("stage").arg("web").ok();
    assert_eq!(host.tpm().writes(), before);

    for number in 0..12 {
        let name = format!("image-{number}");
        host.world.publish_command(host.source(1), &name).flag("--min-version", "1").ok();
        host.healed(&name);
    }
    assert_eq!(host.tpm().writes(), before + 12);
    let indexes = host.tpm().tool("getcap").arg("handles-nv-index").ok().stdout;
    assert_eq!(indexes.trim(), "- 0x180524B");

    let held = host.world.path("held");
    host.tpm().tool("nvread").args([INDEX, "-C", "o", "-s", "40"]).flag("-o", &held).ok();
    let file = fs::read_to_string(host.world.state.join("floors.a")).unwrap();
    let vouched = Digest::of(String::from_iter(file.split_inclusive('\n').take(2)).as_bytes());
    assert_eq!(fs::read(held).unwrap(), [&b"rkfloor1"[..], &vouched.0].concat());
    assert!(matches!(host.finding("version floors"), (true, what) if what.contains(INDEX)));
}

/// The floor is the old one or the new one, the host starts, and the floor then rises.
#[track_caller]
fn check_after_kill(host: &Host, version: u64) -> bool {
    let floors = host.floors("--json").ok().json();
    let floor = floors["versions"].as_object().unwrap().values().next().unwrap().as_u64().unwrap();
    assert!(floor == version || floor == version - 1, "{floors}");
    host.heal("web:1").refuses(4, &["floor"]);
    assert_eq!(host.healed(&format!("web:{version}")), version);
    host.heal(&format!("web:{}", version - 1)).refuses(4, &[&format!("floor of {version}")]);
    floor == version
}

#[test]
fn a_kill_at_each_step_of_raising_the_floor_leaves_a_host_that_starts() {
    let host = updated_host();
    let mut version = 2;
    let mut next_heal = || {
        version += 1;
        host.publish_fix(version);
        (version, host.rekindle("heal").arg(format!("web:{version}")))
    };
    let mut has_risen = Vec::new();
    for fault in [TpmFault::BeforeWrite, TpmFault::AfterWrite] {
        let (version, heal) = next_heal();
        host.tpm().set(fault);
        let mut heal = heal.spawn();
        wait_until("the write", LIMIT, || host.tpm().is_holding());
        heal.kill();
        host.tpm().set(TpmFault::None);
        wait_until("the relay lets go", LIMIT, || !host.tpm().is_holding());
        has_risen.push(check_after_kill(&host, version));
    }
    // Before each call that changes a copy, and with what a power loss could do to that copy.
    for copy in ["floors.a", "floors.b"].map(|name| host.world.state.join(name)) {
        for (call, is_torn) in
            [("pwrite64", false), ("ftruncate", false), ("fdatasync", false), ("fdatasync", true)]
        {
            let (version, heal) = next_heal();
            let strace = Cmd::new("strace").args(["-f", "-o", "/dev/null"]).flag("-P", &copy);
            let killed = heal.under(strace.arg(format!("--inject={call}:signal=KILL"))).run();
            assert_eq!(killed.status.code(), None, "{killed}");
            if is_torn {
                fs::write(&copy, &fs::read(&copy).unwrap()[..100]).unwrap();
            }
            has_risen.push(check_after_kill(&host, version));
        }
    }
    assert_eq!(has_risen, [false, true, false, false, false, false, true, true, true, true]);
}

#[test]
fn commands_that_raise_floors_at_once_lose_none() {
    let host = Host::with_tpm();
    let names = Vec::from_iter((0..6).map(|number| format!("image-{number}")));
    for name in &names {
        host.world.publish_command(host.source(1), name).flag("--min-version", "1").ok();
    }
    let heals = Vec::from_iter(names.iter().map(|name| host.rekindle("heal").arg(name).spawn()));
    heals.into_iter().for_each(|mut heal| drop(heal.wait().exits(0)));
    assert_eq!(host.floors("--json").ok().json()["versions"].as_object().unwrap().len(), 6);
}

#[test]
fn a_new_tpm_takes_over_the_floors_of_the_files_only_when_it_is_told_to() {
    let mut host = Host::with_new_tpm();
    let tpm = host.tpm.take();
    host.trust(TOP_LEVEL, "'key.pub'");
    host.publish_fix(2);
    host.healed("web");

    host.tpm = tpm;
    host.trust(TOP_LEVEL, "'key.pub'");
    host.heal("web").refuses(4, &["rekindle floors adopt"]);
    assert_eq!(host.floors("adopt --json").ok().json()["changed"], true);
    assert_eq!(host.floors("adopt --json").ok().json()["changed"], false);
    host.heal("web:1").refuses(4, &["floor of 2"]);

    // Nor does the host slip back to files.
    host.tpm = None;
    host.trust(TOP_LEVEL, "'key.pub'");
    host.heal("web").refuses(4, &["kept with a TPM"]);
    host.floors("adopt").run().refuses(4, &["--force"]);
    host.floors("adopt --force").ok();
    host.heal("web:1").refuses(4, &["floor of 2"]);
}

#[test]
fn an_operator_recovers_from_a_cleared_tpm() {
    let host = updated_host();
    let daemon = host.daemon();
    host.tpm().tool("clear").ok();
    host.heal("web").refuses(4, &["was cleared"]);
    let listing = host.floors("").run().refuses(4, &["was cleared"]).stdout;
    assert!(listing.contains("not in force") && listing.contains("\nweb "), "{listing}");
    host.floors("adopt").run().refuses(4, &["the TPM was cleared", "--force"]);
    host.floors("adopt --force").ok();
    assert_eq!(host.healed("web"), 2);
    host.heal("web:1").refuses(4, &["floor of 2"]);
    assert!(daemon.stderr().contains("adopted the floors with a TPM, by force"));
}

#[test]
fn an_operator_recovers_from_a_lost_state_folder() {
    let host = updated_host();
    for _ in 0..2 {
        let _ = fs::remove_dir_all(&host.world.state);
        host.heal("web:1").refuses(4, &[UNVOUCHED]);
    }
    host.floors("adopt").run().refuses(4, &["--force"]);
    host.floors("adopt --force").ok();
    host.floors("reset web --to 2").ok();
    host.heal("web:1").refuses(4, &["floor of 2"]);
    assert_eq!(host.healed("web"), 2);
}
