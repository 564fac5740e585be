//! `exec` and `cp` do not get around a policy.

use std::fs;

use rekindle_e2e::attested::{QUICK, write_policy};
use rekindle_e2e::guest;

use crate::Fixture;
use crate::site::{Site, attester_of, await_state, status};

pub fn only_a_policy_lets_the_host_in(Fixture(lab): &Fixture) {
    let strict = Site::new(lab);
    let on_host = |site: &Site, words: &str| {
        let (command, rest) = words.split_once(' ').unwrap();
        let command = site.host.rekindle(command).flag("--state-dir", &site.host.state);
        command.args(rest.split(' ')).limit(guest::LIMIT).run()
    };
    let closed = strict.launch(QUICK, 1, &["--name", "vm"]);
    for words in ["exec vm true", "cp vm:/init stolen", "cp policy.toml vm:/"] {
        on_host(&strict, words).refuses(4, &["policy", "exec = true"]);
    }
    assert!(closed.vm.api.get("/vm/config")["vsock"].is_null());
    drop(closed);

    let policy = write_policy(
        &strict.host,
        "open.toml",
        &format!("{}\n[run]\nexec = true", strict.identity),
    );
    let strict_policy = strict.policy.clone();
    let site = Site { policy, ..strict };
    let web = site.boot(QUICK, 2, &["--name", "vm"]);
    assert_eq!(on_host(&site, "exec vm echo inside").exits(0).stdout, "inside\n");
    await_state(&web, "conforming");
    site.attest(&web).ok();
    for words in ["fork vm", "checkpoint vm --name saved --key key --repo saved --plaintext"] {
        on_host(&site, words).refuses(4, &["attested"]);
    }
    // A tenant who has not allowed it finds out.
    let verifier = site.host.rekindle("attest").flag("--policy", strict_policy);
    verifier.arg(attester_of(&web)).run().refuses(4, &["policy"]);

    // What comes in that way is measured like anything else.
    fs::write(site.host.path("intruder"), "#!/bin/sh\n").unwrap();
    on_host(&site, "cp intruder vm:/run").exits(0);
    on_host(&site, "exec vm chmod +x /run/intruder").exits(0);
    assert_eq!(status(&web)["state"], "conforming");
    on_host(&site, "exec vm /run/intruder");
    assert_eq!(status(&web)["violation"]["file"], "/run/intruder");
}
