//! Drives that read from the pool.

use std::fs;

use rekindle_e2e::blk::{Client, Io};
use rekindle_e2e::fleet::Host;
use rekindle_e2e::{MIB, Scratch, World, image, pool, project_root, wait_until};
use rustix::process::Signal;

use crate::fixture::{
    Fixture, Impostor, LIMIT, NO_HEALER, disk_file, host, read_all, read_until_pooled, used,
};

pub fn any_read_of_the_pool_under_an_overlay_is_right(_: &Fixture) {
    let world = World::new();
    let source = world.path("web.img");
    // Three segments, with runs of zeros, and a last block that is short.
    image::mixed(&source, 33 * MIB + 1536, 1);
    let mut model = fs::read(&source).unwrap();
    let original = model.clone();
    let host = Host::new(world, &source, "");
    let (mut guest, blk) = host.attach("writer", "web", &["--overlay", "overlay", "--heal", "off"]);
    let mut rng = fastrand::Rng::with_seed(2);
    // The pool fills meanwhile, so reads meet every mixture of sources.
    for round in 0..4000 {
        let start = rng.usize(..model.len() / 512) * 512;
        let end = model.len().min(start + 512 * (1 << rng.u32(..10)) - 512 * rng.usize(..2));
        let part = &mut model[start..end.max(start + 512)];
        let offset = start as u64;
        match rng.u8(..40) {
            0 => {
                rng.fill(part);
                guest.write(offset, part).unwrap();
            }
            1 => {
                part.fill(0);
                guest.run(Io::WriteZeroes { offset, len: part.len() as u64 }).unwrap();
            }
            _ => assert!(guest.read(offset, part.len()).unwrap() == part, "round {round}"),
        }
    }
    read_until_pooled(&mut guest, &blk, &model, 10 * MIB);
    let (mut other, blk) = host.attach("reader", "web", NO_HEALER);
    read_until_pooled(&mut other, &blk, &original, 10 * MIB);
}

pub fn hits_need_neither_the_file_nor_the_daemon(_: &Fixture) {
    let (mut host, bytes) = host(20 * MIB, "");
    let (mut first, blk) = host.attach("first", "web", NO_HEALER);
    read_all(&mut first, &bytes);
    std::thread::sleep(std::time::Duration::from_millis(200));
    assert_eq!(used(&host), 0, "what is read once is left to the page cache");
    read_until_pooled(&mut first, &blk, &bytes, 20 * MIB);
    wait_until("all of it", LIMIT, || {
        read_all(&mut first, &bytes);
        used(&host) == 20 * MIB
    });
    let (mut second, second_blk) = host.attach("second", "web", NO_HEALER);
    read_until_pooled(&mut second, &second_blk, &bytes, 20 * MIB);
    assert!(pool::mapped_by(&second_blk, "Pss") < 11 * MIB, "the two share it");

    let disk = disk_file(&host.status(), "web");
    let daemon = host.daemon.as_mut().unwrap();
    daemon.signal(Signal::STOP);
    image::damage(&disk, 100, 2);
    read_all(&mut second, &bytes);
    daemon.kill();
    read_all(&mut first, &bytes);

    // The next daemon has a new pool, so the old one's memory is freed and the damage is met.
    host.daemon = None;
    host.kill_daemon();
    for blk in [&blk, &second_blk] {
        wait_until("the old pool to go", LIMIT, || pool::mapped_by(blk, "Size") == 0);
    }
    read_until_pooled(&mut first, &blk, &bytes, 20 * MIB);
    assert!(fs::read(disk).unwrap() == bytes);
}

pub fn damage_under_the_pool_is_healed_with_no_origin(_: &Fixture) {
    let (host, bytes) = host(8 * MIB, "");
    let (mut guest, blk) = host.attach("blk", "web", &["--read-only"]);
    wait_until("the healer", LIMIT, || host.is_whole());
    let half = &bytes[..4 * MIB as usize];
    wait_until("half of it", LIMIT, || {
        read_all(&mut guest, half);
        used(&host) == 4 * MIB
    });
    let disk = disk_file(&host.status(), "web");
    host.proxy.take_traffic();
    image::damage_blocks(&disk, &[0, 127, 128, 1000], 2);
    read_all(&mut guest, half);
    wait_until("the repair", LIMIT, || fs::read(&disk).unwrap() == bytes);
    assert_eq!(host.proxy.traffic().requests, 0);

    // Damage that it finds sends the healer to look for more.
    image::damage_blocks(&disk, &[5, 2000], 3);
    wait_until("the healer again", LIMIT, || fs::read(&disk).unwrap() == bytes);
    read_until_pooled(&mut guest, &blk, &bytes, 8 * MIB);
}

pub fn a_damaged_block_never_enters_it(_: &Fixture) {
    let (host, bytes) = host(MIB, "");
    host.rekindle("heal").arg("web").ok();
    let (mut guest, blk) = host.attach("blk", "web", NO_HEALER);
    let damaged = image::damage(&disk_file(&host.status(), "web"), 30, 2);
    let liar = Impostor::open(&host.world.state.join("daemon.sock"), "web", None).unwrap();
    liar.report(&[[0, 256], [0, u32::MAX], [250, 100], [u32::MAX, u32::MAX], [256, 1], [7, 0]]);
    let sound = MIB - 4096 * damaged.len() as u64;
    wait_until("the sound blocks", LIMIT, || used(&host) >= sound);
    assert_eq!(used(&host), sound);
    read_until_pooled(&mut guest, &blk, &bytes, MIB);
}

pub fn borrowed_blocks_enter_it_too(_: &Fixture) {
    let (host, mut bytes) = host(8 * MIB, "");
    host.rekindle("heal").arg("web").ok();
    bytes.rotate_left(5 * 4096);
    fs::write(host.world.path("next.img"), &bytes).unwrap();
    host.world.publish(host.world.path("next.img"), "web");
    let (mut guest, blk) = host.attach("blk", "web:2", NO_HEALER);
    read_until_pooled(&mut guest, &blk, &bytes, 8 * MIB);
    assert!(rekindle_e2e::fleet::space_taken(&disk_file(&host.status(), "web")) < MIB);
}

pub fn a_command_without_a_daemon_has_one_and_drops_the_page_cache(_: &Fixture) {
    // A file in a `/tmp` that lives in memory cannot leave the page cache.
    let world = World::inside(Scratch::inside(&project_root().join("target")));
    let sockets = Scratch::default();
    let [source, disk] = ["web.img", "disk"].map(|name| world.path(name));
    image::noise(&source, 16 * MIB, 1);
    world.publish(&source, "web");
    world.host("heal", "web", &world.repo).flag("--disk", &disk).ok();
    let blk = world.host("blk", "web", &world.repo).args(NO_HEALER).flag("--disk", &disk);
    let mut blk = blk.flag("--socket", sockets.path("blk")).spawn();
    blk.wait_for_line("listening on ");
    let mut guest = Client::connect(&sockets.path("blk"), true);
    let bytes = fs::read(source).unwrap();
    wait_until("the pool", LIMIT, || {
        read_all(&mut guest, &bytes);
        pool::held_by(&blk) >= 16 * MIB
    });
    wait_until("the page cache to go", LIMIT, || pool::page_cache_of(&disk) < MIB);
    read_all(&mut guest, &bytes);
    assert!(pool::page_cache_of(&disk) < MIB, "the file was read");
}
