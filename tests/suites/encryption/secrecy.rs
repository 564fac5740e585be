//! Who can learn what.

use std::collections::HashSet;
use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use rekindle_e2e::updates::{BLOCK, Site, files_in};
use rekindle_e2e::{Cmd, KIB, MIB, Release};
use rekindle_format::Digest;
use serde_json::{Value, json};

use crate::fixture::Fixture;

const NEEDLE: usize = 16;

/// What the `age` tool itself makes of a manifest's encrypted part.
fn unseal(site: &Site, version: u64, identity: &str) -> Option<Value> {
    let sealed = Release::open(&site.world.repo, "os", version).manifest.sealed.unwrap();
    fs::write(site.world.path("sealed"), BASE64_STANDARD.decode(sealed).unwrap()).unwrap();
    let output = Cmd::new("age").args(["-d", "-i", identity]).arg(site.world.path("sealed")).run();
    serde_json::from_str(&output.stdout).ok()
}

/// How often the needles occur in the repository's files and their paths, and in what it has sent.
fn count_found(site: &Site, needles: &HashSet<Vec<u8>>) -> usize {
    let files = files_in(&site.world.repo);
    let stored = files
        .iter()
        .flat_map(|it| [fs::read(it).unwrap(), it.as_os_str().as_encoded_bytes().to_vec()]);
    let all = stored.chain([site.proxy.take_recording()]);
    all.map(|bytes| bytes.windows(NEEDLE).filter(|it| needles.contains(*it)).count()).sum()
}

pub fn the_origin_has_neither_content_nor_digests(fixture: &Fixture) {
    let found = |flags: &[&str]| {
        let mut site = Site::mixed(2 * MIB);
        site.host_flags = vec!["--decrypt-with".to_owned(), fixture.path("alice")];
        site.proxy.record();
        let mut digests = Vec::<Digest>::new();
        let mut needles = HashSet::from([b"a-secret-label!!".to_vec()]);
        for _ in 0..2 {
            site.insert(5, 3);
            let report =
                site.publish("os", &[flags, &["--label", "note=a-secret-label!!"]].concat());
            site.heal("os");
            digests.push(report["root_hash"].as_str().unwrap().parse().unwrap());
            for span in site.bytes.chunks(128 * BLOCK) {
                let blocks = Vec::from_iter(span.chunks(BLOCK).map(Digest::of));
                digests.push(Digest::of(&Vec::from_iter(blocks.iter().flat_map(|it| it.0))));
                digests.extend(blocks);
            }
            needles.extend(site.bytes.chunks(512).map(|part| part[..NEEDLE].to_vec()));
        }
        needles.extend(
            digests
                .iter()
                .flat_map(|it| [it.0[..NEEDLE].to_vec(), it.to_string()[..NEEDLE].into()]),
        );
        count_found(&site, &needles)
    };
    assert!(found(&[]) > 2000, "the search finds them in a plain release");
    assert_eq!(
        found(&[
            "--encrypt-to",
            &fixture.recipient("alice"),
            "--decrypt-with",
            &fixture.path("alice")
        ]),
        0
    );

    // Nor can a guess be confirmed by publishing it.
    let site = fixture.site(Site::noise(MIB));
    let first = fs::read(&Release::open(&site.world.repo, "os", 1).packs()[0]).unwrap();
    site.publish("guess", &["--encrypt-to", &fixture.recipient("alice")]);
    let second = fs::read(&Release::open(&site.world.repo, "guess", 1).packs()[0]).unwrap();
    assert_eq!(
        first
            .chunks_exact(NEEDLE)
            .zip(second.chunks(NEEDLE))
            .filter(|(one, other)| one == other)
            .count(),
        1
    );
}

pub fn an_update_shares_and_a_removed_recipient_cannot_read_it(fixture: &Fixture) {
    let [alice, bob] = ["alice", "bob"].map(|name| fixture.path(name));
    let [to_alice, to_bob] = ["alice", "bob"].map(|name| fixture.recipient(name));
    let mut site = fixture.site(Site::mixed(32 * MIB));
    site.heal("os");
    let both = ["--encrypt-to", &to_alice, "--encrypt-to", &to_bob, "--decrypt-with", &alice];
    let added = site.publish("os", &both);
    assert_eq!(added["added_bytes"], 0, "a recipient is added for nothing");
    assert!(added["warnings"].to_string().contains("a new recipient can also read"), "{added}");
    let again = site.publish("os", &both);
    assert_eq!((&again["changed"], &again["warnings"]), (&json!(false), &json!([])));
    site.insert(9, 16);
    let cost = site.update("os", &both);
    assert!(cost.repository < 400 * KIB && cost.link < 100 * KIB && cost.host < MIB, "{cost:?}");

    site.change(0, 16);
    assert_eq!(
        site.publish("os", &["--encrypt-to", &to_bob, "--decrypt-with", &alice])["version"],
        4
    );
    site.host("heal", "os:4").run().refuses(4, &["wrong one"]);
    assert_eq!(unseal(&site, 4, &alice), None);
    let keys = |version, identity| unseal(&site, version, identity).unwrap()["keys"].clone();
    let newest = Release::open(&site.world.repo, "os", 4).manifest.packs.0.pop().unwrap();
    let key = keys(4, &bob)[newest.sha256.to_string()].as_str().unwrap().to_owned();
    assert!((1..=3).all(|version| !keys(version, &alice).to_string().contains(&key)));

    site.host_flags[1] = bob;
    site.new_host();
    site.heal("os");
    let shown = site.host("inspect", "os").arg("--json").ok().json();
    assert_eq!((&shown["recipients"], &shown["encrypted"]), (&json!([to_bob]), &json!(true)));

    site.change(0, 1);
    let output = site.publish_command("os").args(["--encrypt-to", &to_bob]).ok();
    assert!(output.stderr.contains("--decrypt-with"), "{output}");
    site.heal("os");
}

