//! What drives share: fetches, bandwidth and space.

use std::fs;
use std::time::Instant;

use rekindle_e2e::blk::{Io, IoError};
use rekindle_e2e::fleet::space_taken;
use rekindle_e2e::{Fault, KIB, MIB, Release, wait_until};

use crate::{LIMIT, NO_HEALER, host, publish, whole};

#[test]
fn many_drives_fetch_an_image_once_while_the_daemon_is_killed() {
    let (mut host, source) = host(48 * MIB, "heal_bandwidth = '16M'");
    let reads = [5 * MIB..6 * MIB, 0..MIB];
    let outcome = host.cold_start(&source, 16, &reads, &[MIB, 8 * MIB, 16 * MIB], true);
    assert_eq!((outcome.bad_reads, outcome.kills > 0), (0, true));
    assert!(outcome.origin_bytes < 54 * MIB, "{} bytes", outcome.origin_bytes);
}

#[test]
fn the_limit_holds_when_one_image_in_use_is_ten_times_the_cache() {
    let (mut host, source) = host(80 * MIB, "cache_limit = '8M'");
    let outcome = host.cold_start(&source, 2, &[0..40 * MIB, 40 * MIB..80 * MIB], &[], false);
    assert_eq!(outcome.bad_reads, 0);
    assert!((4 * MIB..=8 * MIB).contains(&outcome.peak_bytes), "{} bytes", outcome.peak_bytes);

    host.proxy.take_traffic();
    host.rekindle("heal").arg("web").run().refuses(1, &["web:1", "the cache is full"]);
    assert!(host.proxy.traffic().bytes() < 40 * MIB, "the healer fetched what it could not keep");
}

#[test]
fn the_least_recently_used_image_is_evicted_but_never_one_in_use() {
    let (mut host, _) = host(8 * MIB, "cache_limit = '31M'");
    for (name, seed) in [("old", 2), ("used", 3), ("new", 4)] {
        publish(&host, name, 8 * MIB, seed);
    }
    host.rekindle("heal").arg("web").ok();
    let _guest = host.attach("blk", "web", NO_HEALER);
    for name in ["used", "old", "used", "new"] {
        host.rekindle("heal").arg(name).ok();
    }
    assert_eq!(whole(&host), ["new:1", "used:1", "web:1"]);
    assert!(space_taken(&host.world.state) <= 31 * MIB);

    // The drive holds its image by itself, though the daemon that admitted it is gone.
    host.configure("cache_limit = '12M'");
    assert_eq!(whole(&host), ["web:1"]);
}

#[test]
fn healers_share_one_budget_and_guests_are_outside_it() {
    let (host, source) = host(4 * MIB, "heal_bandwidth = '64K'");
    publish(&host, "other", 4 * MIB, 2);
    let started = Instant::now();
    let (mut guest, _blk) = host.attach("blk-1", "web", &["--read-only"]);
    let _other = host.attach("blk-2", "other", &["--read-only"]);
    let fetched =
        |disk: usize| host.status()["disks"][disk]["traffic"]["fetched_bytes"].as_u64().unwrap();
    wait_until("both healers have had turns", LIMIT, || fetched(0).min(fetched(1)) > 200 * KIB);
    // Each disk may be one request ahead of the budget.
    let (bytes, allowed) = (host.proxy.traffic().down, started.elapsed().as_secs_f64() * 65536.0);
    assert!(bytes < allowed as u64 + 200 * KIB, "{bytes} bytes in {:?}", started.elapsed());

    // If the guest had to share the budget, the other healer would get about as far as it.
    assert!(guest.read(0, 4 * MIB as usize) == Ok(fs::read(source).unwrap()));
    assert!(fetched(0) < 3 * MIB);
}

