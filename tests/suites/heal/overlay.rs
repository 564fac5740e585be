//! Where a guest's writes go, and the rules for keeping them.

use std::fs;

use rekindle_e2e::blk::{Io, IoError};
use rekindle_e2e::{GIB, MIB, image};

use crate::fixture::*;

const KEPT: &[&str] = &["--overlay", "overlay"];

/// Writes, zeroes and discards of any alignment. Returns what the drive then holds.
fn scribble(guest: &mut Guest, mut model: Vec<u8>, seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    for _ in 0..200 {
        let most = if rng.bool() { 8 } else { 100 };
        let len = 512 * rng.u64(1..most);
        let offset = 512 * rng.u64(..=(model.len() as u64 - len) / 512);
        let (part, data) = (&mut model[offset as usize..][..len as usize], noise(len, rng.u64(..)));
        part.fill(0);
        let io = match rng.u8(..4) {
            0 => Io::WriteZeroes { offset, len },
            1 => Io::Discard { offset, len },
            _ => {
                part.copy_from_slice(&data);
                Io::Write { offset, data: &data }
            }
        };
        guest.run(io).unwrap();
    }
    guest.assert_reads(&model);
    model
}

/// A host with a kept overlay that is not in use, and what its drive holds.
fn with_overlay() -> (Host, Vec<u8>) {
    let host = Host::mixed();
    let mut guest = host.guest(KEPT);
    let model = scribble(&mut guest, host.bytes(), 1);
    guest.flush().unwrap();
    (host, model)
}

#[test]
fn throw_away_writes_reach_neither_the_disk_nor_another_guest() {
    let host = Host::mixed();
    let mut guests = [(); 2].map(|()| host.guest(&["--heal", "off"]));
    let first = scribble(&mut guests[0], host.bytes(), 1);
    scribble(&mut guests[1], host.bytes(), 2);
    host.heal();
    guests[0].assert_reads(&first);
    guests[0].flush().unwrap();
    drop(guests);
    host.guest(&[]).assert_reads(&host.bytes());
}

#[test]
fn a_kept_one_survives_and_has_one_writer() {
    let (host, model) = with_overlay();
    let mut guest = host.guest(KEPT);
    guest.assert_reads(&model);
    host.blk(KEPT).run().refuses(1, &["overlay", "using it"]);

    // An orderly stop keeps even what was not flushed.
    let model = scribble(&mut guest, model, 2);
    guest.stop();
    host.guest(&[KEPT, &["--read-only"]].concat()).assert_reads(&model);
}

#[test]
fn it_starts_on_its_own_release_and_is_refused_on_another() {
    let (mut host, model) = with_overlay();
    host.heal();
    let old = host.bytes();
    host.update(&noise(SIZE, 2), &[]);
    host.image = "web:2";
    host.blk(KEPT).run().refuses(1, &["overlay", "web:1"]);
    assert!(fs::read(host.disk()).unwrap() == old, "a refusal changes nothing");
    host.image = "web";
    host.guest(KEPT).assert_reads(&model);
}

#[test]
fn it_moves_to_another_host() {
    let (mut host, model) = with_overlay();
    // A copy has neither its holes nor its inode.
    image::copy(&host.world.path("overlay"), &host.world.path("moved"));
    (host.world.state, host.disk) = (host.world.path("other-host"), None);
    host.guest(&["--overlay", "moved"]).assert_reads(&model);
}

#[test]
fn it_grows_past_the_image_and_never_shrinks() {
    let (host, mut model) = with_overlay();
    let mut guest = host.guest(&[KEPT, &["--size", "1TiB"]].concat());
    assert_eq!(guest.size(), 1024 * GIB);
    model.resize(2 * SIZE as usize, 0);
    let model = scribble(&mut guest, model, 2);
    guest.run(Io::Discard { offset: GIB, len: GIB }).unwrap();
    guest.write(1024 * GIB - 512, &[7; 512]).unwrap();
    guest.stop();
    assert!(allocated(&host.world.path("overlay")) < 16 * MIB);

    host.blk(&[KEPT, &["--size", "1GiB"]].concat()).run().refuses(1, &["shrink"]);
    let mut guest = host.guest(KEPT);
    guest.assert_reads(&model);
    guest.assert_reads_at(1024 * GIB - 1024, &[[0; 512], [7; 512]].concat());
}

