//! What a publisher shares with a base, and what it does not.

use std::fs;

use rekindle_e2e::updates::{BLOCK, Cost, Site};
use rekindle_e2e::{KIB, MIB, Release, World, image};
use serde_json::json;

use crate::fixture::Fixture;

pub fn a_change_costs_little_in_place_shifted_or_under_another_name(_: &Fixture) {
    let mut site = Site::mixed(96 * MIB);
    site.update("os", &[]);
    let is_cheap = |cost: Cost| {
        let Cost { repository, link, host } = cost;
        assert!(repository <= 3 * MIB / 2 && link <= MIB / 2 && host <= 6 * MIB, "{cost:?}");
    };
    site.change(5000, 64);
    is_cheap(site.update("os", &[]));
    site.insert(100, 64);
    is_cheap(site.update("os", &[]));
    site.insert(7, 64);
    is_cheap(site.update("app", &["--base", "os"]));
    site.new_host();
    site.heal("app");

    let unshared = site.publish("other", &[]);
    assert_eq!(
        (&unshared["base"], &unshared["added_bytes"]),
        (&json!(null), &unshared["packed_bytes"])
    );
    site.change(0, 1);
    assert_eq!(site.publish("other", &["--no-base"])["base"], json!(null));
    let manifest = fs::read_to_string(site.world.repo.join("other/releases/2")).unwrap();
    assert!(manifest.starts_with("rekindle-release 1\n"), "older hosts can read it");
}

pub fn a_long_history_keeps_few_packs_and_no_chain(_: &Fixture) {
    let mut site = Site::noise(8 * MIB);
    let first_read = |site: &Site| {
        site.new_host();
        site.proxy.take_traffic();
        assert!(
            site.attach("os").0.read(4 * MIB, BLOCK).unwrap() == site.bytes[4 << 20..][..BLOCK]
        );
        site.proxy.take_traffic().requests
    };
    site.publish("os", &[]);
    let requests = first_read(&site);
    for round in 0..80 {
        site.change(round * 20, 2);
        site.publish("os", &[]);
    }
    assert!(Release::open(&site.world.repo, "os", 81).packs().len() <= 65);
    assert!(first_read(&site) <= requests + 2);

    // Little by little, nearly all that the first packs hold is replaced.
    for round in 0..15 {
        site.change(round * 128, 127);
        site.publish("os", &[]);
    }
    site.prune();
    assert!(site.stored() < 12 * MIB, "{} bytes", site.stored());
    site.new_host();
    site.heal("os");
}

pub fn a_file_that_is_added_moves_few_others(_: &Fixture) {
    let world = World::new();
    for number in 0..3000 {
        let folder = world.path(&format!("root/{}", number / 20));
        fs::create_dir_all(&folder).unwrap();
        image::noise(&folder.join(number.to_string()), 20 * KIB, number);
    }
    world.publish("root", "os");
    let mut added = [0, 5, 9].map(|folder| {
        image::noise(&world.path(&format!("root/{folder}/new")), 10 * KIB, 5000 + folder);
        world.publish("root", "os").manifest.added_bytes()
    });
    added.sort_unstable();
    // The tree alone has 500 KiB.
    assert!(added[1] < 150 * KIB, "{added:?}");
}

pub fn a_base_must_be_trusted_and_an_implied_one_is_just_not_used(_: &Fixture) {
    let mut site = Site::noise(MIB);
    site.publish("os", &[]);
    site.world.rekindle("keygen").arg("second").ok();
    site.world.key = site.world.path("second");
    site.change(0, 1);
    let app = || site.publish_command("app");
    app().args(["--base", "os"]).run().refuses(4, &["os:1", "--trust"]);
    for base in ["os:2", "os:canary", "absent"] {
        app().args(["--base", base]).run().refuses(1, &[base, "no such release"]);
    }
    assert!(!site.world.repo.join("app").exists());
    assert_eq!(
        site.publish("app", &["--base", "os:1", "--trust", "key.pub"])["base"]["name"],
        "os"
    );
    assert_eq!(site.publish("os", &[])["base"], json!(null));
}

pub fn a_damaged_pack_is_not_handed_down(_: &Fixture) {
    let mut site = Site::noise(MIB);
    site.publish("os", &[]);
    for version in 1..=3 {
        let release = Release::open(&site.world.repo, "os", version);
        let pack = &release.packs()[0];
        match version {
            1 => image::damage_blocks(pack, &[9], 1),
            2 => fs::write(pack, "short").unwrap(),
            _ => fs::remove_file(pack).unwrap(),
        }
        site.change(0, 1);
        assert!(site.publish_command("os").ok().stderr.contains("not shared"));
        site.new_host();
        site.heal("os");
    }
    // Publishing the same again is how a release that has lost a pack is replaced.
    site.change(1, 1);
    site.publish("os", &[]);
    fs::remove_file(&Release::open(&site.world.repo, "os", 5).packs()[0]).unwrap();
    assert_eq!(site.publish("os", &[])["version"], 6);
    site.new_host();
    site.heal("os");
}

pub fn labels_and_what_is_shared_are_shown(_: &Fixture) {
    let mut site = Site::noise(MIB);
    site.publish("os", &[]);
    site.change(0, 4);
    let labels = ["--base", "os", "--label", "team=web", "--label", "note=a=b c"];
    let published = site.publish("app", &labels);
    assert_eq!(site.publish("app", &labels)["changed"], false);
    let shown = site.host("inspect", "app").arg("--json").ok().json();
    assert_eq!(shown, site.tend("inspect app:1 --json").ok().json());
    assert_eq!(shown["labels"], json!({"team": "web", "note": "a=b c"}));
    assert_eq!((&shown["base"]["name"], &shown["size"]), (&json!("os"), &json!(MIB)));
    assert_eq!(shown["added_bytes"], published["added_bytes"]);
    assert!((MIB - 16 * KIB..MIB).contains(&shown["shared_bytes"].as_u64().unwrap()), "{shown}");
    let text = site.host("inspect", "app").ok().stdout;
    assert!(text.contains("team=web") && text.contains("os:1"), "{text}");

    assert_eq!(site.publish("app", &["--label", "team=db"])["version"], 2);
    for label in ["team", "=x", "a b=c", "a=b\nc"] {
        site.publish_command("app").args(["--label", label]).run().exits(2);
    }
    site.tend("inspect app:9").run().refuses(1, &["app:9", "does not have it"]);
}

pub fn a_profile_keeps_its_blocks_together(_: &Fixture) {
    let mut site = Site::noise(4 * MIB);
    let root_hash = site.publish("os", &[])["root_hash"].as_str().unwrap().to_owned();
    let recording = format!("rekindle-profile 1\ndisk {root_hash}\n900 1\n5 1\n400 1\n");
    fs::write(site.world.path("profile"), recording).unwrap();
    let frames = |site: &Site, version| {
        let release = Release::open(&site.world.repo, "os", version);
        [900, 5, 400].map(|block| release.frame(block).unwrap())
    };
    site.publish("os", &["--profile", "profile"]);
    let together = frames(&site, 2);
    assert!(together.windows(2).all(|pair| pair[0].range.end == pair[1].range.start));
    site.change(0, 1);
    site.publish("os", &["--profile", "profile"]);
    assert_eq!(frames(&site, 3), together);
    site.heal("os");
}
