//! Checkpoints that go wrong, and those that are refused.

use rekindle_e2e::{Cmd, MIB};

use crate::fixture::{Fixture, number};

pub fn each_leaves_the_guest_running_and_the_next_complete(fixture: &Fixture) {
    let site = fixture.site();
    let recipient = site.shell("age-keygen -o identity 2>/dev/null; age-keygen -y identity");
    let secret = format!("--encrypt-to {recipient}");
    site.start_database("db", "");
    site.checkpoint("db", &secret);
    let attempt = |flags: &str| site.checkpoint_command("db", &format!("{secret} --stop {flags}"));
    let note = |text: &str| {
        let script =
            format!("ask \"insert into notes values ('{text}');\"; echo {text} >>/data/log; sync");
        site.inside("db", &script);
    };

    note("killed");
    attempt("--key own.pub --repo repo").flag("--sign-command", "kill -9 $PPID").run();
    note("unsigned");
    let refused = attempt("--key own.pub --repo repo --sign-command false").run();
    refused.refuses(1, &["signing command"]);
    note("lost");
    attempt("--key own --repo oci+http://127.0.0.1:1/away").run().refuses(1, &["127.0.0.1:1"]);
    note("full");
    let script = r#"mkdir full; mount -t tmpfs -o size=$(($(du -sk repo | cut -f1) + 32))k full full
        cp -a repo/. full; mount --bind full repo; exec "$0" "$@""#;
    let cramped = Cmd::new("unshare").args(["--mount", "sh", "-ec", script]);
    attempt("--key own --repo repo").under(cramped).run().refuses(1, &["No space left"]);
    note("last");
    assert_eq!(site.shell("ls repo/saved/releases"), "1\n");

    // It shares with the one before, though it is given no identity.
    let sign = "openssl pkeyutl -sign -rawin -inkey own -in /proc/self/fd/0";
    let next = site.checkpoint_command("db", &format!("{secret} --key own.pub --repo repo"));
    let next = next.flag("--sign-command", sign).ok().json();
    assert!(next["base"]["name"] == "saved" && number(&next, "added_bytes") < 3 * MIB, "{next}");
    // Neither its image nor its last checkpoint need be where it goes.
    attempt("--key own --repo elsewhere").ok();

    let all = "killed,unsigned,lost,full,last";
    let settings = format!("decrypt_with = {:?}", site.path("identity"));
    for (repo, image, notes) in
        [("repo", "saved:1", ""), ("repo", "saved", all), ("elsewhere", "saved", all)]
    {
        let host = fixture.empty_host(&site, site.path(repo).to_str().unwrap(), &settings);
        host.rekindle("run -d --name vm").arg(image).ok();
        assert_eq!(host.notes_of_sound_database("vm"), notes);
        assert_eq!(host.inside("vm", "touch /data/log; paste -sd, /data/log").trim(), notes);
    }
}

pub fn a_host_says_why_it_will_not_resume(fixture: &Fixture) {
    let site = fixture.site();
    site.start("shared", "-v ./repo:/repo:ro");
    let plain = "--key own --repo repo --plaintext";
    site.checkpoint_command("shared", plain).run().refuses(1, &["shared", "volumes"]);
    site.rekindle("fork shared").run().refuses(1, &["shared", "volumes"]);
    site.rekindle("stop -t 0 shared").ok();
    site.rekindle("fork shared").run().refuses(1, &["not running"]);

    site.start("vm", "");
    site.checkpoint_command("vm", "--key own --repo repo").run().refuses(1, &["--encrypt-to"]);
    site.rekindle("fork vm --name vm").run().refuses(1, &["in use"]);
    site.checkpoint("vm", "--plaintext");
    let idle = site.checkpoint("vm", "--plaintext");
    assert!(number(&idle, "added_bytes") < 2 * MIB, "{idle}");
    // Another name never draws on the packs of the first.
    let other = site.rekindle(&format!("checkpoint vm --name box2 --json --stop {plain}"));
    assert_eq!(other.ok().json()["base"]["name"], "box");

    let host = fixture.empty_host(&site, &site.repo(), "deny = ['box:1']");
    host.rekindle("run -d saved").run().refuses(4, &["made from box:1", "deny-list"]);
    let host = fixture.empty_host(&site, &site.repo(), "");
    host.rekindle("run -d box2").run().refuses(4, &["may not sign box2"]);
    host.rekindle("run -d saved -p 80").run().refuses(1, &["had no network"]);
    site.shell(&format!("install -m 600 {:?} key; mkdir new; date >new/file", fixture.path("key")));
    site.rekindle("publish new --name box --min-version 2 --key key --repo repo").ok();
    host.rekindle("heal box").ok();
    host.rekindle("run -d saved").run().refuses(4, &["made from box:1", "floor of 2"]);
    assert!(host.vms().is_empty());
}
