//! What an operator sees and does.

use std::fs::{self, File};

use rekindle_e2e::{Cmd, Fault, MIB, project_root, wait_until};
use serde_json::{Value, json};

use crate::{LIMIT, NO_HEALER, host, publish, whole};

#[test]
fn status_shows_images_drives_the_cache_and_origins() {
    let (host, _) = host(2 * MIB, "cache_limit = '1G'");
    let (mut guest, blk) = host.attach("blk", "web", NO_HEALER);
    guest.read(MIB, 4096).unwrap();
    host.proxy.set(Fault::Away);
    let _waiting = guest.submit(rekindle_e2e::blk::Io::Read { offset: 0, len: 4096 });
    wait_until("the outage shows", LIMIT, || host.status()["origins"][0]["away"].is_string());

    let status = host.status();
    assert_eq!(
        (&status["images"][0]["name"], &status["images"][0]["whole"]),
        (&json!("web"), &json!(false))
    );
    assert_eq!(status["disks"][0]["drives"], json!([blk.id()]));
    assert_eq!(status["disks"][0]["traffic"]["fetched_blocks"], 1);
    assert_eq!(status["cache"]["limit_bytes"], 1 << 30);
    let text = host.rekindle("status").ok().stdout;
    for words in ["listening on", "of 1.0 GiB used", "web:1", "partial", &host.proxy.url, "away: "]
    {
        assert!(text.contains(words), "no {words:?} in\n{text}");
    }
}

#[test]
fn staging_heals_in_the_daemon_and_raises_no_floor() {
    let (host, _) = host(MIB, "");
    let source = host.world.path("second");
    fs::write(&source, [3; 8192]).unwrap();
    host.world.publish_command(&source, "web").flag("--min-version", "2").ok();
    assert_eq!(host.rekindle("stage").args(["web", "--json"]).ok().json()["version"], 2);
    wait_until("it is staged", LIMIT, || whole(&host) == ["web:2"]);
    host.rekindle("heal").arg("web:1").ok();

    host.proxy.set(Fault::Away);
    assert_eq!(host.attach("blk", "web", NO_HEALER).0.read(0, 8192), Ok(vec![3; 8192]));
}

#[test]
fn removal_frees_an_image_that_is_not_in_use_and_keeps_its_floor() {
    let (host, source) = host(4 * MIB, "");
    host.world.publish(&source, "twin");
    publish(&host, "web", 4 * MIB, 2);
    host.world.publish_command(&source, "web").flag("--min-version", "3").ok();
    for image in ["twin", "web:2", "web:3"] {
        host.rekindle("heal").arg(image).ok();
    }
    let guest = host.attach("blk", "twin", NO_HEALER);
    let removed = host.rekindle("remove").args(["web", "--json"]).ok().json();
    assert_eq!(removed["versions"], json!([2, 3]));
    assert_eq!(removed["freed_bytes"].as_u64().unwrap() / MIB, 4);
    assert_eq!(whole(&host), ["twin:1"]);
    host.rekindle("heal").arg("web:2").run().refuses(4, &["floor of 3"]);

    host.rekindle("remove").arg("twin").run().refuses(1, &["twin:1 is in use"]);
    drop(guest);
    wait_until("the drive has left", LIMIT, || host.status()["disks"][0].is_null());
    host.rekindle("remove").arg("twin:1").ok();
    host.rekindle("remove").arg("twin").run().refuses(1, &["has no twin"]);
}

#[test]
fn prometheus_accepts_the_metrics_and_each_log_line_is_json() {
    let (mut host, _) = host(MIB, "metrics_listen = '127.0.0.1:0'\nlog_format = 'json'");
    host.rekindle("heal").arg("web").ok();
    host.rekindle("heal").arg("absent").run().exits(1);
    let mut daemon = host.daemon.take().unwrap();
    let (url, page) = (daemon.wait_for_line("metrics on "), host.world.path("metrics"));
    Cmd::new("curl").args(["--fail", "--noproxy", "*", &url]).flag("--output", &page).ok();
    let promtool = project_root().join("target/tools/prometheus/usr/bin/promtool");
    Cmd::new(promtool).args(["check", "metrics"]).stdin(File::open(&page).unwrap()).ok();
    let page = fs::read_to_string(page).unwrap();
    for line in
        ["admissions_total 1", "refusals_total 1", r#"repaired_blocks_total{source="origin"} 256"#]
    {
        assert!(page.contains(&format!("\nrekindle_{line}\n")), "no {line} in\n{page}");
    }

    let log: Vec<Value> =
        daemon.stderr().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        log.iter().any(|line| line["message"] == "admitted" && line["version"] == 1),
        "{log:?}"
    );
    assert!(
        log.iter().any(|line| line["level"] == "WARN" && line["image"] == "absent:latest"),
        "{log:?}"
    );
}

#[test]
fn doctor_names_what_is_wrong() {
    let (host, _) = host(MIB, "");
    let failures = || {
        let report = host.rekindle("doctor").arg("--json").run().json();
        let findings = report["findings"].as_array().unwrap().iter();
        // Those two depend on the machine.
        let failed = findings.filter(|finding| {
            finding["ok"] == false
                && finding["subject"] != "KVM"
                && finding["subject"] != "default guest"
        });
        failed.map(|finding| finding["subject"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(failures(), [""; 0]);
    host.proxy.set(Fault::Away);
    assert_eq!(failures(), [format!("origin {}", host.proxy.url)]);
    fs::remove_file(&host.world.public_key).unwrap();
    assert_eq!(failures(), ["trust"]);
    fs::write(&host.config, "\ncache_limt = '1G'").unwrap();
    let report = host.rekindle("doctor").run().exits(1).stdout;
    assert!(report.contains("line 2: unknown field `cache_limt`"), "{report}");
}
