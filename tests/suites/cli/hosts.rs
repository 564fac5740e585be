//! From a publisher's file to a host's disk.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::Duration;

use rekindle_e2e::{Fault, GIB, KIB, MIB, Proxy, World, image, project_root};

use super::{on_disk, publish};

#[test]
fn check_finds_what_heal_mends() {
    let world = World::new();
    let (_, source) = publish(&world, 1);
    let (server, disk) = (world.serve(), world.path("disk"));
    let run =
        |subcommand| world.host(subcommand, "os", &server.url).flag("--disk", &disk).arg("--json");

    run("check").run().exits(3);
    assert!(!disk.exists(), "check made a disk");
    run("heal").ok();
    image::assert_same(&source, &disk);
    assert_eq!(run("check").ok().json()["wrong_blocks"], 0);

    let damaged = image::damage(&disk, 10, 1);
    assert_eq!(run("check").run().exits(3).json()["wrong_blocks"], damaged.len());
    assert_eq!(image::differences(&source, &disk), damaged, "check changed the disk");
    assert_eq!(run("heal").ok().json()["repaired_blocks"], damaged.len());
    image::assert_same(&source, &disk);
}

#[test]
fn any_size_is_healed_to_the_byte() {
    let world = World::new();
    let (source, disk) = (world.path("source"), world.path("disk"));
    for size in [512 * KIB + 1, 1, 4096, 4097] {
        image::noise(&source, size, size);
        world.publish(&source, "os");
        on_disk(&world, "heal", "os").ok();
        image::assert_same(&source, &disk);
    }
}

#[test]
fn a_sparse_tebibyte_stays_sparse() {
    let world = World::new();
    let (source, size) = (world.path("source"), 1024 * GIB);
    image::sparse(&source, size, [0..5000, 77 * GIB..77 * GIB + MIB, size - 1..size], 1);
    let root_hash = world.publish(&source, "os").disk().root_hash;
    on_disk(&world, "heal", "os").ok();
    let disk = world.path("disk").metadata().unwrap();
    assert!(disk.len() == size && disk.blocks() * 512 < 16 * MIB, "{disk:?}");
    assert_eq!(world.publish(world.path("disk"), "copy").disk().root_hash, root_hash);
}

#[test]
fn a_running_daemon_fetches_for_the_commands() {
    let world = World::new();
    let (_, source) = publish(&world, 1);
    let server = world.serve();
    let (mut daemon, socket) = world.daemon(&server.url);
    // Only the daemon knows an origin and a key.
    let heal = world.rekindle("heal").arg("os").flag("--state-dir", &world.state);
    heal.flag("--disk", "disk").ok();
    image::assert_same(&source, &world.path("disk"));

    daemon.kill();
    assert_eq!(world.daemon(&server.url).1, socket, "a killed daemon needs no clean-up");
}

#[test]
fn a_healed_image_needs_no_origin() {
    let world = World::new();
    let (_, source) = publish(&world, 1);
    let server = world.serve();
    let proxy = Proxy::start(&server.url);
    let run = |subcommand, image| world.host(subcommand, image, &proxy.url);
    run("heal", "os").ok();

    for fault in [Fault::Away, Fault::Status(503), Fault::Stall] {
        proxy.set(fault);
        run("check", "os").ok();
        run("heal", "os:1").ok();
    }
    proxy.set(Fault::Away);
    run("export", "os").flag("--raw", "copy").ok();
    image::assert_same(&source, &world.path("copy"));
}

#[test]
fn a_state_folder_and_an_overlay_of_format_version_1_open() {
    let world = World::with_stored_files();
    let offline = |subcommand| world.host(subcommand, "fixture", world.path("no-origin"));
    offline("check").ok();
    offline("export").args(["--overlay", "overlay", "--raw", "written"]).ok();
    world.command("sha256sum").args(["--check", "written.sha256"]).ok();
    let floors = world.rekindle("floors").flag("--state-dir", &world.state).arg("--json");
    assert_eq!(floors.ok().json(), world.command("cat").arg("floors.json").ok().json());
}

#[test]
fn a_repository_of_format_version_1_opens() {
    let fixture = project_root().join("tests/fixtures/format-1");
    let mut world = World::new();
    (world.repo, world.public_key) = (fixture.join("repo"), fixture.join("key.pub"));
    on_disk(&world, "heal", "fixture").ok();
    let expected = fs::read_to_string(fixture.join("disk.sha256")).unwrap();
    assert_eq!(format!("{}  disk\n", image::sha256(&world.path("disk"))), expected);
}

#[test]
fn the_daemon_tells_systemd_once_it_listens() {
    let world = World::new();
    let manager = UnixDatagram::bind(world.path("notify")).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let daemon = world.daemon_command(&world.repo).env("NOTIFY_SOCKET", world.path("notify"));
    let _daemon = daemon.spawn();
    let mut message = [0; 64];
    let length = manager.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
    UnixStream::connect(world.state.join("daemon.sock")).unwrap();
}

#[test]
fn a_tilde_in_the_configuration_is_the_home_folder() {
    let world = World::new();
    publish(&world, 1);
    fs::create_dir(world.path("etc")).unwrap();
    let config = "trust = ['~/key.pub']\norigins = ['~/repo']\nstate_dir = '~/at-home'";
    fs::write(world.path("etc/host.toml"), config).unwrap();
    world.rekindle("heal").args(["os", "--config", "etc/host.toml"]).ok();
    assert!(world.path("at-home").is_dir() && !world.path("etc/~").exists());
}
