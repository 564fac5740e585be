//! Boot profiles: recorded by a drive, signed into a release, and fetched ahead of the guest.

use std::fs;

use rekindle_e2e::{Fault, Frame, KIB, MIB, image, wait_until};
use rekindle_format::layout;

use crate::fixture::*;

/// Scattered, and in no order that read-ahead could guess.
fn boot() -> Vec<u64> {
    (0..200).map(|step| step * 1237 % 1024).collect()
}

/// Version 2 has a profile of [`boot`]. The host has no disk.
fn host_with_profile() -> Host {
    let mut host = Host::noise();
    let mut guest = host.guest(&["--heal", "off", "--record-profile", "profile"]);
    boot().into_iter().chain(boot()).for_each(|block| drop(guest.block(block).unwrap()));
    drop(guest);
    let lines = fs::read_to_string(host.world.path("profile")).unwrap().lines().count();
    assert_eq!(lines, 2 + boot().len(), "a killed drive has written each read down, once");
    host.update(&host.bytes(), &["--profile", "profile"]);
    fs::remove_dir_all(&host.world.state).unwrap();
    fs::remove_file(host.disk()).unwrap();
    host.proxy.take_traffic();
    host
}

fn wait_for_the_profile(host: &Host) {
    let bytes = host.bytes();
    wait_until("the profile's blocks", LIMIT, || {
        let disk = fs::read(host.disk()).unwrap();
        boot().iter().all(|&block| block_of(&disk, block) == block_of(&bytes, block))
    });
}

#[test]
fn one_read_brings_the_whole_profile_in_few_requests_and_nothing_else() {
    let host = host_with_profile();
    let (mut guest, bytes) = (host.guest(NO_HEALER), host.bytes());
    guest.block(0).unwrap();
    wait_for_the_profile(&host);
    let traffic = host.proxy.take_traffic();
    assert!(traffic.requests < 40 && traffic.down < 200 * BLOCK + 200 * KIB, "{traffic:?}");
    host.proxy.set(Fault::Away);
    for block in boot() {
        assert!(guest.block(block).unwrap() == block_of(&bytes, block));
    }
}

#[test]
fn a_sound_disk_fetches_no_profile_and_damage_only_what_is_wrong() {
    let host = host_with_profile();
    host.heal();
    let mut guest = host.guest(NO_HEALER);
    host.proxy.take_traffic();
    guest.assert_reads(&host.bytes());
    assert_eq!(host.proxy.traffic().requests, 0);

    image::damage_blocks(host.disk(), &boot()[..10], 2);
    guest.block(boot()[0]).unwrap();
    wait_for_the_profile(&host);
    assert!(host.proxy.traffic().down < 15 * BLOCK, "{:?}", host.proxy.traffic());
}

#[test]
fn a_profile_that_is_spoiled_or_withheld_holds_up_no_read() {
    let host = host_with_profile();
    let (manifest, at) = (&host.release.manifest, host.release.disk().profile.unwrap().location);
    let pack = layout::pack(&manifest.name, &manifest.packs.0[0].sha256);
    let profile = Frame { pack, range: at.offset..at.end() };
    // The profile comes with the root node, so the host gets its tree first.
    host.command("check").run().exits(3);
    for fault in [Fault::Lie(profile.clone()), Fault::StallAt(profile)] {
        host.proxy.set(fault);
        host.guest(NO_HEALER).assert_reads(&host.bytes());
        fs::remove_file(host.disk()).unwrap();
    }
}

#[test]
fn a_profile_of_another_disk_is_named_and_does_no_harm() {
    let mut host = host_with_profile();
    let (bytes, source) = (noise(MIB + 512, 7), host.world.path("other"));
    fs::write(&source, &bytes).unwrap();
    let publish = host.world.publish_command(&source, "web").flag("--profile", "profile").ok();
    assert!(publish.stderr.contains("recorded on other content"), "{publish}");
    host.source = source;
    host.guest(NO_HEALER).assert_reads(&bytes);
    host.heal();
}

#[test]
fn what_is_no_recording_is_neither_published_nor_overwritten() {
    let host = Host::noise();
    let header = format!("rekindle-profile 1\ndisk {}\n", host.release.disk().root_hash);
    let publish =
        || host.world.publish_command(&host.source, "web").flag("--profile", "file").run();
    publish().refuses(1, &["cannot use the profile", "No such file"]);
    for (text, why) in [
        (header.clone() + "1 1\nseven\n", "line 4"),
        (header.replace("disk", "memory"), "no stream \"memory\""),
        ("precious\n".to_owned(), "does not start with"),
    ] {
        fs::write(host.world.path("file"), text).unwrap();
        publish().refuses(1, &["cannot use the profile", why]);
    }
    host.blk(&["--record-profile", "file"]).run().refuses(1, &["holds something else"]);
    assert_eq!(fs::read(host.world.path("file")).unwrap(), b"precious\n");
}
