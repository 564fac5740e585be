//! Clones whose RAM is the pool.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use rekindle_e2e::function::Vm;
use rekindle_e2e::{MIB, World, guest, image, pool, wait_until};
use serde_json::{Value, json};

use crate::fixture::{Fixture, Impostor, disk_file, monitor, plant_zeros};

const CLONES: usize = 20;
/// What `guest.c` checks.
const CHECKED: u64 = 8 * MIB;

/// It stays paused, since twenty that idle would keep an emulated machine busy.
fn load(world: &World, name: &str) -> Vm {
    let vm = monitor(world, name);
    let body = json!({
        "image": {"name": "warm", "heal": "off"},
        "vsock_override": {"uds_path": "vsock"},
        "track_dirty_pages": true,
    });
    vm.api.put("/snapshot/load", &body).done();
    vm
}

fn ask(vm: &Vm, line: &str) -> String {
    vm.set_state("Resumed").done();
    let answer = vm.ask(line);
    vm.set_state("Paused").done();
    answer
}

fn status(world: &World) -> Value {
    world.rekindle("status").arg("--json").flag("--state-dir", &world.state).ok().json()
}

pub fn twenty_share_their_memory_and_outlive_damage_and_the_daemon(fixture: &Fixture) {
    let world = fixture.world();
    world.host("heal", "warm", &world.repo).limit(guest::LIMIT).ok();
    // So all that is healed from here on comes from the pool.
    let (mut daemon, _) = world.daemon(world.path("no origin"));
    let clones = Vec::from_iter((0..CLONES).map(|number| load(&world, &format!("vm-{number}"))));
    let (early, late) = clones.split_at(CLONES / 2);
    let write = |(own, vm): (usize, &Vm)| {
        assert_eq!(ask(vm, &format!("write {own}")), format!("0 wrong, own {own}"));
    };
    (1..).zip(early).for_each(write);

    let status = status(&world);
    let memory = disk_file(&status, "warm");
    let sound = fixture.0.join("state.memory");
    image::damage(&disk_file(&status, "root"), 100, 1);
    let segment =
        Impostor::open(&world.state.join("daemon.sock"), "warm", None).unwrap().segments();
    let is_pooled = |block: &u64| {
        let mut bits = [0];
        segment[0].read_exact_at(&mut bits, 64 * MIB + block / 8).unwrap();
        bits[0] >> (block % 8) & 1 == 1
    };
    let pooled = Vec::from_iter((0..64 * MIB / 4096).filter(is_pooled));
    assert!(pooled.len() as u64 * 4096 > CHECKED);
    image::damage_blocks(&memory, &pooled, 2);
    wait_until("the file to be healed", guest::LIMIT, || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        image::differences(&memory, &sound).is_empty()
    });

    daemon.kill();
    image::damage_blocks(&memory, &pooled, 3);
    (1 + early.len()..).zip(late).for_each(write);
    for (own, vm) in (1..).zip(&clones) {
        assert_eq!(ask(vm, "check"), format!("0 wrong, own {own}"));
    }

    let total = |field| clones.iter().map(|vm| pool::mapped_by(&vm.process, field)).sum::<u64>();
    let [resident, private] = ["Rss", "Anonymous"].map(|field| total(field) / CLONES as u64);
    println!("each has {resident} bytes of RAM, and {private} of them for itself");
    assert!(resident > CHECKED && (MIB..4 * MIB).contains(&private));
}

pub fn only_what_one_writes_is_changed_and_a_planted_page_is_not_taken(fixture: &Fixture) {
    let world = fixture.world();
    let (_daemon, socket) = world.daemon(&world.repo);
    let impostor = Impostor::open(&socket, "warm", None).unwrap();
    plant_zeros(&impostor.segments()[0]);
    // On an empty host, where each page has to be fetched first.
    assert_eq!(ask(&load(&world, "first"), "check"), "0 wrong, own 0");

    let vm = load(&world, "second");
    assert_eq!(ask(&vm, "write 7"), "0 wrong, own 7");
    let [diff, full] = ["diff", "full"].map(|name| world.path(name));
    vm.save("Diff", &diff).done();
    let changed = fs::metadata(diff.with_extension("memory")).unwrap().blocks() * 512;
    assert!((MIB..4 * MIB).contains(&changed), "{changed} bytes have changed");

    // The diff over its base is the whole of the memory.
    vm.save("Full", &full).done();
    let read = |state: &std::path::Path| fs::read(state.with_extension("memory")).unwrap();
    let [base, diff, full] = [&fixture.0.join("state"), &diff, &full].map(|state| read(state));
    let pages = base.chunks(4096).zip(diff.chunks(4096)).zip(full.chunks(4096));
    let lost = pages.filter(|((base, diff), full)| full != base && full != diff).count();
    // KVM writes the guest's clock as it gives up its state.
    assert!(lost <= 2, "{lost} pages");
}
