//! A kept overlay outlives its release's place at the origin.

use std::fs;

use rekindle_e2e::{Fault, Process, wait_until};
use serde_json::Value;

use crate::fixture::*;
use crate::mounts::{Tmpfs, privately};

const KEPT: &[&str] = &["--overlay", "overlay", "--heal", "off"];

fn first_release(host: &Host) -> Value {
    host.operate("status").arg("--json").ok().json()["images"][0].clone()
}

/// Makes an overlay on the current release, and returns what its drive holds.
fn keep_overlay(host: &Host) -> Vec<u8> {
    let mut guest = host.guest(KEPT);
    guest.write(0, &[7; 4096]).unwrap();
    guest.stop();
    [&[7; 4096], &host.bytes()[4096..]].concat()
}

fn supersede(host: &mut Host, seed: u64) {
    host.update(&noise(SIZE, seed), &[]);
    let prune = host.world.rekindle("prune").flag("--repo", &host.world.repo);
    prune.flag("--keep-retired", "0s").ok();
}

/// Its cache has room for two releases.
fn start_daemon(host: &mut Host) -> Process {
    host.disk = None;
    host.configure("cache_limit = '11M'");
    host.start_daemon()
}

#[track_caller]
fn assert_survives(host: &Host, model: &[u8]) {
    host.guest(KEPT).assert_reads(model);
    let export = host.command("export").args(["--overlay", "overlay", "--raw", "flat"]);
    export.ok();
    assert!(fs::read(host.world.path("flat")).unwrap() == model);
}

#[test]
fn its_release_is_completed_and_outlasts_prune_remove_and_eviction() {
    let mut host = Host::noise();
    let daemon = start_daemon(&mut host);
    let model = keep_overlay(&host);
    wait_until("its release is whole", LIMIT, || first_release(&host)["whole"] == true);
    drop(daemon);
    let _daemon = host.start_daemon();

    for seed in 2..6 {
        supersede(&mut host, seed);
        host.heal();
    }
    host.operate("remove").arg("web:1").run().refuses(1, &["/overlay", "--force"]);
    host.proxy.set(Fault::Away);
    assert_survives(&host, &model);
}

#[test]
fn a_daemon_completes_what_a_command_left() {
    let mut host = Host::noise();
    host.disk = None;
    let model = keep_overlay(&host);
    let _daemon = start_daemon(&mut host);
    wait_until("its release is whole", LIMIT, || first_release(&host)["whole"] == true);
    supersede(&mut host, 2);
    assert_survives(&host, &model);
}

#[test]
fn a_renamed_one_pins_its_release_and_a_deleted_one_pins_nothing() {
    let mut host = Host::noise();
    let _daemon = start_daemon(&mut host);
    keep_overlay(&host);
    wait_until("its release is whole", LIMIT, || first_release(&host)["whole"] == true);
    fs::rename(host.world.path("overlay"), host.world.path("renamed")).unwrap();
    host.operate("remove").arg("web:1").run().refuses(1, &["--force"]);

    fs::remove_file(host.world.path("renamed")).unwrap();
    for seed in 2..5 {
        supersede(&mut host, seed);
        host.heal();
    }
    let oldest = first_release(&host);
    assert!(oldest["version"] != 1 || oldest["stored_bytes"] == 0, "{oldest}");
}

#[test]
fn the_operator_can_remove_its_release_all_the_same() {
    let mut host = Host::noise();
    host.disk = None;
    host.heal();
    let model = keep_overlay(&host);
    host.operate("remove").arg("web").run().refuses(1, &["/overlay", "--force"]);
    host.operate("remove").args(["web", "--force"]).ok();
    assert!(first_release(&host).is_null());
    host.guest(KEPT).assert_reads(&model);
}

#[test]
fn an_update_in_place_first_saves_the_only_copy() {
    let mut host = Host::noise();
    host.heal();
    let model = keep_overlay(&host);
    supersede(&mut host, 2);
    host.heal();

    host.disk = None;
    let _daemon = host.start_daemon();
    assert_survives(&host, &model);
}

#[test]
fn one_that_is_out_of_sight_pins_its_release() {
    privately(|| {
        let mut host = Host::noise();
        host.disk = None;
        let folder = host.world.path("vm");
        fs::create_dir(&folder).unwrap();
        host.guest(&["--overlay", "vm/overlay"]).stop();
        let cover = Tmpfs::mount(folder.clone(), SIZE);
        host.operate("remove").arg("web").run().refuses(1, &["vm/overlay"]);
        drop(cover);
        fs::remove_dir_all(&folder).unwrap();
        host.operate("remove").arg("web").ok();
    });
}
