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
    let state = |padding: usize| {
        let config = json!({ "machine-config": { "vcpu_count": 200 } });
        let machine = json!({ "config": config, "padding": " ".repeat(padding) });
        let state = Snapshot {
            memory_size: 1,
            is_diff: false,
            drives: vec![],
            interfaces: vec![],
            machine,
        };
        state.encode().unwrap()
    };
    // `publish` would refuse it too, but does not look at what an image holds, in whole sectors.
    fs::write(world.path("raw"), state(512 - state(0).len() % 512)).unwrap();
    world.command("qemu-img").args(["convert", "-O", "qcow2", "raw", "image"]).ok();
    let mut manifest = world.publish("image", "warm").manifest;
    let stream = manifest.streams.remove(DISK_STREAM).unwrap();
    manifest.streams =
        [MEMORY_STREAM, STATE_STREAM].map(|name| (name.into(), stream.clone())).into();
    manifest.version = 2;
    world.sign(&manifest);
    world.host("run", "warm:2", &world.repo).run().refuses(1, &["200 vCPUs", "limit"]);
}

#[test]
fn the_advice_on_a_key_in_another_format_works_when_typed() {
    let world = World::new();
    let source = super::source(&world, 1);
    let forms = r#"
        openssl pkey -in key -outform DER -out "it's \$DER"
        openssl pkey -in key -aes256 -passout pass:word -out locked
        openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out p256
        sed 's/ PRIVATE/ OPENSSH PRIVATE/' key >ssh
        sed 's/ PRIVATE/ ENCRYPTED SIGSTORE PRIVATE/' key >cosign"#;
    world.command("sh").flag("-ec", forms).ok();
    let rekindle = rekindle_e2e::binary("rekindle");
    let typed = |line: &str| {
        let line = format!("rekindle() {{ \"$0\" \"$@\"; }}; {line}");
        world.command("bash").flag("-ec", line).arg(&rekindle).arg(&source).ok()
    };
    let refusal = |key, name| {
        let publish =
            world.rekindle("publish").arg(&source).args(["--name", "os", "--repo", "repo"]);
        publish.flag("--key", key).run().refuses(1, &[name]).stderr
    };
    for (key, name) in [("it's $DER", "in DER"), ("locked", "encrypted")] {
        let refusal = refusal(key, name);
        // The password is typed at openssl's prompt.
        let flag =
            refusal.split_once("pass it as: ").unwrap().1.replace("pkey", "pkey -passin pass:word");
        typed(&format!("rekindle publish \"$1\" --name os --repo repo {flag}"));
    }
    for (key, name) in
        [("p256", "not an Ed25519"), ("ssh", "an SSH key"), ("cosign", "a cosign key")]
    {
        let advice = refusal(key, name).split('`').nth(1).unwrap().to_owned();
        typed(&format!("{advice}; rm signing-key signing-key.pub"));
    }
}

#[test]
fn a_source_comes_from_a_pipe() {
    let world = World::new();
    let source = super::source(&world, 1);
    let expected = world.publish_command(&source, "os").arg("--json").ok().json();
    let run = |line: &str| {
        let publish = "publish() { \"$0\" publish \"$1\" --name os --key key --repo repo --json; }";
        let shell = world.command("bash").flag("-c", format!("{publish}; {line}"));
        shell.arg(rekindle_e2e::binary("rekindle")).arg(&source).run()
    };
    for line in [
        "cat $1 | publish -",
        "publish - <$1",
        "gzip -1 <$1 | publish /dev/stdin",
        "cp $1 disk.raw; publish <(tar -c disk.raw)",
    ] {
        assert_eq!(run(line).exits(0).json()["release"], expected["release"], "{line}");
    }
    run("true | publish -").refuses(1, &["1 byte"]);
    run("mkdir etc; tar -c etc | head -c 512 | publish -").refuses(1, &["cut short"]);
    run("echo rekindle-patch | publish -").refuses(1, &["a live patch", "no pipe"]);
}
