//! Which keys a host trusts, for what and for how long; and what happens when that changes.

use std::fs;

use rekindle_e2e::{Fault, binary, project_root, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::host::{DOMAIN, Host, LIMIT, TOP_LEVEL};

#[test]
fn a_key_signs_only_its_names() {
    let host = Host::new();
    host.world.publish(host.source(1), "webmail");
    host.world.publish(host.source(1), "db");
    for way in [TOP_LEVEL, DOMAIN] {
        host.trust(way, "'key.pub'");
        host.healed("db");
        host.trust(way, "{ key = 'key.pub', images = ['web*'] }");
        assert_eq!(["web", "webmail"].map(|name| host.healed(name)), [1, 1]);
        host.heal("db").refuses(4, &["may not sign db"]);
        host.heal("db:1").refuses(4, &["may not sign db"]);
    }
}

#[test]
fn metrics_warn_before_a_key_or_a_release_expires() {
    let host = Host::new();
    host.publish(2).flag("--expires-in", "30d").ok();
    let key = "{ key = 'key.pub', expires = 2100-01-01 }";
    host.trust(TOP_LEVEL, key);
    let mut daemon = host.daemon();
    host.healed("web");
    host.assert_metrics(
        &mut daemon,
        &[r#"expiring{kind="key"} 0"#, r#"expiring{kind="release"} 0"#],
    );
    host.publish(3).flag("--expires-in", "13d").ok();
    host.healed("web");
    let status = host.status();
    let (domain, public) = (&status["keys"][0]["domain"], &status["keys"][0]["key"]);
    let expires = &status["images"][1]["expires"];
    host.assert_metrics(&mut daemon, &[
        r#"expiring{kind="release"} 1"#,
        &format!("key_expiry_timestamp_seconds{{domain={domain},key={public}}} 4102444800"),
        &format!(r#"image_expiry_timestamp_seconds{{domain={domain},image="web",version="3"}} {expires}"#),
    ]);
    host.publish(4).ok();
    host.healed("web");
    host.assert_metrics(&mut daemon, &[r#"expiring{kind="release"} 0"#]);

    drop(daemon);
    host.trust(&format!("expiry_warning = '99years'\n{TOP_LEVEL}"), key);
    let mut daemon = host.daemon();
    host.assert_metrics(&mut daemon, &[r#"expiring{kind="key"} 1"#]);
    assert!(matches!(host.finding("key "), (false, why) if why.contains("2100-01-01")));
    assert_eq!(host.healed("web"), 4);
    host.trust(TOP_LEVEL, "{ key = 'key.pub', expires = 2020-01-01 }");
    host.rekindle("reload").ok();
    host.heal("web").refuses(4, &["expired at 2020-01-01"]);
}

#[test]
fn a_denied_release_stops_starting_at_a_reload_and_its_vms_are_listed() {
    let host = Host::new();
    let second = host.publish(2).arg("--json").ok().json();
    let mut daemon = host.daemon();
    let (_first, mut guest) = (host.start("web:1", "off"), host.start("web", "off"));
    let pid = u64::from(guest.blk.id());
    for denial in [&json!("web:2"), &second["release"], &second["root_hash"]] {
        host.trust(&format!("deny = [{denial}]\n{TOP_LEVEL}"), "'key.pub'");
        assert_eq!(host.revoked(), [0; 0]);
        assert_eq!(
            host.rekindle("reload").arg("--json").ok().json()["revoked"][0]["drives"],
            json!([pid])
        );
        for image in ["web", "web:2"] {
            host.heal(image).refuses(4, &["deny-list"]);
            host.rekindle("stage").arg(image).run().refuses(4, &["deny-list"]);
        }
        assert_eq!((host.healed("web:1"), host.revoked()), (1, vec![pid]));
        host.assert_metrics(&mut daemon, &["revoked_drives 1"]);
        let text = host.rekindle("status").ok().stdout;
        assert!(text.contains("REVOKED") && text.contains(&format!(" {pid} ")), "{text}");

        host.trust(TOP_LEVEL, "'key.pub'");
        daemon.signal(Signal::HUP);
        wait_until("the reload", LIMIT, || host.revoked().is_empty());
    }
    assert!(host.shows(&mut guest, 2));
}

#[test]
fn a_reload_that_fails_changes_nothing_and_one_that_falls_short_says_so() {
    let host = Host::new();
    host.rekindle("reload").run().refuses(1, &["no daemon listens"]);
    let mut daemon = host.daemon();
    host.trust(&format!("deny = ['web:1']\n{TOP_LEVEL}"), "'key.pub', 'absent.pub'");
    host.rekindle("reload").run().refuses(1, &["nothing was reloaded", "absent.pub"]);
    assert_eq!(host.healed("web"), 1);
    host.assert_metrics(&mut daemon, &["last_reload_failed 1"]);

    host.trust(&format!("deny = ['web']\n{TOP_LEVEL}"), "'key.pub'");
    host.rekindle("reload").run().refuses(1, &["line 3", "NAME:VERSION"]);
    host.trust(&format!("cache_limit = '1G'\n{TOP_LEVEL}"), "'key.pub'");
    assert!(host.rekindle("reload").ok().stderr.contains("`cache_limit` has changed"));
    host.assert_metrics(&mut daemon, &["last_reload_failed 0"]);
}

#[test]
fn a_vm_of_a_revoked_key_runs_on_and_is_listed_even_by_the_next_daemon() {
    for way in [TOP_LEVEL, DOMAIN] {
        let host = Host::new();
        host.trust(way, "'key.pub'");
        let daemon = host.daemon();
        let mut guest = host.start("web", "off");
        host.trust(way, "");
        host.rekindle("reload").ok();
        assert_eq!(host.revoked(), [u64::from(guest.blk.id())]);
        host.heal("web").refuses(4, &["not signed by a trusted key"]);

        drop(daemon);
        let _daemon = host.daemon();
        assert!(host.shows(&mut guest, 1));
        assert_eq!(host.revoked(), [u64::from(guest.blk.id())]);
        host.heal("web:1").refuses(4, &["not signed by a trusted key"]);
    }
}

#[test]
fn a_key_is_rotated_under_running_vms_and_the_floor_stays() {
    for way in [TOP_LEVEL, DOMAIN] {
        let host = Host::new();
        host.world.rekindle("keygen").arg("new").ok();
        host.trust(way, "'key.pub'");
        let _daemon = host.daemon();
        host.publish_fix(2);
        let mut guest = host.start("web:2", "off");

        host.trust(way, "'key.pub', 'new.pub'");
        host.rekindle("reload").ok();
        host.cosign("web:1").ok();
        host.cosign("web:2").ok();
        assert_eq!(host.healed("web"), 2);

        host.trust(way, "'new.pub'");
        host.rekindle("reload").ok();
        assert_eq!(host.revoked(), [0; 0]);
        host.heal("web:1").refuses(4, &["floor of 2"]);
        if way == DOMAIN {
            host.proxy.set(Fault::Away);
        }
        assert!(host.shows(&mut host.start("web", "off"), 2) && host.shows(&mut guest, 2));
    }
}

/// Runs the shell blocks of a section of the manual, and takes its TOML for the host's trust.
fn follow_the_manual(host: &Host, heading: &str) -> String {
    let page = fs::read_to_string(project_root().join("docs/trust.md")).unwrap();
    let section = page.split_once(heading).unwrap().1.split("\n## ").next().unwrap();
    let path = format!("{}:/usr/bin:/bin", binary("rekindle").parent().unwrap().display());
    let mut said = String::new();
    for block in section.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("toml", text) => host.trust(&format!("{text}\norigins = ['ORIGIN']"), ""),
            ("sh", script) => {
                let shell = host.world.command("sh").args(["-ec", script]).env("PATH", &path);
                said += &shell.env("REKINDLE_CONFIG", "rekindle.toml").ok().stdout;
            }
            (kind, _) => panic!("a block of {kind}"),
        }
    }
    said
}

#[test]
fn the_manuals_steps_for_a_stolen_key_work() {
    let host = Host::with_tpm();
    fs::copy(&host.world.public_key, host.world.path("old.pub")).unwrap();
    host.trust(DOMAIN, "'old.pub'");
    let mut daemon = host.daemon();
    host.publish_fix(2);
    let mut honest = host.start("web:2", "off");
    host.publish_fix(999_999);
    host.healed("web");
    let taken = host.start("web", "off");
    host.heal("web:2").refuses(4, &["floor of 999999"]);
    host.copy("repo", "thief");
    host.copy("state", "old-state");

    let said = follow_the_manual(&host, "\n## A stolen key\n");

    assert!(said.contains("the floor of web was 999999, and is now 2"), "{said}");
    assert_eq!(host.revoked(), [u64::from(taken.blk.id())]);
    assert!(host.shows(&mut host.start("web", "off"), 2) && host.shows(&mut honest, 2));
    let from_thief =
        |image| host.rekindle("heal").args([image, "--origin", "thief", "--json"]).run();
    from_thief("web:999999").refuses(4, &["not signed by a trusted key"]);
    assert_eq!(from_thief("web").exits(0).json()["version"], 2);
    host.cosign("web:1").ok();
    host.heal("web:1").refuses(4, &["floor of 2"]);

    let logged = "set the floor of web in platform from 999999 to 2: the key was stolen";
    assert!(daemon.stderr().contains(logged), "{}", daemon.stderr());
    assert!(host.floors("").ok().stdout.contains(logged));
    host.assert_metrics(&mut daemon, &["floor_resets_total 2"]);

    drop(daemon);
    host.copy("old-state", "state");
    host.heal("web").refuses(4, &["not those that the TPM vouches for"]);
}
