//! Our keys, signatures, trees and file systems, as the tools of others see them.

use std::fs;

use rekindle_e2e::{KIB, MIB, World, image};

use super::{on_disk, publish};

fn openssl(world: &World, arguments: &str) -> rekindle_e2e::Cmd {
    world.command("openssl").args(arguments.split(' '))
}

#[test]
fn openssl_reads_our_keys_and_verifies_our_signatures() {
    let world = World::new();
    let derived = openssl(&world, "pkey -in key -pubout").ok().stdout;
    assert_eq!(derived, fs::read_to_string(&world.public_key).unwrap());

    let (release, _) = publish(&world, 1);
    let verify = "pkeyutl -verify -rawin -pubin -inkey key.pub -in message -sigfile signature";
    for path in [release.path(), world.repo.join("os/channels/latest")] {
        let text = fs::read_to_string(path).unwrap();
        let (message, line) = text.split_at(text.rfind("ed25519 ").unwrap());
        let signature = line.split_whitespace().nth(2).unwrap();
        fs::write(world.path("signature"), hex::decode(signature).unwrap()).unwrap();
        for (message, status) in [(message, 0), (message.trim_end(), 1)] {
            fs::write(world.path("message"), message).unwrap();
            openssl(&world, verify).run().exits(status);
        }
    }
}

#[test]
fn we_use_the_keys_of_openssl() {
    let world = World::new();
    openssl(&world, "genpkey -algorithm ed25519 -out key").ok();
    openssl(&world, "pkey -in key -pubout -out key.pub").ok();
    let (_, source) = publish(&world, 1);
    on_disk(&world, "heal", "os").ok();
    image::assert_same(&source, &world.path("disk"));

    for (options, words) in
        [("ed448", "not an Ed25519"), ("ed25519 -aes128 -pass pass:abcd", "encrypted")]
    {
        openssl(&world, &format!("genpkey -out key -algorithm {options}")).ok();
        world.publish_command(&source, "os").run().refuses(1, &[words]);
    }
}

#[test]
fn veritysetup_accepts_our_trees_of_every_height() {
    let world = World::new();
    let (source, disk) = (world.path("source"), world.path("disk"));
    // No tree, then one, two and three levels.
    for size in [4 * KIB, 512 * KIB, 516 * KIB, 130 * MIB + 4 * KIB] {
        image::mixed(&source, size, size);
        let published = world.publish(&source, "os").disk().root_hash.to_string();
        let export = world
            .host("export", "os", &world.repo)
            .flag("--verity", "tree")
            .arg("--overwrite")
            .ok();
        let root_hash = export.stdout.trim_end();
        assert_eq!(root_hash, published);
        let format = world.command("veritysetup").args(["format", "--salt=-", "source", "theirs"]);
        assert!(format.ok().stdout.contains(root_hash));

        on_disk(&world, "heal", "os").ok();
        let verify = || world.command("veritysetup").args(["verify", "disk", "tree", root_hash]);
        verify().ok();
        image::damage_blocks(&disk, &[size / 4096 - 1], 1);
        assert!(!verify().run().status.success(), "{size} bytes");
    }
}

#[test]
fn e2fsck_accepts_a_published_folder_and_an_image_without_its_free_blocks() {
    let world = World::new();
    fs::create_dir_all(world.path("root/etc")).unwrap();
    fs::write(world.path("root/etc/motd"), "hello").unwrap();
    image::noise(&world.path("root/gone"), 4 * MIB, 1);
    let debugfs = |request| world.command("debugfs").args(["-wR", request, "disk"]).ok().stdout;
    let heal_and_inspect = || {
        on_disk(&world, "heal", "os").ok();
        world.command("e2fsck").args(["-fn", "disk"]).ok();
        assert_eq!(debugfs("cat /etc/motd"), "hello");
    };

    let report = world.publish_command("root", "os").args(["--size", "32M", "--json"]).ok().json();
    assert!(report["size"] == 32 * MIB && report["packed_bytes"].as_u64() > Some(4 * MIB));
    heal_and_inspect();

    debugfs("rm /gone");
    fs::rename(world.path("disk"), world.path("used")).unwrap();
    let report = world.publish_command("used", "os").args(["--no-base", "--json"]).ok().json();
    assert!(report["packed_bytes"].as_u64().unwrap() < MIB, "{report}");
    heal_and_inspect();
    let publish = |flag| world.publish_command("used", "os").args([flag, "--json"]).ok().json();
    assert_eq!(publish("--zero-free")["release"], report["release"]);
    publish("--keep-free");
    on_disk(&world, "heal", "os").ok();
    image::assert_same(&world.path("used"), &world.path("disk"));
}
