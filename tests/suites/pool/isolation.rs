//! A monitor that was taken over, as the test plays it on a daemon of its own.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rekindle_e2e::{Cmd, MIB, image, wait_until};
use rustix::fs::MemfdFlags;

use crate::fixture::{
    Fixture, Impostor, LIMIT, NO_HEALER, held, host, plant_zeros, read_all, read_until_pooled, used,
};

fn contents(segment: &File) -> Vec<u8> {
    let mut bytes = vec![0; segment.metadata().unwrap().len() as usize];
    segment.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

pub fn each_way_to_write_to_it_fails(fixture: &Fixture) {
    let attempts = |file: &File, how: &str| {
        let writer = Cmd::new(fixture.0.join("writer")).arg(how).stdin(file.try_clone().unwrap());
        Vec::from_iter(writer.ok().stdout.lines().map(str::to_owned))
    };
    let worked = |lines: &[String]| lines.iter().filter(|line| line.ends_with("WROTE")).count();
    // The ways do work without the seals: all but a private mapping, and io_uring where it is off.
    let open = File::from(rustix::fs::memfd_create("open", MemfdFlags::ALLOW_SEALING).unwrap());
    open.write_all_at(&[1; 4096], 0).and_then(|()| open.set_len(MIB)).unwrap();
    let control = attempts(&open, "reopened");
    assert!(control.len() == 20 && worked(&control) >= 18, "{control:#?}");

    let (host, bytes) = host(2 * MIB, "");
    let (mut guest, blk) = host.attach("blk", "web", NO_HEALER);
    let half = &bytes[..MIB as usize];
    wait_until("half of it", LIMIT, || {
        read_all(&mut guest, half);
        used(&host) == MIB
    });
    host.rekindle("grant").args(["web", "--socket", "granted"]).ok();
    let monitor = Impostor::open(&host.world.path("granted"), "web", None).unwrap();
    let [segment] = monitor.segments().try_into().unwrap();
    let before = contents(&segment);
    assert!(before.starts_with(half));
    for how in ["as it came", "reopened"] {
        let lines = attempts(&segment, how);
        assert!(lines.len() == control.len() && worked(&lines) == 0, "{how}: {lines:#?}");
        assert!(contents(&segment) == before);
    }
    read_until_pooled(&mut guest, &blk, &bytes, 2 * MIB);
}

pub fn holes_that_it_reads_are_served_to_nobody_and_do_not_outlast_it(_: &Fixture) {
    let (host, bytes) = host(2 * MIB, "pool_limit = '8M'");
    let (mut guest, blk) = host.attach("blk", "web", NO_HEALER);
    read_until_pooled(&mut guest, &blk, &bytes[..MIB as usize], MIB);
    let monitor = Impostor::open(&host.world.state.join("daemon.sock"), "web", None).unwrap();
    plant_zeros(&monitor.segments()[0]);
    wait_until("them to count", LIMIT, || used(&host) == 16 * MIB);
    (0..3).for_each(|_| read_all(&mut guest, &bytes));
    drop((monitor, guest, blk));
    wait_until("them to go", LIMIT, || held(&host) == 0);
}

pub fn a_monitor_gets_only_the_release_that_it_opened(_: &Fixture) {
    let twin = "[domains.twin]\ntrust = ['key.pub']\norigins = ['repo']\n";
    let (host, bytes) = host(MIB, twin);
    let source = host.world.path("private.img");
    image::noise(&source, MIB, 2);
    host.world.publish(&source, "private");
    let _drives =
        [("web", bytes.clone()), ("private", fs::read(source).unwrap())].map(|(name, bytes)| {
            let (mut guest, blk) = host.attach(&format!("{name}.sock"), name, NO_HEALER);
            read_until_pooled(&mut guest, &blk, &bytes, MIB);
            (guest, blk)
        });

    host.rekindle("grant").args(["web", "--socket", "granted"]).ok();
    let granted = host.world.path("granted");
    for (image, domain) in [("private", None), ("web", Some("twin"))] {
        let refusal = Impostor::open(&granted, image, domain).err().unwrap();
        assert!(refusal.message.contains("not granted"), "{refusal}");
    }
    let [segment] = Impostor::open(&granted, "web", None).unwrap().segments().try_into().unwrap();
    let found = contents(&segment);
    assert!(found.starts_with(&bytes));
    assert!(rekindle_format::is_zero(&found[bytes.len()..16 * MIB as usize]));

    // The very same content is not there for another domain, which might lack its key.
    let socket = host.world.state.join("daemon.sock");
    assert!(Impostor::open(&socket, "web", Some("twin")).unwrap().segments().is_empty());
}
