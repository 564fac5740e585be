//! Each mistake gets one line that names its cause, and the right exit status.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use rekindle_e2e::{Cmd, Fault, GIB, Proxy, World, image};

use super::{on_disk, publish, source};

/// Makes file modes count, for root too.
fn unprivileged(command: Cmd) -> Cmd {
    if !rustix::process::geteuid().is_root() {
        return command;
    }
    command.under(Cmd::new("setpriv").args(["--bounding-set=-all", "--inh-caps=-all"]))
}

#[test]
fn keygen_never_overwrites() {
    let world = World::new();
    assert_eq!(world.key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let pair = || [&world.key, &world.public_key].map(|path| fs::read(path).ok());
    let before = pair();
    let again = || world.rekindle("keygen").arg(&world.key).run();
    again().refuses(1, &["key", "never overwritten"]);
    assert_eq!(pair(), before);

    fs::remove_file(&world.key).unwrap();
    again().refuses(1, &["key.pub", "never overwritten"]);
    assert_eq!(pair(), [None, before[1].clone()]);
}

#[test]
fn a_file_that_is_not_the_right_key() {
    let mut world = World::new();
    let (_, source) = publish(&world, 1);
    for (key, trust, words) in [
        ("key.pub", "key", "this is a"),
        ("absent", "absent", "No such file"),
        ("source-1", "source-1", "source-1"),
        ("/dev/zero", "/dev/zero", "/dev/zero"),
    ] {
        (world.key, world.public_key) = (world.path(key), world.path(trust));
        world.publish_command(&source, "os").run().refuses(1, &[key, words]);
        on_disk(&world, "heal", "os").run().refuses(1, &[trust, words]);
    }
}

#[test]
fn a_source_that_is_no_raw_disk() {
    let world = World::new();
    let raw = source(&world, 1);
    let publish = |source: &str| world.publish_command(source, "os");
    File::create(world.path("empty")).unwrap();
    File::create(world.path("huge")).unwrap().set_len(1024 * GIB + 1).unwrap();
    for (source, words) in [
        ("absent", "No such file"),
        ("empty", "1 byte"),
        ("huge", "1 TiB"),
        ("/dev/zero", "not a file"),
    ] {
        publish(source).run().refuses(1, &[source, words]);
    }
    publish("source-1").arg("--zero-free").run().refuses(1, &["source-1", "not an ext4"]);
    publish("source-1").flag("--size", "1G").run().refuses(1, &["--size is for folders"]);

    for format in ["qed", "parallels"] {
        world.command("qemu-img").args(["convert", "-O", format]).arg(&raw).arg("my $disk").ok();
        let refusal = publish("my $disk").run().refuses(1, &["qemu-img convert", format]).stderr;
        let (_, advice) = refusal.split_once("convert it with: ").unwrap();
        world.command("sh").flag("-c", advice).ok();
        let converted = fs::read(world.path("disk.raw")).unwrap();
        assert!(converted.starts_with(&fs::read(&raw).unwrap()), "{advice}");
    }
    assert!(!world.repo.exists());
}

#[test]
fn a_version_that_is_taken_or_missing() {
    let world = World::new();
    publish(&world, 1);
    let taken = world.publish_command(source(&world, 2), "os").flag("--version", "1");
    taken.run().refuses(1, &["os:1", "already exists"]);
    world.promote_command("os:7").run().refuses(1, &["os:7", "no such version"]);
    world.promote_command("so:1").run().refuses(1, &["so:1", "no image"]);
    let server = world.serve();
    for image in ["so", "os:7", "os:nightly"] {
        on_disk(&world, "heal", image).run().refuses(1, &[image, "not found"]);
        world.host("heal", image, &server.url).run().refuses(1, &[image, &server.url, "404"]);
    }
}

#[test]
fn a_pack_that_is_cut_changed_or_missing() {
    let mut world = World::new();
    let (release, source) = publish(&world, 1);
    let (server, pack) = (world.serve(), &release.packs()[0]);
    let whole = fs::read(pack).unwrap();
    let mut changed = whole.clone();
    changed[release.frame(0).unwrap().range.start as usize] ^= 1;
    let cases: [(Option<&[u8]>, &str); 4] = [
        (Some(&whole[..whole.len() / 2]), "cut short"),
        (Some(&whole[..whole.len() - 1]), "cut short"),
        (Some(&changed), "does not match"),
        (None, "not found"),
    ];
    for (case, (contents, words)) in cases.into_iter().enumerate() {
        contents.map_or_else(|| fs::remove_file(pack), |bytes| fs::write(pack, bytes)).unwrap();
        for (kind, origin) in [world.repo.to_str().unwrap(), &server.url].into_iter().enumerate() {
            world.state = world.path(&format!("state-{case}-{kind}"));
            world.host("heal", "os", origin).run().refuses(1, &["os:1", origin, words]);
        }
    }

    // Publishing again is the cure.
    world.publish(&source, "os");
    on_disk(&world, "heal", "os:1").ok();
    image::assert_same(&source, &world.path("disk"));
}

#[test]
fn a_release_of_a_later_format() {
    let world = World::new();
    let (release, _) = publish(&world, 1);
    let text = fs::read_to_string(release.path()).unwrap();
    fs::write(release.path(), text.replace("rekindle-release 1", "rekindle-release 3")).unwrap();
    on_disk(&world, "heal", "os:1").run().refuses(1, &["os:1", "newer Rekindle"]);
}

#[test]
fn an_origin_that_is_missing() {
    let mut world = World::new();
    publish(&world, 1);
    let server = world.serve();
    let [away, silent] = [Fault::Away, Fault::Stall].map(|fault| {
        let proxy = Proxy::start(&server.url);
        proxy.set(fault);
        proxy
    });
    let with_password = away.url.replace("://", "://me:hunter2@");
    let cases = [
        (&*with_password, &*away.url, "refused"),
        (&silent.url, &silent.url, "answer"),
        ("nowhere", "nowhere", "not there"),
        ("ftp://127.0.0.1", "ftp://", "not supported"),
    ];
    // Commands wait half a minute for an origin, so these wait together.
    let mut hosts = 0..;
    let commands = cases.map(|(origin, _, _)| {
        world.state = world.path(&format!("state-{}", hosts.next().unwrap()));
        world.host("heal", "os", origin).spawn()
    });
    for (mut command, (_, origin, words)) in commands.into_iter().zip(cases) {
        let output = command.wait().refuses(1, &[origin, words]);
        assert!(!output.stderr.contains("hunter2"), "{output}");
    }
}

#[test]
fn a_folder_that_cannot_be_written() {
    let mut world = World::new();
    let (_, source) = publish(&world, 1);
    let locked = world.path("locked");
    fs::create_dir(&locked).unwrap();
    fs::set_permissions(&locked, Permissions::from_mode(0o555)).unwrap();
    let mut commands = vec![
        world.rekindle("keygen").arg("locked/key"),
        world.host("heal", "os", &world.repo).flag("--disk", "locked/disk"),
        world.host("export", "os", &world.repo).flag("--verity", "locked/tree"),
        world.host("blk", "os", &world.repo).flag("--socket", "locked/socket"),
    ];
    world.state = locked.join("state");
    commands.extend([on_disk(&world, "heal", "os"), world.daemon_command(&world.repo)]);
    world.repo = locked.join("repo");
    commands.push(world.publish_command(source, "os"));
    for command in commands {
        let output = unprivileged(command).run().refuses(1, &["locked/"]);
        assert!(output.stderr.to_lowercase().contains("permission denied"), "{output}");
    }
}

#[test]
fn a_port_or_socket_in_use() {
    let world = World::new();
    publish(&world, 1);
    let server = world.serve();
    let address = server.url.trim_start_matches("http://");
    let second = world.rekindle("serve").flag("--repo", &world.repo).flag("--listen", address);
    second.run().refuses(1, &[address, "in use"]);

    let blk = |socket| world.host("blk", "os", &server.url).flag("--socket", socket);
    let mut first = blk("blk.sock").spawn();
    first.wait_for_line("listening on ");
    blk("blk.sock").run().refuses(1, &["blk.sock", "in use"]);
    blk("key").run().refuses(1, &["key", "not a socket"]);
    assert!(first.is_running() && world.key.is_file());

    let (mut daemon, socket) = world.daemon(&server.url);
    world.daemon_command(&server.url).run().refuses(1, &[socket.to_str().unwrap(), "in use"]);
    assert!(daemon.is_running());
}

#[test]
fn wrong_usage() {
    let world = World::new();
    for (command, words) in [
        (world.rekindle("mend"), "mend"),
        (world.rekindle("heal"), "IMAGE"),
        (world.rekindle("heal").arg("../os"), "not a valid image name"),
        (world.publish_command("x", "Debian"), "not a valid image name"),
        (world.publish_command("x", "os").flag("--channel", "12"), "not a valid channel"),
        (world.publish_command("x", "os").flag("--size", "big"), "not a size"),
        (world.publish_command("x", "os").flag("--expires-in", "soon"), "not a period"),
        (world.promote_command("os"), "NAME:VERSION"),
        (world.serve_command().flag("--tls-cert", "x"), "--tls-key"),
        (world.host("export", "os", "x"), "--verity"),
    ] {
        let output = command.run().exits(2);
        assert!(output.stderr.contains(words) && output.stdout.is_empty(), "{output}");
    }
}
