//! What a release costs beside its base, and what scattered damage costs beside no disk at all.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use rekindle_e2e::fleet::space_taken;
use rekindle_e2e::updates::{BLOCK, Site, files_in};
use rekindle_e2e::{Link, MIB, image};
use rekindle_format::{Digest, is_zero};

use crate::measure::{
    Samples, TIME_LIMIT, cool, in_turns, megabytes, mib, read_through, remove, time, warm,
};
use crate::table::{Goal, Table};
use crate::{fixtures, peers};

const SIZE: u64 = 96 * MIB;
const CHANGED_BLOCKS: usize = 64;
const FAR: Link = Link { round_trip: Duration::from_millis(50), ..Link::FAST };

/// Each becomes a layer. They run in the folder `layer`, beside Debian's `root.tar`.
const CHANGES: [&str; 6] = [
    "mkdir etc; echo web >etc/hostname",
    "mkdir -p srv/app; seq 2000 >srv/app/main.py",
    "tar -xf ../root.tar ./etc/passwd; echo app:x:1000:1000::/srv/app:/bin/sh >>etc/passwd",
    "mkdir -p srv/app; seq 9000 >srv/app/main.py",
    "mkdir -p usr/local/bin; tar -xOf ../root.tar ./usr/bin/env | tr a b >usr/local/bin/tool",
    "mkdir -p etc/app; for n in 1 2 3 4 5; do seq $n 500 >etc/app/$n.conf; done",
];

pub fn run() -> Table {
    let mut table = Table::default();
    small_changes(&mut table);
    history(&mut table);
    layers(&mut table);
    update(&mut table);
    far_origin(&mut table);
    table
}

fn mixed() -> Site {
    Site::new(fixtures::world(), |path| image::mixed(path, SIZE, 1))
}

fn small_changes(table: &mut Table) {
    let mut site = mixed();
    let whole = site.update("os", &[]);
    for (how, name, flags) in [
        ("in place", "os", &[][..]),
        ("shifted", "os", &[]),
        ("under another name", "app", &["--base", "os"]),
    ] {
        match how {
            "shifted" => site.insert(100, CHANGED_BLOCKS),
            _ => site.change(5000, CHANGED_BLOCKS),
        }
        let cost = site.update(name, flags);
        for (what, ours, whole, most) in [
            ("repository", cost.repository, whole.repository, 3 * MIB / 2),
            ("link", cost.link, whole.link, MIB / 2),
            ("host disk", cost.host, whole.host, 6 * MIB),
        ] {
            let case = format!("256 KiB changed in 96 MiB, {how}: {what}");
            let figure = format!("{:.2} MiB", ours as f64 / MIB as f64);
            let beside = format!("{} for the first", mib(whole as f64));
            table.row(&case, figure, beside, &format!("≤ {}", mib(most as f64)), ours <= most);
        }
    }
}

fn history(table: &mut Table) {
    let mut site = mixed();
    let first_read = |site: &mut Site| {
        let empty = site.world.path("empty");
        let state = std::mem::replace(&mut site.world.state, empty);
        site.proxy.take_traffic();
        assert!(site.attach("os").0.read(0, BLOCK).unwrap() == site.bytes[..BLOCK]);
        site.new_host();
        site.world.state = state;
        site.proxy.take_traffic().requests
    };
    let one = site.update("os", &[]);
    let requests = first_read(&mut site);
    for round in 1..=40 {
        match round % 2 {
            0 => site.change(round * 500, CHANGED_BLOCKS),
            _ => site.insert(round * 500, CHANGED_BLOCKS),
        }
        site.update("os", &[]);
    }
    for (what, all, one) in [
        ("repository", site.stored(), one.repository),
        ("host disk", space_taken(&site.world.state), one.host),
    ] {
        let case = format!("41 releases, every other shifted: {what}");
        table.compare(
            &case,
            &Samples::exact(all),
            ("one", &Samples::exact(one)),
            mib,
            Goal::AtMost(2.5),
        );
    }
    let last = first_read(&mut site);
    let beside = format!("{requests} for the first");
    table.row(
        "The last of them: requests for a first read",
        last.to_string(),
        beside,
        "≤ 2 more",
        last <= requests + 2,
    );
}

