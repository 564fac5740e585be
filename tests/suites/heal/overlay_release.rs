//! `publish OVERLAY`.

use rekindle_e2e::blk::Io;
use rekindle_e2e::{KIB, MIB, image};
use serde_json::Value;

use crate::fixture::*;

const KEPT: &[&str] = &["--overlay", "overlay"];

/// Writes 1 MiB to a new overlay, discards some, and returns what the drive then holds.
fn write(host: &Host, mut model: Vec<u8>, seed: u64) -> Vec<u8> {
    let _ = std::fs::remove_file(host.world.path("overlay"));
    let size = model.len() as u64 + MIB;
    model.resize(size as usize, 0);
    let mut guest = host.guest(&[KEPT, &["--size", &size.to_string()]].concat());
    for (number, offset) in (0..).zip([512, 3 * MIB, 9 * MIB - 4096, size - 256 * KIB]) {
        let data = noise(256 * KIB, 10 * seed + number);
        guest.write(offset, &data).unwrap();
        model[offset as usize..][..data.len()].copy_from_slice(&data);
    }
    guest.run(Io::Discard { offset: seed * MIB, len: MIB }).unwrap();
    model[(seed * MIB) as usize..][..MIB as usize].fill(0);
    let publish = host.world.publish_command("overlay", "early").arg("--plaintext");
    publish.run().refuses(1, &["another drive is using it"]);
    guest.stop();
    model
}

fn publish(host: &Host, name: &str, flags: &[&str]) -> Value {
    host.world.publish_command("overlay", name).args(flags).arg("--json").ok().json()
}

fn host() -> Host {
    let mut host = Host::publishing(|path| image::noise(path, 16 * MIB + 100, 1));
    host.disk = None;
    host
}

fn padded(host: &Host) -> Vec<u8> {
    let mut bytes = host.bytes();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

#[test]
fn it_costs_what_was_written_and_outlives_its_image() {
    let mut host = host();
    let model = write(&host, padded(&host), 4);
    host.world
        .publish_command("overlay", "child")
        .run()
        .refuses(1, &["--encrypt-to", "--plaintext"]);
    let child = publish(&host, "child", &["--plaintext"]);
    assert!(child["added_bytes"].as_u64().unwrap() < 1152 * KIB, "{child}");
    assert_eq!(publish(&host, "child", &["--plaintext"])["changed"], false);
    assert_eq!(
        publish(&host, "whole", &["--plaintext", "--no-base"])["root_hash"],
        child["root_hash"]
    );

    host.image = "child";
    let model = write(&host, model, 6);
    publish(&host, "grandchild", &["--plaintext"]);
    for words in [&["delete", "web"][..], &["delete", "child"], &["prune", "--keep-retired", "0s"]]
    {
        host.world.rekindle(words[0]).args(&words[1..]).flag("--repo", &host.world.repo).ok();
    }
    host.world.publish_command("overlay", "late").arg("--plaintext").run().refuses(1, &["child:1"]);
    host.world.state = host.world.path("empty-host");
    host.image = "grandchild";
    host.guest(&[]).assert_reads(&model);
}

#[test]
fn it_is_refused_where_its_image_is() {
    let mut host = host();
    let model = write(&host, padded(&host), 4);
    publish(&host, "child", &["--plaintext"]);
    host.image = "child";
    write(&host, model, 6);
    publish(&host, "grandchild", &["--plaintext"]);
    host.image = "grandchild";
    for denied in ["web:1".to_owned(), host.release.disk().root_hash.to_string()] {
        host.configure(&format!("deny = ['{denied}']"));
        let heal = host.command("heal").flag("--config", "daemon.toml");
        heal.run().refuses(4, &["made from web:1", "deny-list"]);
    }

    // A release may retire the version that it was made from.
    publish(&host, "child", &["--plaintext", "--min-version", "2"]);
    for _ in 0..2 {
        host.world.host("heal", "child", &host.proxy.url).ok();
    }
    host.command("heal").run().refuses(4, &["made from child:1", "floor of 2"]);
    // What is made from that one is sound, and a further overlay of the retired version is not.
    let stale = host.world.publish_command("overlay", "child").arg("--plaintext");
    stale.run().refuses(1, &["made from child:1", "retired"]);
    host.image = "child";
    write(&host, vec![0; 18 * MIB as usize + 512], 8);
    publish(&host, "heir", &["--plaintext"]);
    host.world.host("heal", "heir", &host.proxy.url).ok();
}

#[test]
fn it_takes_over_nothing_from_a_forged_manifest() {
    let host = host();
    write(&host, padded(&host), 4);
    host.world.rekindle("keygen").arg("other").ok();
    let publish = || {
        let command = host.world.rekindle("publish").args(["overlay", "--name", "mine"]);
        command.args(["--key", "other", "--plaintext"]).flag("--repo", &host.world.repo)
    };
    publish().ok();

    let mut forged = host.release.manifest.clone();
    forged.process.get_or_insert_default().command = vec!["evil".into()];
    host.world.sign(&forged);
    publish().run().refuses(4, &["web:1", "--trust"]);
}
