//! The host holds each block once, and loses none that something needs.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use rekindle_disk::protocol::{Control, OpenRequest, Purpose, client};
use rekindle_e2e::blk::Client;
use rekindle_e2e::fleet::space_taken;
use rekindle_e2e::updates::{BLOCK, Site, files_in};
use rekindle_e2e::{Fault, KIB, Link, MIB, Process, Release, image};

use crate::fixture::Fixture;

fn files_named(site: &Site, extension: &str) -> Vec<PathBuf> {
    let all = files_in(&site.world.state).into_iter();
    all.filter(|file| file.extension().is_some_and(|it| it == extension)).collect()
}

/// What the disk files take.
fn held(site: &Site) -> u64 {
    files_named(site, "img").iter().map(|file| space_taken(file)).sum()
}

fn remove(site: &Site, release: &str) {
    site.host("remove", release).ok();
}

fn start_daemon(site: &Site, settings: &str) -> Process {
    let base =
        format!("state_dir = 'state'\ntrust = ['key.pub']\norigins = ['{}']\n", site.proxy.url);
    fs::write(site.world.path("host.toml"), base + settings).unwrap();
    let mut daemon = site.world.rekindle("daemon").args(["--config", "host.toml"]).spawn();
    daemon.wait_for_line("listening on ");
    daemon
}

fn by_daemon(site: &Site, words: &str) -> rekindle_e2e::Cmd {
    let mut words = words.split(' ');
    site.world.rekindle(words.next().unwrap()).args(words).args(["--config", "host.toml"])
}

pub fn any_history_of_updates_and_removals_loses_no_block(_: &Fixture) {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut site = Site::noise(2 * MIB);
    let mut on_host = BTreeMap::new();
    for round in 0..24 {
        match rng.bool() {
            true => site.change(rng.usize(..400), rng.usize(1..100)),
            false => site.insert(rng.usize(..400), rng.usize(1..40)),
        }
        let name = ["os", "app", "web"][rng.usize(..3)];
        let release = format!("{name}:{}", site.publish(name, &[])["version"]);
        site.heal(&release);
        on_host.insert(release, site.bytes.clone());
        while on_host.len() > rng.usize(1..6) {
            let release = rng.choice(Vec::from_iter(on_host.keys().cloned())).unwrap();
            remove(&site, &release);
            on_host.remove(&release);
            on_host.iter().for_each(|(release, bytes)| site.assert_holds(release, bytes));
        }
        let blocks = on_host.values().flat_map(|bytes| bytes.chunks(BLOCK));
        let distinct = (std::collections::BTreeSet::from_iter(blocks).len() * BLOCK) as u64;
        assert!(held(&site) <= distinct * 5 / 4, "round {round}: {} of {distinct}", held(&site));
    }
    let status = site.world.rekindle("status").args([
        "--json",
        "--state-dir",
        "state",
        "--trust",
        "key.pub",
    ]);
    assert!(status.ok().json()["images"].as_array().unwrap().iter().all(|it| it["whole"] == true));
    on_host.keys().for_each(|release| remove(&site, release));
    assert_eq!(files_named(&site, "img"), [] as [PathBuf; 0]);
}

pub fn a_running_guest_keeps_what_it_borrows_when_its_lender_is_evicted(_: &Fixture) {
    let mut site = Site::noise(8 * MIB);
    site.publish("os", &[]);
    let mut daemon = start_daemon(&site, "cache_limit = '24M'");
    by_daemon(&site, "heal os").ok();
    site.change(0, 1024);
    site.publish("os", &[]);
    let expected = site.bytes.clone();
    by_daemon(&site, "heal os").ok();
    let mut blk =
        by_daemon(&site, "blk os --read-only --heal off --deadline 2s --socket blk").spawn();
    blk.wait_for_line("listening on ");
    let mut guest = Client::connect(&site.world.path("blk"), true);

    for name in ["a", "b", "c"] {
        site.change(0, 2048);
        site.publish(name, &[]);
        by_daemon(&site, &format!("heal {name}")).ok();
    }
    assert_eq!(files_named(&site, "tree").len(), 2, "only os:2 and c:1 are left");
    assert!(held(&site) <= 17 * MIB, "{} bytes", held(&site));
    // It needs neither the origin nor the daemon.
    daemon.kill();
    assert!(guest.read(0, expected.len()).unwrap() == expected);
}