fn layers(table: &mut Table) {
    let site = Site::new(fixtures::world(), |path| fs::write(path, "").unwrap());
    let world = &site.world;
    let shell = |script: &str| drop(world.command("sh").flag("-ec", script).limit(TIME_LIMIT).ok());
    std::os::unix::fs::symlink(
        fixtures::guest_image("a").with_file_name("root.tar"),
        world.path("root.tar"),
    )
    .unwrap();
    shell(
        "umoci init --layout oci; umoci new --image oci:1; umoci raw add-layer --image oci:1 root.tar",
    );
    let mut distinct = HashSet::new();
    for change in [""].into_iter().chain(CHANGES) {
        if !change.is_empty() {
            shell(&format!(
                "rm -rf layer; mkdir layer; cd layer; {change}; cd ..
                 (cd layer; find . -type f | tar --owner=0 --group=0 -cf ../layer.tar -T -)
                 umoci raw add-layer --image oci:1 layer.tar"
            ));
        }
        world.publish_command("oci", "debian").limit(TIME_LIMIT).ok();
        site.host("heal", "debian").ok();
        site.host("export", "debian").args(["--raw", "exported", "--overwrite"]).ok();
        shell("/sbin/e2fsck -fn exported");
        let disk = fs::read(world.path("exported")).unwrap();
        distinct.extend(disk.chunks(BLOCK).filter(|block| !is_zero(block)).map(Digest::of));
    }
    let oci =
        files_in(&world.path("oci/blobs")).iter().map(|it| it.metadata().unwrap().len()).sum();
    for (what, ours, (peer, bytes), most) in [
        ("repository", site.stored(), ("the OCI layout", oci), 1.15),
        (
            "host disk",
            space_taken(&world.state),
            ("their distinct blocks", (distinct.len() * BLOCK) as u64),
            1.25,
        ),
    ] {
        let case = format!("A Debian root and six small layers: {what}");
        table.compare(
            &case,
            &Samples::exact(ours),
            (peer, &Samples::exact(bytes)),
            megabytes,
            Goal::AtMost(most),
        );
    }
}

fn update(table: &mut Table) {
    let [a, b] = ["a", "b"].map(fixtures::guest_image);
    let mut site = Site::new(fixtures::world(), |path| image::copy(&a, path));
    site.update("debian", &["--keep-free"]);
    site.bytes = fs::read(&b).unwrap();
    let ours = Samples::exact(site.update("debian", &["--keep-free"]).link);
    let rdiff = Samples::exact(peers::rdiff(&site.world, &a, &b).delta);
    table.compare(
        "Update from A to B: link",
        &ours,
        ("rdiff's delta", &rdiff),
        megabytes,
        Goal::AtMost(1.5),
    );
}

fn far_origin(table: &mut Table) {
    let mut site = Site::new(fixtures::world(), |path| image::noise(path, SIZE, 1));
    site.publish("os", &[]);
    site.proxy.shape(Some(FAR));
    site.host_flags = ["--disk", "disk"].map(str::to_owned).into();
    let disk = site.world.path("disk");
    for (work, is_guest, is_cold) in [
        ("Reading", true, false),
        ("Reading, from the device,", true, true),
        ("Healing", false, false),
    ] {
        let [absent, damaged @ ..] = in_turns::<3>(5, |contestant| {
            site.new_host();
            remove(&disk);
            if contestant > 0 {
                image::copy(&site.world.path("source"), &disk);
                image::damage(&disk, [10, 50][contestant - 1], 1);
                // Or the healer's last step would have to write all that was just copied.
                cool(&disk);
                if !is_cold {
                    warm(&disk);
                }
            }
            if is_guest {
                return read_through(&mut site.attach("os").0, &site.bytes);
            }
            let took = crate::measure::seconds(site.host("heal", "os"));
            image::assert_same(&disk, &site.world.path("source"));
            took
        });
        for (percent, ours) in [10, 50].into_iter().zip(damaged) {
            let case = format!("{work} 96 MiB, {percent}% damaged, origin at 50 ms");
            table.compare(&case, &ours, ("an absent disk", &absent), time, Goal::AtMost(1.1));
        }
    }
}
