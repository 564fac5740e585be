//! Publishers that are killed or stopped, and the files that their commands write.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

use rekindle_e2e::{Cmd, World, image, wait_until};
use rekindle_format::DISK_STREAM;
use rekindle_format::snapshot::{MEMORY_STREAM, STATE_STREAM, Snapshot};
use rustix::process::Signal;
use serde_json::json;

use super::{on_disk, publish, source};

/// A publish that sends itself `signal` when its packs are staged.
fn interrupted(world: &World, seed: u64, signal: &str) -> Cmd {
    let sign = format!(
        "[ -e signalled ] || {{ touch signalled; kill -{signal} $PPID; }}
         openssl pkeyutl -sign -rawin -inkey key -in /dev/stdin"
    );
    let publish = world.rekindle("publish").arg(source(world, seed)).flag("--name", "os");
    publish.flag("--repo", &world.repo).flag("--key", "key.pub").flag("--sign-command", sign)
}

#[test]
fn a_prune_clears_all_that_a_killed_first_publish_left() {
    let world = World::new();
    assert!(!interrupted(&world, 1, "KILL").run().status.success());
    assert!(fs::read_dir(world.repo.join("os/.unfinished")).unwrap().count() > 1);
    fs::create_dir(world.repo.join("os/packs")).unwrap();
    fs::write(world.repo.join("os/packs").join("a".repeat(64)), "an orphan").unwrap();
    fs::create_dir(world.repo.join("foreign")).unwrap();
    world.rekindle("prune").flag("--repo", &world.repo).ok();
    let left = fs::read_dir(&world.repo).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(Vec::from_iter(left), ["foreign"]);
}

#[test]
fn a_stopped_publisher_is_named_and_loses_nothing() {
    let world = World::new();
    let mut stopped = interrupted(&world, 1, "STOP").limit(Duration::from_secs(300)).spawn();
    wait_until("the signal", Duration::from_secs(60), || world.path("signalled").exists());
    let second = world.publish_command(source(&world, 2), "os").limit(Duration::from_secs(200));
    let refusal = second.run().exits(1);
    let holder = format!("os is locked by process {} on ", stopped.id());
    assert!(refusal.stderr.contains(&holder) && refusal.stderr.contains("kill -CONT"), "{refusal}");

    stopped.signal(Signal::CONT);
    stopped.wait().exits(0);
    let (_, newest) = publish(&world, 2);
    on_disk(&world, "heal", "os:2").ok();
    image::assert_same(&newest, &world.path("disk"));
}

#[test]
fn keygen_replaces_a_key_only_when_told_to() {
    let world = World::new();
    let before = fs::read(&world.key).unwrap();
    world.rekindle("keygen").arg("key").run().refuses(1, &["\"key\" exists", "--overwrite"]);
    fs::set_permissions(&world.key, fs::Permissions::from_mode(0o644)).unwrap();
    world.rekindle("keygen").args(["key", "--overwrite"]).ok();
    assert_ne!(fs::read(&world.key).unwrap(), before);
    assert_eq!(world.key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    publish(&world, 1);
    on_disk(&world, "heal", "os").ok();
}

#[test]
fn a_patch_or_a_permit_replaces_only_its_like() {
    let world = World::new();
    fs::write(
        world.path("main.c"),
        "int answer(void) { return 1; } int main() { return answer(); }",
    )
    .unwrap();
    fs::write(world.path("fix.c"), "int answer(void) { return 2; }").unwrap();
    world.command("cc").args(["-rdynamic", "-Wl,--build-id", "-o", "program", "main.c"]).ok();
    symlink("notes", world.path("link")).unwrap();
    for (words, magic) in [
        ("patch service fix.c --program program", "rekindle-patch"),
        ("allow program --name os --key key", "rekindle-permit"),
    ] {
        let (command, rest) = words.split_once(' ').unwrap();
        let write = |output| world.rekindle(command).args(rest.split(' ')).flag("--output", output);
        fs::write(world.path("notes"), "precious").unwrap();
        for output in ["notes", "link", "key"] {
            let before = fs::read(world.path(output)).unwrap();
            write(output).run().refuses(1, &[output, "--overwrite"]);
            assert_eq!(fs::read(world.path(output)).unwrap(), before);
        }
        write("notes").arg("--overwrite").ok();
        write("link").ok();
        assert!(fs::read(world.path("notes")).unwrap().starts_with(magic.as_bytes()));
        assert!(world.path("link").is_symlink());
    }
}

#[test]
fn run_refuses_a_snapshot_past_a_limit() {
    let world = World::new();
    let machine = json!({ "config": { "machine-config": { "vcpu_count": 200 } } });
    let state =
        Snapshot { memory_size: 1, is_diff: false, drives: vec![], interfaces: vec![], machine };
    fs::write(world.path("state"), state.encode().unwrap()).unwrap();
    // `publish` would refuse it too, but takes a compressed file for a disk.
    world.command("gzip").arg("state").ok();
    let mut manifest = world.publish("state.gz", "warm").manifest;
    let stream = manifest.streams.remove(DISK_STREAM).unwrap();
    manifest.streams =
        [MEMORY_STREAM, STATE_STREAM].map(|name| (name.into(), stream.clone())).into();
    manifest.version = 2;
    world.sign(&manifest);
    world.host("run", "warm:2", &world.repo).run().refuses(1, &["200 vCPUs", "limit"]);
}