#[test]
fn an_overlay_at_its_quota_fails_new_writes_only() {
    let (host, _) = host(8 * MIB, "overlay_quota = '2M'");
    let block = [7; 64 * KIB as usize];
    for (name, own_quota, quota) in [("a", "1G", 2 * MIB), ("b", "1M", MIB)] {
        let flags = ["--overlay", &format!("{name}.overlay"), "--quota", own_quota];
        let (mut guest, blk) = host.attach(name, "web", &flags);
        // Zeroing first must not buy free writes.
        guest.run(Io::WriteZeroes { offset: 0, len: 8 * MIB }).unwrap();
        let written = (0..8 * MIB)
            .step_by(block.len())
            .take_while(|&at| guest.write(at, &block).is_ok())
            .count();
        let taken = space_taken(&host.world.path(flags[1]));
        assert!(
            (quota - 128 * KIB..=quota).contains(&taken),
            "{taken} bytes after {written} writes"
        );
        wait_until("the log says why", LIMIT, || blk.stderr().contains("reached its quota"));

        assert_eq!(guest.write(0, &[8; 4096]).and(guest.flush()), Ok(()));
        assert_eq!(guest.write(7 * MIB, &block), Err(IoError));
        guest.run(Io::Discard { offset: 0, len: MIB / 2 }).unwrap();
        assert_eq!(guest.write(7 * MIB, &block), Ok(()));
    }
}

#[test]
fn space_that_is_kept_free_goes_to_neither_the_cache_nor_an_overlay() {
    let (host, source) = host(4 * MIB, "keep_free = '1000T'");
    let (mut guest, _blk) = host.attach("blk", "web", &["--overlay", "kept", "--heal", "off"]);
    assert!(guest.read(0, 4 * MIB as usize) == Ok(fs::read(source).unwrap()));
    assert_eq!(guest.write(0, &[1; 4096]), Err(IoError));
    assert!(space_taken(&host.world.state) < MIB);
}

#[test]
fn a_daemon_starts_with_its_origin_down_and_follows_the_channel_once_it_is_back() {
    let (mut host, first) = host(MIB, "refresh = '200ms'");
    host.rekindle("heal").arg("web").ok();
    host.proxy.set(Fault::Away);
    host.kill_daemon();
    let second = publish(&host, "web", MIB, 2);
    let (mut old, _blk) = host.attach("old", "web", NO_HEALER);

    host.proxy.set(Fault::None);
    wait_until("the channel is refreshed", LIMIT, || host.status()["images"][1]["version"] == 2);
    wait_until("a new drive gets version 2", LIMIT, || {
        host.attach("new", "web", NO_HEALER).0.read(0, MIB as usize)
            == Ok(fs::read(&second).unwrap())
    });
    host.kill_daemon();
    assert!(old.read(0, MIB as usize) == Ok(fs::read(first).unwrap()));
}

#[test]
fn a_known_release_that_the_floor_has_passed_does_not_block_its_channel() {
    let (host, _) = host(MIB, "");
    host.rekindle("heal").arg("web").ok();
    let source = host.world.path("second");
    fs::write(&source, [2; 4096]).unwrap();
    host.world.publish_command(&source, "web").flag("--min-version", "2").ok();
    host.rekindle("heal").arg("web:2").ok();
    assert_eq!(host.attach("blk", "web", NO_HEALER).0.read(0, 4096), Ok(vec![2; 4096]));
}

#[test]
fn a_client_that_locks_the_tree_stops_nobody() {
    let (host, _) = host(MIB, "");
    host.rekindle("heal").arg("web").ok();
    let domain = fs::read_dir(host.world.state.join("domains")).unwrap().next().unwrap().unwrap();
    let mut files =
        fs::read_dir(domain.path().join("trees")).unwrap().map(|file| file.unwrap().path());
    let tree =
        fs::File::open(files.find(|path| path.extension().unwrap() == "tree").unwrap()).unwrap();
    tree.lock().unwrap();
    assert!(host.attach("blk", "web", NO_HEALER).0.read(0, 4096).is_ok());
}