pub fn damage_to_a_lender_or_a_map_is_repaired(_: &Fixture) {
    let mut site = Site::noise(2 * MIB);
    site.update("os", &[]);
    let first = site.bytes.clone();
    let lender = files_named(&site, "img").remove(0);
    site.insert(3, 5);
    site.update("os", &[]);

    image::damage_blocks(&lender, &[10, 11, 300], 1);
    site.host("check", "os:2").run().exits(3);
    assert!(site.attach("os:2").0.read(0, site.bytes.len()).unwrap() == site.bytes);
    site.assert_holds("os:2", &site.bytes);
    site.proxy.take_traffic();
    site.host("heal", "os:1").ok();
    assert!(site.proxy.traffic().down < 4 * KIB, "its borrower has the blocks now");
    site.assert_holds("os:1", &first);

    for extension in ["map", "lenders"] {
        for file in files_named(&site, extension) {
            image::damage(&file, 100, 2);
        }
        assert!(site.attach("os:2").0.read(0, site.bytes.len()).unwrap() == site.bytes);
        assert!(site.heal("os:2").down < 4 * KIB, "{extension}");
    }
    fs::remove_file(lender).unwrap();
    site.heal("os:2");
}

pub fn a_missing_short_or_wrong_pack_gives_no_wrong_byte(_: &Fixture) {
    let mut site = Site::noise(MIB);
    site.publish("os", &[]);
    site.change(0, 128);
    site.publish("app", &["--base", "os"]);
    let pack = Release::open(&site.world.repo, "app", 1).packs().remove(0);
    let sound = fs::read(&pack).unwrap();
    let wrong = [&sound[..16], &sound[16 + BLOCK..], &sound[16..16 + BLOCK]].concat();
    for bytes in [None, Some(&sound[..sound.len() / 2]), Some(&wrong)] {
        bytes.map_or_else(|| fs::remove_file(&pack), |bytes| fs::write(&pack, bytes)).unwrap();
        site.new_host();
        let (mut guest, _blk) = site.attach("app");
        assert!(guest.read(0, BLOCK).unwrap() == site.bytes[..BLOCK]);
        assert!(guest.read(200 * BLOCK as u64, BLOCK).is_err());
        site.host("heal", "app").run().exits(1);
    }
    fs::write(pack, sound).unwrap();
    site.heal("app");
}

pub fn a_lost_delta_costs_only_the_leaves(_: &Fixture) {
    let mut site = Site::noise(8 * MIB);
    site.update("os", &[]);
    site.insert(1, 3);
    site.publish("os", &[]);
    let release = Release::open(&site.world.repo, "os", 2);
    site.proxy.set(Fault::Lie(release.locate(release.disk().delta.unwrap().location)));
    assert!((64 * KIB..128 * KIB).contains(&site.heal("os").down));
}

pub fn a_host_that_skipped_releases_still_fetches_little(_: &Fixture) {
    let mut site = Site::mixed(32 * MIB);
    site.update("os", &[]);
    for first in [100, 3000, 7000] {
        site.change(first, 2);
        site.publish("os", &[]);
    }
    let traffic = site.heal("os");
    assert!(traffic.bytes() < 64 * KIB, "{traffic:?}");
}

pub fn removing_newer_releases_makes_none_fetch_again(_: &Fixture) {
    let mut site = Site::noise(2 * MIB);
    for version in 1..=12 {
        site.change(version, 1);
        site.update("os", &[]);
    }
    (2..=12).for_each(|version| remove(&site, &format!("os:{version}")));
    site.change(13, 1);
    let cost = site.update("os", &[]);
    assert!(cost.link < 100 * KIB, "{cost:?}");
}

