//! The publisher's side of keys: a second signature, and a key that only another program can use.

use std::fs;

use serde_json::json;

use crate::host::{Host, TOP_LEVEL};

#[test]
fn a_second_signature_changes_nothing_else_and_reaches_mirrors() {
    let host = Host::new();
    host.world.rekindle("keygen").arg("new").ok();
    let mirror = || {
        host.world
            .rekindle("mirror")
            .args(["--from", "repo", "--repo", "copy", "--json"])
            .ok()
            .json()
    };
    let list = || host.world.rekindle("list").args(["--repo", "repo", "--json"]).ok().stdout;
    mirror();
    let before = list();
    host.trust(TOP_LEVEL, "'new.pub'");
    let heal = || host.rekindle("heal").args(["web", "--origin", "copy"]).run();
    heal().refuses(4, &["not signed by a trusted key"]);

    let signed = host.cosign("web:1").arg("--json").ok().json();
    assert_eq!((&signed["changed"], &signed["channels"]), (&json!(true), &json!(["latest"])));
    assert!(before.contains(signed["release"].as_str().unwrap()) && list() != before);
    assert_eq!(host.cosign("web:1").arg("--json").ok().json()["changed"], false);
    assert_eq!(
        [mirror(), mirror()].map(|done| done["releases"].clone()),
        [json!(["web:1"]), json!([])]
    );
    heal().exits(0);
    host.trust(TOP_LEVEL, "'key.pub'");
    heal().exits(0);
}

#[test]
fn what_a_stranger_put_in_the_repository_is_not_signed() {
    let host = Host::new();
    for key in ["new", "stranger"] {
        host.world.rekindle("keygen").arg(key).ok();
    }
    let as_stranger =
        |command| host.world.rekindle(command).args(["--key", "stranger", "--repo", "repo"]);
    as_stranger("publish").args([&host.source(2), "--name", "web"]).ok();
    as_stranger("promote").arg("web:1").ok();
    host.cosign("web:2").run().refuses(1, &["web:2", "no key of --trust"]);
    host.cosign("web:3").run().refuses(1, &["no such release"]);
    let signed = host.cosign("web:1").arg("--json").ok();
    assert_eq!(signed.json()["channels"], json!([]));
    assert!(signed.stderr.contains("no key of --trust has signed web:latest"), "{signed}");
}

#[test]
fn an_outside_command_signs_with_a_key_that_rekindle_never_reads() {
    let host = Host::new();
    let shell = |line| host.world.command("sh").args(["-ec", line]).ok();
    shell("openssl genpkey -algorithm ed25519 -out kms; openssl pkey -in kms -pubout -out kms.pub");
    let openssl = "openssl pkeyutl -sign -rawin -inkey kms -in /dev/stdin";
    let with = |line: &str, words: &[&str]| {
        let command = host.world.rekindle(words[0]).args(&words[1..]);
        command.args(["--repo", "repo", "--key", "kms.pub", "--sign-command", line]).run()
    };
    let source = host.source(2);
    let publish = ["publish", &source, "--name", "web"];
    for (line, why) in [
        ("exit 7", "exit status: 7"),
        ("echo denied", "no signature"),
        (&openssl.replace("kms", "key"), "not that of --key"),
    ] {
        with(line, &publish).refuses(1, &["the signing command failed", why]);
    }
    assert_eq!(fs::read_dir(host.world.repo.join("web/releases")).unwrap().count(), 1);

    host.trust(TOP_LEVEL, "'kms.pub'");
    with(openssl, &publish).exits(0);
    assert_eq!(host.healed("web"), 2);
    with(&format!("{openssl} | base64"), &["sign", "web:1", "--trust", "key.pub"]).exits(0);
    with(openssl, &["promote", "web:1"]).exits(0);
    assert_eq!(host.healed("web"), 1);
}
