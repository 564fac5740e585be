//! Keys that are missing, wrong or malformed, and what needs none.

use std::fs;

use rekindle_e2e::updates::{BLOCK, Site, files_in};
use rekindle_e2e::{MIB, Release};

use crate::fixture::Fixture;

pub fn no_key_or_a_wrong_one_is_refused_before_anything_is_written(fixture: &Fixture) {
    let mut site = fixture.site(Site::noise(MIB));
    let wrong = vec!["--decrypt-with".to_owned(), fixture.path("bob")];
    for (flags, words) in
        [(Vec::new(), "no key was given"), (wrong.clone(), "the key is the wrong one")]
    {
        site.host_flags = flags;
        for (subcommand, more) in [
            ("heal", &["--disk", "out"][..]),
            ("check", &[]),
            ("export", &["--raw", "out"]),
            ("blk", &["--socket", "socket", "--overlay", "out"]),
            ("run", &["--overlay", "out"]),
            ("stage", &[]),
            ("inspect", &[]),
        ] {
            site.host(subcommand, "os").args(more).run().refuses(4, &["os", words]);
        }
        site.tend("inspect os").args(&site.host_flags).run().refuses(4, &[words]);
    }
    assert!(!site.world.path("out").exists());
    assert!(files_in(&site.world.state.join("domains")).is_empty());

    let before = files_in(&site.world.repo);
    let publish = site.publish_command("os").flag("--encrypt-to", fixture.recipient("bob"));
    publish.args(&wrong).run().refuses(4, &["os:1", "wrong one"]);
    assert_eq!(files_in(&site.world.repo), before);

    // One file may hold several identities, as an editor saves it.
    let both = ["bob", "alice"].map(|name| fs::read_to_string(fixture.path(name)).unwrap());
    fs::write(site.world.path("both"), both.concat().replace('\n', "\r\n")).unwrap();
    site.host_flags[1] = "both".to_owned();
    site.heal("os");
}

pub fn malformed_keys_are_refused_and_never_shown(fixture: &Fixture) {
    let site = Site::noise(MIB);
    let secret = fixture.secret("alice");
    let recipient = fixture.recipient("alice");
    let is_discreet = |output: rekindle_e2e::Output| {
        assert!(
            !format!("{}{}", output.stdout, output.stderr).contains(&secret[20..50]),
            "a key is shown"
        );
    };
    for bad in ["", "age1", &recipient[..recipient.len() - 1], &secret, "ssh-rsa AAAA"] {
        let publish =
            site.publish_command("os").args(["--encrypt-to", &recipient, "--encrypt-to", bad]);
        let output = publish.run().exits(2);
        assert!(output.stderr.contains("recipient 2"), "{output}");
        is_discreet(output);
    }
    assert!(files_in(&site.world.repo).is_empty());

    site.publish("os", &["--encrypt-to", &recipient]);
    for (text, words) in
        [("", "no identity"), (&secret[..secret.len() - 1], "line 1"), (&recipient, "a recipient")]
    {
        fs::write(site.world.path("identity"), text).unwrap();
        is_discreet(
            site.host("heal", "os")
                .args(["--decrypt-with", "identity"])
                .run()
                .refuses(1, &["identity", words]),
        );
    }
    is_discreet(
        site.host("heal", "os")
            .args(["--decrypt-with", &secret])
            .run()
            .refuses(1, &["in place of a path"]),
    );
}

pub fn a_changed_byte_is_damage_like_any_other(fixture: &Fixture) {
    let site = fixture.site(Site::noise(MIB));
    site.world.rekindle("mirror").args(["--from", "repo", "--repo", "copy"]).ok();
    let pack = Release::open(&site.world.repo, "os", 1).packs().remove(0);
    let sound = fs::read(&pack).unwrap();
    // In the first block, and in the root node.
    for at in [100, sound.len() - 20] {
        let mut changed = sound.clone();
        changed[at] ^= 1;
        fs::write(&pack, changed).unwrap();
        site.new_host();
        assert!(site.attach("os").0.read(0, BLOCK).is_err());
        site.host("heal", "os").args(["--origin", "copy"]).ok();
        site.assert_holds("os", &site.bytes);
    }
}

pub fn a_repository_and_a_cache_are_tended_without_the_key(fixture: &Fixture) {
    let mut site = fixture.site(Site::noise(MIB));
    site.heal("os");
    let flags =
        ["--encrypt-to", &fixture.recipient("alice"), "--decrypt-with", &fixture.path("alice")];
    site.change(0, 1);
    site.publish("app", &[&flags[..], &["--base", "os"]].concat());
    site.tend("delete os").ok();
    site.prune();
    assert!(site.tend("list").ok().stdout.contains("encrypted"));
    site.world.rekindle("mirror").args(["--from", "repo", "--repo", "copy", "--verify"]).ok();
    site.world.host("heal", "app", "copy").args(&site.host_flags).ok();

    let removed = site.world.host("remove", "os", "copy").arg("--json").ok().json();
    assert!(removed["freed_bytes"].as_u64() > Some(0), "{removed}");
    site.assert_holds("app", &site.bytes);
    site.world.host("remove", "app", "copy").ok();
    assert!(
        !files_in(&site.world.state).iter().any(|it| it.extension().is_some_and(|it| it == "img"))
    );
}
