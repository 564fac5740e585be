//! Updates that are fetched while VMs run the release before, for their next boot.

use std::fs;

use rekindle_e2e::{Api, Fault, Release, wait_until};
use serde_json::{Value, json};

use crate::host::{Host, LIMIT, TOP_LEVEL};

fn refreshing_host(settings: &str) -> Host {
    let host = Host::new();
    host.trust(&format!("refresh = '200ms'\n{settings}\n{TOP_LEVEL}"), "'key.pub'");
    host
}

/// Publishes version 2 on another channel, and has the origin hold back one of its blocks.
fn publish_stalled(host: &Host) {
    host.publish(2).args(["--channel", "canary", "--min-version", "2"]).ok();
    host.proxy.set(Fault::StallAt(Release::open(&host.world.repo, "web", 2).frame(200).unwrap()));
    host.world.promote_command("web:2").ok();
}

#[track_caller]
fn wait_for_job(host: &Host, state: &str) -> Value {
    let mut job = Value::Null;
    wait_until(state, LIMIT, || {
        job = host.status()["staging"][0].clone();
        job["state"] == state
    });
    job
}

/// Whether `status` says that a VM on `web` would start from that version.
fn follows(host: &Host, version: u64) -> bool {
    let status = host.status();
    let mut images = status["images"].as_array().unwrap().iter();
    images.any(|image| image["version"] == version && image["channels"] == json!(["latest"]))
}

#[test]
fn an_update_staged_under_a_running_vm_is_what_the_next_boot_shows() {
    let host = Host::new();
    let _daemon = host.daemon();
    let mut running = host.start("web", "on");
    assert!(host.shows(&mut running, 1));
    publish_stalled(&host);
    let job = host.rekindle("stage").args(["web", "--json"]).ok().json();
    assert_eq!((&job["version"], &job["channel"]), (&json!(2), &json!("latest")));
    wait_for_job(&host, "fetching");
    assert!(host.shows(&mut host.start("web", "on"), 1), "the update is not whole yet");

    host.proxy.set(Fault::None);
    assert!(host.rekindle("stage").args(["web", "--wait"]).ok().stdout.contains("web:2 is staged"));
    assert_eq!(host.healed("web:1"), 1, "staging raises no floor");
    host.proxy.set(Fault::Away);
    assert!(host.shows(&mut host.start("web", "on"), 2));
    assert!(host.shows(&mut running, 1));
    assert_eq!(host.revoked(), [u64::from(running.blk.id())], "it is below the floor now");
}

#[test]
fn the_daemon_stages_a_new_release_by_itself_before_it_follows_the_channel() {
    let host = refreshing_host("");
    let daemon = host.daemon();
    let mut running = host.start("web", "on");
    assert!(host.shows(&mut running, 1));
    publish_stalled(&host);
    wait_for_job(&host, "fetching");
    assert!(follows(&host, 1) && host.shows(&mut host.start("web", "on"), 1));

    // A daemon that dies meanwhile has not moved on either, and the next takes the work up.
    drop(daemon);
    let _daemon = host.daemon();
    assert!(host.shows(&mut host.start("web", "on"), 1));
    host.proxy.set(Fault::None);
    wait_for_job(&host, "staged");
    host.proxy.set(Fault::Away);
    assert!(follows(&host, 2) && host.shows(&mut host.start("web", "on"), 2));
}

#[test]
fn a_release_that_cannot_be_staged_is_not_followed() {
    let host = refreshing_host("");
    let mut daemon = host.daemon();
    assert!(host.shows(&mut host.start("web", "on"), 1));
    host.publish(2).flag("--channel", "canary").ok();
    fs::remove_file(&Release::open(&host.world.repo, "web", 2).packs()[0]).unwrap();
    host.rekindle("stage").args(["web:canary", "--wait"]).run().refuses(1, &["web:2", "not found"]);
    host.assert_metrics(&mut daemon, &[r#"staging{state="failed"} 1"#]);
    host.world.promote_command("web:2").ok();
    wait_until("the daemon has tried", LIMIT, || host.status()["staging"][1]["state"] == "failed");
    assert!(host.shows(&mut host.start("web", "on"), 1));

    host.publish(3).ok();
    wait_until("the next is followed", LIMIT, || follows(&host, 3));
}

#[test]
fn a_release_that_is_withdrawn_while_it_is_staged_never_starts() {
    let host = refreshing_host("");
    let _daemon = host.daemon();
    assert!(host.shows(&mut host.start("web", "on"), 1));
    publish_stalled(&host);
    wait_for_job(&host, "fetching");
    host.world.promote_command("web:1").ok();
    wait_until("the host has seen that", LIMIT, || {
        host.floors("--json").ok().json()["sequences"]
            .as_object()
            .unwrap()
            .values()
            .any(|seen| seen == 3)
    });
    host.proxy.set(Fault::None);
    wait_until("the job has ended, and is forgotten", LIMIT, || {
        host.status()["staging"] == json!([])
    });
    assert_eq!(host.status()["images"][1]["whole"], true);
    host.proxy.set(Fault::Away);
    assert!(follows(&host, 1) && host.shows(&mut host.start("web", "on"), 1));
}

#[test]
fn a_host_that_wants_no_whole_image_follows_at_once() {
    for (settings, heal) in [("", "off"), ("stage_updates = false", "on")] {
        let host = refreshing_host(settings);
        let _daemon = host.daemon();
        let _running = host.start("web", heal);
        host.publish(2).ok();
        wait_until("the channel is followed", LIMIT, || follows(&host, 2));
        let status = host.status();
        assert_eq!(
            (&status["staging"], &status["images"][1]["stored_bytes"]),
            (&json!([]), &json!(0))
        );
    }
}

#[test]
fn the_monitors_api_stages_and_reports_only_what_its_socket_was_granted() {
    let host = Host::new();
    host.world.publish(host.source(1), "private");
    let _daemon = host.daemon();
    host.rekindle("stage").args(["private", "--wait"]).ok();
    host.rekindle("grant").args(["web", "--socket", "granted"]).ok();
    let monitor = host.world.monitor_command().flag("--daemon-socket", host.world.path("granted"));
    let (_monitor, api) = Api::start(monitor, &host.world.path("api.sock"));
    assert_eq!(api.get("/rekindle/staging"), json!({"jobs": []}));
    api.put("/rekindle/staging", &json!({"name": "private"})).refuses("not granted");
    api.put("/rekindle/staging", &json!({"name": "web", "disk": "d"}))
        .refuses("unknown field `disk`");

    // While the daemon waits for its origin, the API goes on.
    host.proxy.set(Fault::Stall);
    let mut waiting = api.send("PUT", "/rekindle/staging", r#"{"name": "web"}"#);
    wait_until("the origin is asked", LIMIT, || host.proxy.stalled() > 0);
    assert_eq!(api.get("/")["state"], "Not started");
    host.proxy.set(Fault::None);
    let response = waiting.response();
    assert_eq!((response.status, &response.body["version"]), (200, &json!(1)));
    wait_until("it is staged", LIMIT, || {
        api.get("/rekindle/staging")["jobs"][0]["state"] == "staged"
    });
    assert!(follows(&host, 1));
}
