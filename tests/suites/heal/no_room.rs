//! The file system is full or read-only: verified bytes are served anyway, and the log says that
//! they could not be stored.

use std::fs;

use rekindle_e2e::blk::IoError;
use rekindle_e2e::fleet::space_taken;
use rekindle_e2e::{Fault, MIB, image};

use crate::fixture::*;
use crate::mounts::{Tmpfs, privately};

/// Puts the disk file and the state folder on a file system of their own.
fn confine(host: &mut Host, size: u64) -> Tmpfs {
    let tmpfs = Tmpfs::mount(host.world.path("tmpfs"), size);
    (host.disk, host.world.state) = (Some(tmpfs.0.join("disk")), tmpfs.0.join("state"));
    tmpfs
}

#[track_caller]
fn serves_and_reports(host: &Host, cause: &str) {
    let mut guest = host.guest(&["--read-only"]);
    guest.assert_reads(&host.bytes());
    guest.assert_reads(&host.bytes());
    guest.wait_for_log("could not be stored");
    guest.wait_for_log(cause);
    let log = guest.blk.stderr();
    assert!(log.lines().count() < 100, "{log}");
    guest.stop();
    let output = host.command("heal").run().exits(1);
    assert!(output.stderr.contains(cause), "{output}");
}

#[test]
fn it_fills_up_during_the_repair() {
    privately(|| {
        let mut host = Host::noise();
        let tmpfs = confine(&mut host, SIZE / 2);
        serves_and_reports(&host, "No space left");
        tmpfs.remount("size=64m");
        host.heal();
    });
}

#[test]
fn it_is_full_from_the_start() {
    privately(|| {
        let mut host = Host::mixed();
        let tmpfs = confine(&mut host, 16 * MIB);
        let filler = tmpfs.fill();
        serves_and_reports(&host, "No space left");
        fs::remove_file(filler).unwrap();
        host.heal();
    });
}

#[test]
fn the_healer_finishes_once_there_is_room_again() {
    privately(|| {
        let mut host = Host::noise();
        let tmpfs = confine(&mut host, SIZE / 2);
        let guest = host.guest(&["--read-only"]);
        guest.wait_for_log("No space left");
        tmpfs.remount("size=64m");
        host.wait_until_whole();
    });
}

#[test]
fn it_is_read_only_with_a_damaged_disk() {
    privately(|| {
        let mut host = Host::mixed();
        let tmpfs = confine(&mut host, 64 * MIB);
        host.heal();
        image::damage(host.disk(), 20, 2);
        tmpfs.remount("ro");
        serves_and_reports(&host, "Read-only file system");
        tmpfs.remount("rw");
        host.heal();
    });
}

#[test]
fn it_is_read_only_and_empty() {
    privately(|| {
        let mut host = Host::mixed();
        let tmpfs = confine(&mut host, 64 * MIB);
        tmpfs.remount("ro");
        serves_and_reports(&host, "Read-only file system");
    });
}

#[test]
fn a_daemon_that_started_without_room_stores_once_there_is_some() {
    privately(|| {
        let mut host = Host::noise();
        let tmpfs = confine(&mut host, 64 * MIB);
        host.disk = None;
        host.update(&noise(SIZE, 2), &["--min-version", "2"]);
        // Unlike a disk, it would make folders however full it is.
        tmpfs.remount("nr_inodes=1");
        let settings = "state_dir = 'tmpfs/state'\nsocket = 'daemon.sock'\ntrust = ['key.pub']";
        host.configure(&format!("{settings}\norigins = ['repo']"));
        let mut daemon = host.world.rekindle("daemon").flag("--config", "daemon.toml").spawn();
        daemon.wait_for_line("listening on ");
        let heal = || host.world.rekindle("heal").args(["web", "--config", "daemon.toml"]);
        heal().run().exits(1);

        tmpfs.remount("nr_inodes=1000");
        heal().ok();
        drop(daemon);
        host.proxy.set(Fault::Away);
        host.world.host("check", "web:2", &host.proxy.url).ok();
        host.world.host("heal", "web:1", &host.server.url).run().refuses(4, &["floor of 2"]);
    });
}

#[test]
fn idle_images_give_way_to_kept_and_throw_away_overlays() {
    privately(|| {
        let mut host = Host::noise();
        let _tmpfs = confine(&mut host, 64 * MIB);
        host.disk = None;
        let _daemon = host.start_daemon();
        for seed in 2..18 {
            host.update(&noise(SIZE, seed), &[]);
            host.heal();
        }
        let cached = space_taken(&host.world.state);
        assert!((32 * MIB..=48 * MIB).contains(&cached), "{cached} bytes");

        let data = noise(20 * MIB, 1);
        let kept = host.guest(&["--size", "20MiB", "--overlay", "tmpfs/overlay"]);
        let thrown_away = host.guest(&["--size", "20MiB"]);
        let mut guests = [kept, thrown_away];
        guests.iter_mut().for_each(|guest| guest.write(0, &data).unwrap());
        guests.iter_mut().for_each(|guest| guest.assert_reads(&data));
        assert!(space_taken(&host.world.state) < 24 * MIB, "both are on that file system");
    });
}

#[test]
fn a_guest_that_writes_without_end_leaves_room_for_the_next() {
    privately(|| {
        let mut host = Host::noise();
        let _tmpfs = confine(&mut host, 64 * MIB);
        host.disk = None;
        let _daemon = host.start_daemon();
        let mut noisy = host.guest(&["--size", "1GiB"]);
        assert_eq!(noisy.write(0, &noise(80 * MIB, 2)), Err(IoError));

        host.update(&noise(SIZE, 3), &[]);
        host.image = "web:2";
        let mut quiet = host.guest(&[]);
        quiet.assert_reads(&host.bytes());
        quiet.write(0, &noise(SIZE, 4)).unwrap();
        quiet.assert_reads(&noise(SIZE, 4));
    });
}

#[test]
fn a_full_overlay_fails_the_writes_of_its_own_guest_only() {
    privately(|| {
        let mut host = Host::mixed();
        let tmpfs = Tmpfs::mount(host.world.path("tmpfs"), MIB);
        let _daemon = host.start_daemon();
        let flags = ["--overlay", "tmpfs/overlay"];
        let (mut full, mut other) = (host.guest(&flags), host.guest(&["--overlay", "other"]));
        let (mut expected, data) = (host.bytes(), noise(2 * MIB, 2));
        full.write(0, &data[..8192]).unwrap();
        full.flush().unwrap();
        expected[..8192].copy_from_slice(&data[..8192]);

        assert_eq!(full.write(2 * MIB, &data), Err(IoError));
        full.wait_for_log("No space left");
        full.assert_reads(&expected[..2 * MIB as usize]);
        other.write(0, &data).unwrap();
        other.flush().unwrap();
        other.assert_reads(&data);

        tmpfs.remount("size=16m");
        full.write(2 * MIB, &data).unwrap();
        full.flush().unwrap();
        drop(full);
        expected[2 * MIB as usize..].copy_from_slice(&data);
        host.guest(&flags).assert_reads(&expected);
    });
}
