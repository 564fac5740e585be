//! What a host refuses on trust: signatures, floors, expiry, and channels that go back.

use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, thread};

use rekindle_e2e::{Release, World, image};

use super::{on_disk, publish, source};

fn healed_version(world: &World, image: &str) -> u64 {
    on_disk(world, "heal", image).arg("--json").ok().json()["version"].as_u64().unwrap()
}

#[test]
fn a_wrong_key_is_refused_even_for_a_release_that_the_host_holds() {
    let mut world = World::new();
    publish(&world, 1);
    world.host("heal", "os", &world.repo).ok();
    world.rekindle("keygen").arg("other").ok();
    world.public_key = world.path("other.pub");
    for image in ["os", "os:1"] {
        for subcommand in ["heal", "check"] {
            on_disk(&world, subcommand, image).run().refuses(4, &["os", "trusted key"]);
        }
    }
    assert!(!world.path("disk").exists());
}

#[test]
fn a_changed_manifest_or_channel_is_refused() {
    let world = World::new();
    let (release, _) = publish(&world, 1);
    for (path, from, to) in [
        (world.repo.join("os/channels/latest"), "\"sequence\":1", "\"sequence\":2"),
        (release.path(), "\"min_version\":0", "\"min_version\":1"),
    ] {
        let signed = fs::read_to_string(&path).unwrap();
        fs::write(&path, signed.replace(from, to)).unwrap();
        on_disk(&world, "heal", "os").run().refuses(4, &["os", "changed after it was signed"]);
        fs::write(&path, signed).unwrap();
    }
    assert!(!world.path("disk").exists());
}

#[test]
fn a_signed_file_in_the_wrong_place_is_refused() {
    let world = World::new();
    let (first, _) = publish(&world, 1);
    let (second, _) = publish(&world, 2);
    let other = world.publish(source(&world, 3), "other");
    fs::copy(first.path(), second.path()).unwrap();
    fs::copy(other.path(), first.path()).unwrap();
    let channels = world.repo.join("other/channels");
    fs::copy(channels.join("latest"), channels.join("stable")).unwrap();
    for image in ["os", "os:1", "os:2", "other:stable"] {
        on_disk(&world, "heal", image).run().refuses(4, &[image]);
    }
}

#[test]
fn healing_raises_the_floor_and_checking_does_not() {
    let world = World::new();
    publish(&world, 1);
    let second = source(&world, 2);
    world.publish_command(&second, "os").flag("--min-version", "2").ok();
    let (third, newest) = publish(&world, 3);
    assert_eq!(third.manifest.min_version, 2);

    on_disk(&world, "check", "os:3").run().exits(3);
    world.host("export", "os:3", &world.repo).flag("--verity", "tree").ok();
    assert_eq!(healed_version(&world, "os:1"), 1);

    assert_eq!(healed_version(&world, "os"), 3);
    on_disk(&world, "heal", "os:1").run().refuses(4, &["os:1", "floor"]);
    world.promote_command("os:1").ok();
    on_disk(&world, "heal", "os").run().refuses(4, &["os", "floor"]);
    image::assert_same(&newest, &world.path("disk"));
    assert_eq!(healed_version(&world, "os:2"), 2);
    image::assert_same(&second, &world.path("disk"));
}

#[test]
fn an_expired_release_is_refused_even_when_it_is_healed() {
    let world = World::new();
    let source = source(&world, 1);
    world.publish_command(&source, "os").flag("--expires-in", "15s").ok();
    on_disk(&world, "heal", "os").ok();

    let expires = Release::open(&world.repo, "os", 1).manifest.expires.unwrap();
    let left = (UNIX_EPOCH + Duration::from_secs(expires)).duration_since(SystemTime::now());
    thread::sleep(left.unwrap_or_default());
    on_disk(&world, "heal", "os").run().refuses(4, &["os", "expired"]);
    world.promote_command("os:1").run().refuses(1, &["os:1", "expired"]);

    world.publish_command(&source, "os").flag("--expires-in", "30d").ok();
    assert_eq!(healed_version(&world, "os"), 2);
}

#[test]
fn only_the_signer_moves_a_channel_back() {
    let world = World::new();
    let channel = world.repo.join("os/channels/latest");
    let (_, first) = publish(&world, 1);
    let replay = fs::read(&channel).unwrap();
    world.publish_command(source(&world, 2), "os").flag("--channel", "canary").ok();
    assert_eq!(["os", "os:canary"].map(|image| healed_version(&world, image)), [1, 2]);
    world.promote_command("os:2").ok();
    assert_eq!(healed_version(&world, "os"), 2);

    let current = fs::read(&channel).unwrap();
    fs::write(&channel, replay).unwrap();
    assert_eq!(healed_version(&world, "os"), 2, "the origin replayed an old channel");

    fs::write(&channel, current).unwrap();
    world.promote_command("os:1").ok();
    assert_eq!(healed_version(&world, "os"), 1);
    image::assert_same(&first, &world.path("disk"));
}
