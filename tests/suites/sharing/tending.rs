//! `delete`, `prune` and `mirror`, where releases live on each other's packs.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use rekindle_e2e::updates::{Site, files_in};
use rekindle_e2e::{Cmd, KIB, MIB};
use serde_json::json;

use crate::fixture::Fixture;

/// `os` has three releases, and `app` is built on the last.
fn family() -> Site {
    let mut site = Site::noise(MIB);
    for first in [0, 10, 20] {
        site.change(first, 20);
        site.publish("os", &["--min-version", "1"]);
    }
    site.change(30, 20);
    site.publish("app", &["--base", "os"]);
    site
}

pub fn a_repository_can_be_emptied_and_its_names_used_again(_: &Fixture) {
    let mut site = family();
    site.change(0, 1);
    site.publish("os", &["--min-version", "4"]);
    site.heal("os");
    let deleted = site.tend("delete os --json").ok().json();
    assert_eq!(
        (&deleted["channels"], &deleted["versions"]),
        (&json!(["latest"]), &json!([1, 2, 3, 4]))
    );
    assert_eq!(deleted["shared_with"], json!(["app:1"]));
    let plan = site.tend("prune --keep-retired 0 --dry-run --json").ok().json();
    assert_eq!(site.prune()["images"], plan["images"]);
    site.host("heal", "app").ok();

    assert!(!site.tend("delete app").ok().stdout.contains("--no-base"));
    site.prune();
    assert!(site.stored() < KIB, "{:?}", files_in(&site.world.repo));
    assert_eq!(site.tend("list --json").ok().json(), json!({"images": []}));
    site.tend("delete app").run().refuses(1, &["has no image app"]);

    site.change(0, 200);
    site.publish_command("os").args(["--version", "4"]).run().refuses(1, &["was deleted"]);
    assert_eq!(site.publish("os", &[])["version"], 5);
    site.heal("os");

    // The same for a channel, and for the newest version.
    site.tend("delete os:latest").ok();
    site.tend("delete os:5").ok();
    site.change(0, 1);
    assert_eq!(site.publish("os", &[])["version"], 6);
    site.heal("os");
}

pub fn what_is_in_use_is_not_deleted(_: &Fixture) {
    let site = family();
    site.tend("promote os:2 --key key --channel stable").ok();
    site.tend("pin os:1").ok();
    let before = site.stored();
    for (what, words) in [
        ("os:2", &["os:2", "os:stable points"][..]),
        ("os:1", &["os:1", "pinned"]),
        ("os", &["os:1", "pinned"]),
        ("os:9", &["has no os:9"]),
        ("os:canary", &["has no os:canary"]),
        ("typo", &["has no image typo"]),
    ] {
        site.tend(&format!("delete {what}")).run().refuses(1, words);
    }
    assert_eq!(site.stored(), before);
    site.tend("delete os:stable").ok();
    let said = site.tend("delete os:2").ok().stdout;
    assert!(said.contains("shared with app:1 and 2 more") && said.contains("--no-base"), "{said}");
    site.prune();
    for release in ["os:1", "os:3", "app"] {
        site.host("heal", release).ok();
    }
}

pub fn a_prune_that_is_killed_or_runs_beside_publishers_loses_nothing(_: &Fixture) {
    let mut site = family();
    let kept = site.world.path("kept");
    site.change(0, 256);
    site.publish("os", &[]);
    Cmd::new("cp").arg("-a").args([&site.world.repo, &kept]).ok();
    let heals = |site: &Site| {
        site.new_host();
        site.host("heal", "app").ok();
        site.heal("os");
    };
    // At each of its deletions in turn.
    for count in 1.. {
        fs::remove_dir_all(&site.world.repo).unwrap();
        Cmd::new("cp").arg("-a").args([&kept, &site.world.repo]).ok();
        let inject = format!("inject=unlink,unlinkat:signal=KILL:when={count}");
        let strace = Cmd::new("strace").args(["-o", "/dev/null", "-e", &inject]);
        let was_killed =
            !site.tend("prune --keep-retired 0").under(strace).run().stdout.contains("freed");
        heals(&site);
        if !was_killed {
            assert!(count > 3);
            break;
        }
    }

    // Each `app` is built on a base that is replaced at once.
    let is_done = AtomicBool::new(false);
    let pruner = rekindle_e2e::World { repo: site.world.repo.clone(), ..Default::default() };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..2000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                pruner
                    .rekindle("prune")
                    .args(["--keep-retired", "0"])
                    .flag("--repo", &pruner.repo)
                    .ok();
            }
        });
        for round in 0..12 {
            site.change(round, 1);
            fs::write(site.world.path("next"), &site.bytes).unwrap();
            let mut app = site.world.publish_command("next", "app").args(["--base", "os"]).spawn();
            site.change(0, 256);
            site.publish("os", &[]);
            let output = app.wait();
            // Its base may go before it has taken hold. It then says so, and adds nothing.
            assert!(
                output.stdout.contains("published") || output.stderr.contains("os"),
                "{output}"
            );
            heals(&site);
        }
        is_done.store(true, Ordering::Relaxed);
    });
}

pub fn a_mirror_of_one_name_brings_the_packs_that_it_shares(_: &Fixture) {
    let mut site = family();
    let source = std::mem::replace(&mut site.world.repo, site.world.scratch.path("copy"));
    let mirror = |site: &Site, words| site.tend(words).flag("--from", &source).ok().json();
    assert_eq!(mirror(&site, "mirror app --json")["releases"], json!(["app:1"]));
    assert_eq!(site.prune()["images"][1]["freed_bytes"], 0);
    site.world.host("heal", "app", &site.world.repo).ok();
    site.assert_holds("app", &site.bytes);

    let packs = files_in(&site.world.repo.join("os/packs"));
    rekindle_e2e::image::damage_blocks(&packs[0], &[1], 1);
    assert_eq!(
        mirror(&site, "mirror app --verify --json")["copied_bytes"],
        packs[0].metadata().unwrap().len()
    );
    assert!(mirror(&site, "mirror --json")["copied_bytes"].as_u64().unwrap() < 100 * KIB);
}