pub fn forgetting_the_flag_leaks_nothing(fixture: &Fixture) {
    let mut site = fixture.site(Site::noise(MIB));
    site.change(0, 1);
    let before = files_in(&site.world.repo);
    let with_key = |name| site.publish_command(name).flag("--decrypt-with", fixture.path("alice"));
    with_key("os").run().refuses(1, &["--encrypt-to", "--plaintext"]);
    with_key("app").args(["--base", "os"]).run().refuses(1, &["--encrypt-to"]);
    with_key("app").args(["--base", "os", "--plaintext"]).run().refuses(1, &["--encrypt-to"]);
    assert_eq!(files_in(&site.world.repo), before);

    site.tend("delete os").ok();
    with_key("os").run().refuses(1, &["--encrypt-to", "--plaintext"]);
    with_key("os").arg("--plaintext").ok();
    site.host_flags.clear();
    site.heal("os");
}

/// Its folder may be a network share, whose server sees even files without a name.
pub fn no_plaintext_passes_through_the_repository(fixture: &Fixture) {
    let site = Site::noise(MIB);
    site.world.command("gzip").args(["-k", "source"]).ok();
    let nameless_files = |name, flags: &[&str]| {
        let log = site.world.path("calls");
        let strace = Cmd::new("strace").args(["-f", "-e", "trace=open,openat"]).flag("-o", &log);
        site.world.publish_command("source.gz", name).args(flags).under(strace).ok();
        let calls = fs::read_to_string(log).unwrap();
        calls.lines().filter(|it| it.contains("O_TMPFILE") && it.contains(".unfinished")).count()
    };
    assert!(nameless_files("plain", &[]) > 0, "a compressed source is unpacked there");
    assert_eq!(nameless_files("os", &["--encrypt-to", &fixture.recipient("alice")]), 0);
}

pub fn a_plain_base_is_shared_only_when_it_is_named(fixture: &Fixture) {
    let mut site = Site::mixed(4 * MIB);
    site.host_flags = vec!["--decrypt-with".to_owned(), fixture.path("alice")];
    site.publish("os", &[]);
    site.change(7, 2);
    let recipient = fixture.recipient("alice");
    assert!(
        site.publish("app", &["--encrypt-to", &recipient, "--base", "os"])["added_bytes"].as_u64()
            < Some(20 * KIB)
    );
    site.heal("app");
    assert_eq!(site.publish("os", &["--encrypt-to", &recipient])["base"], json!(null));
    assert_eq!(count_found(&site, &[site.bytes[7 * BLOCK..][..NEEDLE].to_vec()].into()), 0);
}

pub fn a_domain_without_the_key_gets_nothing(fixture: &Fixture) {
    let site = fixture.site(Site::noise(MIB));
    // Someone who knows the digests signs a tree of them, and has none of the blocks.
    site.publish("guess", &[]);
    let guess = Release::open(&site.world.repo, "guess", 1);
    let mut pack = fs::read(&guess.packs()[0]).unwrap();
    for frame in (0..256).filter_map(|block| guess.frame(block)) {
        pack[frame.range.start as usize..frame.range.end as usize].fill(0);
    }
    fs::write(&guess.packs()[0], pack).unwrap();

    let configure = |own: &str| {
        let domain = |name| format!("[domains.{name}]\ntrust = ['key.pub']\norigins = ['repo']\n");
        let text = format!("state_dir = 'state'\n{}{}{own}", domain("other"), domain("own"));
        fs::write(site.world.path("host.toml"), text).unwrap();
    };
    let heal = |image, domain| {
        site.world.rekindle("heal").args([image, "--domain", domain, "--config", "host.toml"])
    };
    let key = format!("decrypt_with = '{}'\n", fixture.path("alice"));
    configure(&key);
    let mut daemon = site.world.rekindle("daemon").args(["--config", "host.toml"]).spawn();
    daemon.wait_for_line("listening on ");
    heal("os", "own").ok();
    heal("os", "other").run().refuses(4, &["no key"]);
    heal("guess", "other").run().refuses(1, &["cannot be had"]);
    assert!(!daemon.kill().stderr.contains(&fixture.secret("alice")));

    configure(&(key + "public = true"));
    heal("os", "own").run().refuses(1, &["own", "decrypt_with"]);
    // What it decrypted earlier stays its own, and does not start without the key.
    configure("public = true");
    heal("guess", "other").run().refuses(1, &["cannot be had"]);
    heal("os", "own").run().refuses(4, &["no key"]);

    // Nor is it lent if the other domain's stored list of lenders names it.
    let disks = |domain| site.world.state.join("domains").join(domain).join("disks");
    let disk = files_in(&disks("own")).remove(0);
    let content = disk.file_stem().unwrap().to_str().unwrap();
    let map = Vec::from_iter((0..256u32).flat_map(|block| [1, block]).flat_map(u32::to_le_bytes));
    fs::write(disks("other").join(format!("{content}.map")), map).unwrap();
    let record = format!("{:383}\n", format!("{content}.own"));
    fs::write(disks("other").join(format!("{content}.lenders")), record).unwrap();
    heal("guess", "other").run().refuses(1, &["cannot be had"]);
}
