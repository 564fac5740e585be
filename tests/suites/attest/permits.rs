//! Permits come and go, and a trial run drafts a policy.

use std::fs::{self, File};

use rekindle_e2e::attested::{QUICK, Web, write_policy};
use rekindle_e2e::lab::Lab;
use rekindle_e2e::{Cmd, Output};
use rekindle_format::Digest;
use serde_json::json;

use crate::Fixture;
use crate::site::{Site, attester_of, status};

fn script(name: &str) -> String {
    format!("#!/bin/sh\necho {name} runs\n")
}

fn digest(name: &str) -> String {
    Digest::of(script(name).as_bytes()).to_string()
}

fn signed(site: &Site, command: Cmd) -> Cmd {
    command.flag("--name", "web").flag("--key", &site.host.key)
}

fn allow(site: &Site, name: &str) -> Cmd {
    fs::write(site.host.path(name), script(name)).unwrap();
    signed(site, site.host.rekindle("allow").arg(name))
}

fn revoke(site: &Site, permit: &str) -> Cmd {
    signed(site, site.host.rekindle("permits").args(["revoke", permit]))
}

fn id_in(output: Output) -> String {
    output.stdout.trim().rsplit(' ').next().unwrap().to_owned()
}

/// The guest gets each script in `/tmp`, and runs it.
fn run(lab: &Lab, site: &Site, web: &Web, names: &[&str]) {
    let line = |name| format!("printf '{}' >{name}; chmod +x {name}; ./{name}\n", script(name));
    let lines = String::from_iter(names.iter().copied().map(line));
    fs::write(site.host.path("lines"), format!("cd /tmp\n{lines}")).unwrap();
    let ssh = web.ssh_command(lab, &web.told("SSH host key: "), "sh");
    let said = ssh.stdin(File::open(site.host.path("lines")).unwrap()).ok().stdout;
    assert_eq!(said, String::from_iter(names.iter().map(|name| format!("{name} runs\n"))));
}

pub fn they_are_listed_and_revoked_and_a_run_drafts_a_policy(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    let kept = id_in(allow(&site, "kept").flag("--output", "kept.permit").ok());
    let web = site.boot(QUICK, 1, &["--permit", site.host.path("kept.permit").to_str().unwrap()]);
    let to = |command: Cmd| command.flag("--to", attester_of(&web)).run();
    let list = || site.host.rekindle("permits").arg("list").arg(attester_of(&web));

    to(allow(&site, "late").flag("--expires-in", "0"))
        .refuses(4, &["permit \"late\"", "expired at"]);
    let day =
        id_in(to(allow(&site, "day").args(["--expires-in", "1d", "--label", "a day"])).exits(0));
    to(allow(&site, "unused").flag("--output", "unused.permit")).exits(0);
    assert_eq!(list().arg("--json").ok().json()["permits"].as_array().unwrap().len(), 3);
    to(revoke(&site, "unused.permit")).exits(0);
    let listed = list().ok().stdout;
    assert!(listed.lines().count() == 3 && listed.contains(&format!("{kept}  kept")), "{listed}");

    run(lab, &site, &web, &["kept", "day"]);
    let verdict = site.attest(&web).ok().stdout;
    assert!(verdict.contains(&format!("permit {day} \"a day\" until 2")), "{verdict}");
    assert_eq!(site.attest(&web).arg("--json").ok().json()["permits"], status(&web)["permits"]);

    // A tenant need not rely on the host to have heard of a revocation.
    let attest_with = |more: &str| {
        let policy = write_policy(&site.host, "other", &format!("{}{more}", site.identity));
        site.host.rekindle("attest").arg(attester_of(&web)).flag("--policy", policy)
    };
    let revoked = format!("[run]\nrevoked_permits = ['{kept}']");
    attest_with(&revoked).run().refuses(4, &[&digest("kept"), "permit \"kept\"", "is revoked"]);

    to(revoke(&site, &kept)).exits(0);
    let violation = &status(&web)["violation"];
    assert_eq!(
        (&violation["digest"], &violation["file"]),
        (&json!(digest("kept")), &json!("/sysroot/tmp/kept"))
    );
    site.attest(&web).run().refuses(4, &[&digest("kept"), "permit \"kept\"", "is revoked"]);

    let draft = site.attest(&web).arg("--draft").ok().stdout;
    let line = |name| format!("    \"{}\", # \"/sysroot/tmp/{name}\"\n", digest(name));
    assert_eq!(draft, format!("[run]\ndigests = [\n{}{}]\n", line("kept"), line("day")));
    // With it, nothing is left to add.
    let again = attest_with(&draft).args(["--draft", "--json"]).ok().json();
    assert!(again["digests"].as_array().unwrap().iter().all(|it| it["file"] == ""), "{again}");
}

pub fn one_that_expires_after_its_file_has_run_stops_the_vm(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    let mut web = site.boot(QUICK, 1, &["--on-violation", "stop"]);
    let to = |command: Cmd| command.flag("--to", attester_of(&web)).ok();
    let first = id_in(to(allow(&site, "tool")));
    run(lab, &site, &web, &["tool"]);
    to(allow(&site, "tool").args(["--expires-in", "30s", "--label", "brief"]));
    to(revoke(&site, &first));
    let log = web.vm.process.wait().exits(4).stderr;
    let cause = format!("/tmp/tool\", sha256 {}, whose permit \"brief\" (", digest("tool"));
    assert!(log.contains(&cause) && log.contains(") expired at "), "{log}");
}

/// The attester alone, with no guest.
pub fn a_revoked_one_is_refused_by_name(Fixture(lab): &Fixture) {
    let host = lab.world();
    let signed = |command: Cmd| command.flag("--name", "web").flag("--key", &host.key);
    let allow = signed(host.rekindle("allow").arg("/bin/sh"));
    let id = id_in(allow.flag("--output", "permit").ok());
    let revoke = |permit| signed(host.rekindle("permits").args(["revoke", permit]));
    revoke("permit").flag("--output", "permit").run().refuses(1, &["--overwrite"]);
    revoke(&id[..16]).flag("--output", "other").run().refuses(1, &["neither an ID"]);
    revoke(&id).flag("--output", "revocation").ok();
    let attester = host.rekindle("attester").flag("--socket", "socket");
    let attester = attester.flag("--policy", write_policy(&host, "policy", ""));
    let attester = attester.flag("--permit", "revocation").flag("--permit", "permit");
    attester.run().refuses(1, &[&format!("the permit \"sh\" ({}) is revoked", &id[..16])]);
}