/// `run` holds a container image to one version, which must not keep the host from its channel.
#[test]
fn finding_the_program_to_run_follows_the_channel_or_a_kept_overlay() {
    let (host, _) = host(MIB, "");
    let run = |flags: &[&str]| {
        let run = host.rekindle("run").arg("web").args(flags).args(["--", "true"]);
        run.env("REKINDLE_GUEST_DIR", host.world.path("nowhere")).run()
    };
    run(&[]).refuses(1, &["default kernel"]);
    host.proxy.set(Fault::Away);
    drop(host.attach("blk", "web", &["--overlay", "kept", "--heal", "off", "--deadline", "2s"]));

    host.proxy.set(Fault::None);
    let source = host.world.path("second");
    fs::write(&source, [2; 4096]).unwrap();
    host.world.publish_command(&source, "web").flag("--min-version", "2").ok();
    host.rekindle("heal").arg("web").ok();
    run(&["--overlay", "kept"]).refuses(4, &["belongs to web:1", "floor of 2"]);
}

#[test]
fn a_cache_that_many_updates_have_passed_through_still_has_room() {
    let (host, _) = host(MIB, "cache_limit = '8M'");
    for seed in 2..14 {
        fs::remove_file(publish(&host, "large", 64 * MIB, seed)).unwrap();
        host.world.rekindle("prune").args(["--repo", "repo", "--keep-retired", "0s"]).ok();
        host.rekindle("heal").args(["large", "--disk", "disk"]).ok();
    }
    host.rekindle("remove").arg("large").ok();
    fs::remove_file(host.world.path("disk")).unwrap();
    publish(&host, "small", 4 * MIB, 1);
    host.rekindle("heal").arg("small").ok();
    assert!(space_taken(&host.world.state) <= 8 * MIB);
}

#[test]
fn an_update_that_is_being_staged_gives_way_to_a_guest() {
    let (host, source) = host(4 * MIB, "cache_limit = '8M'");
    let (mut guest, _blk) = host.attach("blk", "web", NO_HEALER);
    publish(&host, "next", 32 * MIB, 2);
    host.rekindle("stage").args(["next", "--wait"]).run().refuses(1, &["the cache is full"]);
    let bytes = fs::read(source).unwrap();
    assert!(guest.read(0, bytes.len()).unwrap() == bytes);
    host.proxy.set(Fault::Away);
    assert!(guest.read(0, bytes.len()).unwrap() == bytes);
}

#[test]
fn an_update_that_has_given_way_does_not_pass_for_whole() {
    let (host, _) = host(10 * MIB, "cache_limit = '16M'");
    publish(&host, "next", 8 * MIB, 2);
    host.proxy.set(Fault::StallAt(Release::open(&host.world.repo, "next", 1).frame(2047).unwrap()));
    host.rekindle("stage").arg("next").ok();
    let repaired = || host.status()["staging"][0]["repaired_blocks"].as_u64().unwrap();
    wait_until("all but its end is there", LIMIT, || repaired() >= 1920);
    let mut guest = host.attach("blk", "web", NO_HEALER);
    guest.0.read(0, 10 * MIB as usize).unwrap();
    drop(guest);

    host.proxy.set(Fault::None);
    wait_until("the job ends", LIMIT, || host.status()["staging"][0]["state"] != "fetching");
    host.rekindle("check").arg("next").run().exits(3);
    assert_eq!(host.status()["staging"][0]["state"], "failed");
    host.rekindle("stage").args(["next", "--wait"]).ok();
    host.rekindle("check").arg("next").ok();
}

#[test]
fn after_a_restart_a_daemon_follows_its_channels_unasked() {
    let (mut host, _) = host(MIB, "refresh = '200ms'");
    host.rekindle("heal").arg("web").ok();
    host.kill_daemon();
    publish(&host, "web", MIB, 2);
    wait_until("the channel is followed", LIMIT, || {
        host.status()["images"][1]["channels"][0] == "latest"
    });
}