#[test]
fn export_flattens_it_even_below_the_floor() {
    let (mut host, model) = with_overlay();
    host.update(&noise(SIZE, 2), &["--min-version", "2"]);
    host.heal();
    host.blk(KEPT).run().refuses(4, &["floor"]);
    let export = host.world.host("export", "web", &host.proxy.url);
    export.args(KEPT).args(["--raw", "flat"]).ok();
    assert!(fs::read(host.world.path("flat")).unwrap() == model);
    host.assert_whole();
}

#[test]
fn one_that_was_cut_short_is_an_error_and_never_zeros() {
    let host = Host::noise();
    let path = host.world.path("overlay");
    let mut guest = host.guest(KEPT);
    guest.write(0, &noise(SIZE, 2)).unwrap();
    guest.flush().unwrap();

    set_len(&path, 2 * MIB);
    assert_eq!(guest.block(1000), Err(IoError));
    guest.wait_for_log("cut short");
    // It would make the file as long as before, with a hole in it.
    assert_eq!(guest.write(SIZE - BLOCK, &[7; 4096]), Err(IoError));
    assert_eq!(guest.block(1000), Err(IoError));
    drop(guest);
    host.blk(KEPT).run().refuses(1, &["overlay", "cut short"]);
    let export = host.world.host("export", "web", &host.proxy.url);
    export.args(KEPT).args(["--raw", "flat"]).run().refuses(1, &["overlay", "cut short"]);
    assert!(!host.world.path("flat").exists());
}

#[test]
fn discards_take_no_more_than_the_quota() {
    let host = Host::noise();
    let mut guest = host.guest(&[KEPT, &["--size", "256GiB", "--quota", "1MiB"]].concat());
    for offset in (0..256 * GIB).step_by(GIB as usize) {
        guest.run(Io::Discard { offset, len: GIB }).unwrap();
    }
    guest.assert_reads(&[0; 4096]);
    guest.stop();
    assert!(allocated(&host.world.path("overlay")) <= MIB);
}

/// A search for a hole walks over all the data before it.
#[test]
fn an_overwrite_does_not_search_the_file() {
    let host = Host::noise();
    let mut guest = host.guest(KEPT);
    guest.write(0, &noise(SIZE, 2)).unwrap();
    guest.stop();

    let strace = host.world.command("strace").args(["-f", "-e", "lseek", "-o", "trace"]);
    let mut guest =
        Guest::start(host.blk(&[KEPT, &["--quota", "1MiB"]].concat()).under(strace), false);
    let trace = || fs::read_to_string(host.world.path("trace")).unwrap();
    let before = trace().len();
    (0..100).for_each(|block| guest.write(block * 7 * BLOCK, &[7; 4096]).unwrap());
    let trace = trace().split_off(before);
    assert!(trace.contains("SEEK_DATA") && !trace.contains("SEEK_HOLE"), "{trace}");
}

#[test]
fn the_old_places_of_overwritten_blocks_never_use_up_the_quota() {
    let host = Host::noise();
    let flags = [KEPT, &["--quota", "3MiB"]].concat();
    let mut model = host.bytes();
    // The second guest finds places that the first has left, and the third has no room but theirs.
    for (seed, blocks, step) in [(2, 0..512, 1), (3, 0..512, 2), (4, 512..720, 1), (5, 0..720, 1)] {
        let mut guest = host.guest(&flags);
        for block in blocks.step_by(step) {
            let data = noise(BLOCK, 1000 * seed + block);
            guest.write(block * BLOCK, &data).unwrap();
            model[(block * BLOCK) as usize..][..data.len()].copy_from_slice(&data);
        }
        guest.assert_reads(&model);
        guest.stop();
        assert!(allocated(&host.world.path("overlay")) <= 4 * MIB + 8 * BLOCK);
    }
}
