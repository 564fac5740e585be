//! Which files a command may write over, and who may read those that it makes.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rekindle_e2e::{Cmd, MIB, image};

use crate::fixture::*;
use crate::mounts::{LoopDevice, Tmpfs, privately};

fn export(host: &Host, kind: &str, file: &str) -> Cmd {
    host.world.host("export", host.image, &host.proxy.url).flag(kind, file)
}

#[test]
fn a_file_that_is_no_disk_of_the_image_is_refused_and_unchanged() {
    let mut host = Host::mixed();
    let mut guest = host.guest(&["--overlay", "overlay"]);
    guest.write(0, &[7; 4096]).unwrap();
    guest.stop();
    fs::write(host.world.path("notes"), "buy milk\n").unwrap();
    fs::write(host.world.path("database"), noise(SIZE, 2)).unwrap();
    image::sparse(&host.world.path("sparse"), SIZE, Some(SIZE - 1..SIZE), 2);
    // Like another system of the same make, it has many of the image's blocks, but elsewhere.
    fs::write(host.world.path("cousin"), &host.bytes()[7 * BLOCK as usize..]).unwrap();
    fs::write(host.world.path("appended"), [host.bytes(), noise(MIB, 3)].concat()).unwrap();

    for name in ["key", "notes", "overlay", "database", "sparse", "cousin", "appended"] {
        let path = host.world.path(name);
        let before = fs::read(&path).unwrap();
        host.disk = Some(path.clone());
        let exports = ["--raw", "--verity"].map(|kind| export(&host, kind, name));
        for command in [host.command("heal"), host.blk(NO_HEALER)].into_iter().chain(exports) {
            command.run().refuses(1, &[name, "--overwrite"]);
            assert!(fs::read(&path).unwrap() == before, "{name} has changed");
        }
        host.command("heal").arg("--overwrite").ok();
        host.assert_whole();
    }
}

#[test]
fn a_blank_file_is_taken() {
    let host = Host::mixed();
    for (written, len) in [(0, 0), (0, SIZE), (SIZE, SIZE), (100, 3 * SIZE)] {
        fs::write(host.disk(), vec![0; written as usize]).unwrap();
        set_len(host.disk(), len);
        host.heal();
        fs::remove_file(host.disk()).unwrap();
        fs::remove_dir_all(&host.world.state).unwrap();
    }
}

#[test]
fn a_half_damaged_older_release_is_taken_on_a_new_host() {
    let mut host = Host::noise();
    image::copy(&host.source, host.disk());
    image::damage(host.disk(), 50, 2);
    for seed in 2..5 {
        host.update(&noise(SIZE / 2, seed), &[]);
    }
    host.heal();
    let status = host.operate("status").arg("--json").ok().json();
    assert_eq!(status["images"].as_array().unwrap().len(), 1, "{status}");
}

#[test]
fn a_file_that_was_healed_here_is_taken_in_any_state_but_its_successor_is_not() {
    let host = Host::mixed();
    host.heal();
    image::damage(host.disk(), 100, 2);
    host.heal();

    fs::remove_file(host.disk()).unwrap();
    fs::write(host.disk(), "another file").unwrap();
    host.command("heal").run().refuses(1, &["--overwrite"]);
    assert_eq!(fs::read(host.disk()).unwrap(), b"another file");
}

#[test]
fn a_file_does_not_become_the_hosts_by_being_read_or_by_its_device_number() {
    privately(|| {
        let mut host = Host::mixed();
        let tmpfs = Tmpfs::mount(host.world.path("tmpfs"), 2 * SIZE);
        host.disk = Some(tmpfs.0.join("database"));
        fs::write(host.disk(), noise(SIZE, 2)).unwrap();
        tmpfs.remount("ro");
        host.guest(NO_HEALER).assert_reads(&host.bytes());
        tmpfs.remount("rw");
        host.command("heal").run().refuses(1, &["--overwrite"]);

        let backing = host.world.path("backing");
        image::sparse(&backing, SIZE, [], 0);
        let device = LoopDevice::over(&backing);
        host.disk = Some(device.path.clone());
        host.command("heal").ok();
        image::damage(&backing, 100, 2);
        host.command("heal").ok();
        drop(device);
        fs::remove_file(&backing).unwrap();
        fs::write(&backing, noise(SIZE, 2)).unwrap();
        let device = LoopDevice::over(&backing);
        host.disk = Some(device.path.clone());
        host.command("heal").run().refuses(1, &["--overwrite"]);
    });
}

#[test]
fn an_export_replaces_only_its_like() {
    let host = Host::mixed();
    for (kind, name) in [("--raw", "raw"), ("--verity", "hashes")] {
        let path = host.world.path(name);
        export(&host, kind, name).ok();
        let output = fs::read(&path).unwrap();
        export(&host, kind, name).ok();

        image::damage_blocks(&path, &[1], 2);
        let changed = fs::read(&path).unwrap();
        export(&host, kind, name).run().refuses(1, &[name, "--overwrite"]);
        assert!(fs::read(&path).unwrap() == changed);
        export(&host, kind, name).arg("--overwrite").ok();
        assert!(fs::read(&path).unwrap() == output);
    }
}

#[test]
fn disks_overlays_and_exports_are_for_their_owner_alone() {
    let mut host = Host::mixed();
    let lax =
        |command: Cmd| command.under(Cmd::new("sh").args(["-c", r#"umask 0; exec "$@""#, "sh"]));
    lax(host.command("heal")).ok();
    lax(export(&host, "--raw", "raw")).ok();
    lax(export(&host, "--verity", "hashes")).ok();
    host.disk = None;
    Guest::start(lax(host.blk(&["--overlay", "overlay"])), false).stop();

    let mut placed = crate::state_folder::files(&host.world.state);
    placed.retain(|path| path.extension() == Some("img".as_ref()));
    assert_eq!(placed.len(), 1);
    for path in
        ["disk", "raw", "hashes", "overlay"].map(|it| host.world.path(it)).iter().chain(&placed)
    {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{path:?}");
    }
}