pub fn a_public_domain_lends_to_all_and_no_other_does(_: &Fixture) {
    let mut site = Site::noise(4 * MIB);
    site.publish("debian", &[]);
    site.world.rekindle("keygen").arg("tenant").ok();
    site.world.key = site.world.path("tenant");
    site.insert(0, 4);
    site.publish("app", &["--base", "debian", "--trust", "key.pub"]);
    let domain = |name: &str, key: &str| {
        format!("[domains.{name}]\ntrust = ['{key}.pub']\norigins = ['{}']\n", site.proxy.url)
    };
    let heal = |words| {
        site.proxy.take_traffic();
        let before = held(&site);
        by_daemon(&site, words).ok();
        (site.proxy.take_traffic().down, held(&site) - before)
    };
    let tenants = domain("one", "tenant") + &domain("two", "tenant") + &domain("base", "key");
    let daemon = start_daemon(&site, &tenants);
    heal("heal debian --domain base");
    assert!(heal("heal app --domain one").0 > 4 * MIB);
    drop(daemon);

    site.new_host();
    let _daemon = start_daemon(&site, &(tenants + "public = true\n"));
    heal("heal debian --domain base");
    for words in ["heal app --domain one", "heal app --domain two"] {
        let (fetched, stored) = heal(words);
        // Neither has the other's new blocks.
        assert!(
            (16 * KIB..32 * KIB).contains(&fetched) && stored <= 64 * KIB,
            "{fetched}, {stored}"
        );
    }
    by_daemon(&site, "remove debian --domain base").ok();
    site.proxy.set(Fault::Away);
    by_daemon(&site, "export app:1 --domain two --raw exported").ok();
    assert!(fs::read(site.world.path("exported")).unwrap() == site.bytes);
}

pub fn a_granted_client_is_handed_no_other_image(_: &Fixture) {
    let mut site = Site::noise(MIB);
    site.publish("private", &[]);
    site.change(0, 1);
    site.publish("web", &[]);
    let _daemon = start_daemon(&site, "");
    by_daemon(&site, "heal private").ok();
    by_daemon(&site, "heal web").ok();
    by_daemon(&site, "grant web --socket granted").ok();
    let lenders = |socket: &str, release: &str| {
        let request = Control::Open(OpenRequest::new(release.parse().unwrap(), Purpose::Start));
        match client::call(&site.world.path(socket), &request, Duration::from_secs(30)).unwrap().0 {
            Control::Opened(opened) => opened.lenders.iter().filter(|slot| **slot > 0).count(),
            other => panic!("{other:?}"),
        }
    };
    assert_eq!([lenders("state/daemon.sock", "web:1"), lenders("granted", "web:1")], [1, 0]);

    // It gets copies of those blocks, and borrows from its own image's other releases.
    fs::write(site.world.path("jail.toml"), "socket = 'granted'").unwrap();
    let heal = |release| {
        site.world.rekindle("heal").args([release, "--config", "jail.toml", "--json"]).ok().json()
    };
    assert_eq!(heal("web:1")["fetched_blocks"], 0);
    let before = held(&site);
    let mut next = site.bytes.clone();
    next[0] ^= 1;
    fs::write(site.world.path("next"), next).unwrap();
    site.world.publish("next", "web");
    assert_eq!(heal("web:2")["fetched_blocks"], 1);
    assert_eq!(lenders("granted", "web:2"), 1);
    assert!(held(&site) <= before + 16 * KIB);
}

pub fn a_channel_is_followed_among_more_than_the_daemon_polls(_: &Fixture) {
    let mut site = Site::noise(64 * KIB);
    site.update("first", &[]);
    let domain = fs::read_dir(site.world.state.join("domains")).unwrap().next().unwrap().unwrap();
    for number in 0..4096 {
        let channels = domain.path().join(format!("images/idle-{number}/channels"));
        fs::create_dir_all(&channels).unwrap();
        fs::write(channels.join("latest"), "").unwrap();
    }
    let _daemon = start_daemon(&site, "refresh = '1h'");
    let socket = site.world.path("state/daemon.sock");
    let request = Control::Open(OpenRequest::new("os".parse().unwrap(), Purpose::Start));
    let limit = Duration::from_secs(30);
    for version in 1..=2 {
        site.change(0, 1);
        site.publish("os", &[]);
        rekindle_e2e::wait_until("the new version", limit, || {
            let (reply, _) = client::call(&socket, &request, limit).unwrap();
            matches!(reply, Control::Opened(opened) if opened.version == version)
        });
    }
}

pub fn scattered_damage_takes_few_requests_to_a_far_origin(_: &Fixture) {
    let site = Site::noise(16 * MIB);
    site.publish("os", &[]);
    let heal = || {
        site.proxy.take_traffic();
        site.host("heal", "os").args(["--disk", "disk"]).ok();
        image::assert_same(&site.world.path("disk"), &site.world.path("source"));
        site.proxy.take_traffic()
    };
    heal();
    let damaged = image::damage(&site.world.path("disk"), 50, 1).len() as u64;
    site.proxy.shape(Some(Link { round_trip: Duration::from_millis(50), ..Link::FAST }));
    let far = heal();
    assert!(far.requests < damaged / 8, "{far:?}");
}
