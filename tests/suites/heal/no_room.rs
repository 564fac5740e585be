//! The file system is full or read-only: verified bytes are served anyway, and the log says that
//! they could not be stored.

use std::fs;

use rekindle_e2e::blk::IoError;
use rekindle_e2e::{MIB, image};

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
