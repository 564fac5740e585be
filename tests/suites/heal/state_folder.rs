//! Damage to the state folder. All of it is a hint, except the floors, which are kept twice.

use std::fs;
use std::path::{Path, PathBuf};

use rekindle_e2e::{Cmd, Fault, image};

use crate::fixture::*;

const FLOORS: [&str; 2] = ["floors.a", "floors.b"];

type Damage = (&'static str, fn(&Path));

const DAMAGES: [Damage; 6] = [
    ("overwritten", |path| fs::write(path, noise(size(path).clamp(1, SIZE), 2)).unwrap()),
    ("changed in one bit", |path| {
        let mut bytes = fs::read(path).unwrap();
        let first = bytes.iter().position(|&byte| byte != 0).unwrap_or(0);
        bytes.iter_mut().skip(first + 20).take(1).for_each(|byte| *byte ^= 1);
        fs::write(path, bytes).unwrap();
    }),
    ("cut short", |path| set_len(path, size(path).min(100) / 2)),
    ("deleted", |path| fs::remove_file(path).unwrap()),
    ("made a folder", |path| fs::remove_file(path).and_then(|()| fs::create_dir(path)).unwrap()),
    ("made a FIFO", |path| {
        fs::remove_file(path).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o600.into()).unwrap();
    }),
];

fn size(path: &Path) -> u64 {
    path.metadata().unwrap().len()
}

pub fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// A host whose floor is 2, with its disk file in its state folder.
fn with_floor() -> Host {
    let mut host = Host::publishing(|path| image::mixed(path, SIZE / 4, 1));
    host.disk = None;
    host.update(&host.bytes().repeat(2), &["--min-version", "2"]);
    host.heal();
    host
}

fn heal_below_the_floor(host: &Host) -> rekindle_e2e::Output {
    host.world.host("heal", "web:1", &host.proxy.url).run()
}

#[test]
fn each_file_is_damaged_in_turn() {
    let host = with_floor();
    let (state, saved) = (&host.world.state, host.world.path("saved"));
    let all = files(state);
    assert!(all.len() >= 10, "{all:#?}");
    fs::rename(state, &saved).unwrap();
    for path in &all {
        for (what, damage) in DAMAGES {
            println!("{} is {what}", path.display());
            Cmd::new("cp").arg("--archive").args([&saved, state]).ok();
            damage(path);
            // With a sound disk, most of the state would never be looked at.
            let disks = all.iter().filter(|disk| disk.extension() == Some("img".as_ref()));
            disks.filter(|disk| *disk != path).for_each(|disk| drop(image::damage(disk, 10, 3)));

            heal_below_the_floor(&host).refuses(4, &["floor of 2"]);
            host.guest(NO_HEALER).assert_reads(&host.bytes());
            host.heal();
            fs::remove_dir_all(state).unwrap();
        }
    }
}

#[test]
fn all_of_it_is_damaged_under_a_guest() {
    for (what, damage) in DAMAGES {
        println!("every file is {what}");
        let mut host = with_floor();
        let _daemon = host.start_daemon();
        let mut guest = host.guest(&["--read-only"]);
        guest.assert_reads(&host.bytes()[..BLOCK as usize]);
        guest.wait_for_log("the disk is whole");
        files(&host.world.state).iter().filter(|path| path.is_file()).for_each(|path| damage(path));
        guest.assert_reads(&host.bytes());

        // The daemon still knows the floors, and writes them anew.
        host.heal();
        heal_below_the_floor(&host).refuses(4, &["floor of 2"]);
    }
}

#[test]
fn all_but_the_floors_is_lost_and_the_disk_is_not_fetched_again() {
    let host = Host::noise();
    host.heal();
    fs::remove_dir_all(host.world.state.join("domains")).unwrap();
    assert!(host.heal() < SIZE / 32);
}

#[test]
fn a_lost_copy_of_the_floors_is_restored_from_the_other() {
    let host = with_floor();
    for copy in FLOORS.repeat(2) {
        fs::remove_file(host.world.state.join(copy)).unwrap();
        heal_below_the_floor(&host).refuses(4, &["floor of 2"]);
    }
}

#[test]
fn with_both_copies_of_the_floors_lost_nothing_starts() {
    for (what, damage) in DAMAGES {
        println!("both copies are {what}");
        let host = with_floor();
        let [first, second] = FLOORS.map(|copy| host.world.state.join(copy));
        let backup = fs::read(&first).unwrap();
        [&first, &second].into_iter().for_each(|path| damage(path));
        for _ in 0..2 {
            heal_below_the_floor(&host).refuses(4, &["floors", "lost"]);
            host.blk(NO_HEALER).run().refuses(4, &["floors", "lost"]);
        }

        let _ = fs::remove_file(&first).or_else(|_| fs::remove_dir(&first));
        fs::write(&first, backup).unwrap();
        heal_below_the_floor(&host).refuses(4, &["floor of 2"]);
        host.proxy.set(Fault::Away);
        host.guest(NO_HEALER).assert_reads(&host.bytes());
    }
}
