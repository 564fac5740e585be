//! How the cost of `publish` grows with each kind of source.

use rekindle_e2e::{Cmd, MIB, Release, World, binary, image};

use crate::fixtures;
use crate::measure::{TIME_LIMIT, in_turns, mib, remove, time, work_and_peak};
use crate::table::Table;

const SMALL: u64 = 16 * MIB;
const FACTOR: u64 = 8;
/// Beyond the factor, for what a few runs cannot tell apart.
const TOLERANCE: f64 = 1.1;

/// Each makes `source`, of the disk `disk.raw` or of the folder `root`, which has the same bytes in
/// files of 16 KiB. Those of one twin follow it, and must give its root hash.
const DISKS: &[(&str, &str)] = &[
    ("Raw disk", "cp disk.raw source"),
    ("gzip", "gzip -1 <disk.raw >source"),
    ("zstd", "zstd -1 <disk.raw >source"),
    ("xz", "xz -0 <disk.raw >source"),
    ("bzip2", "bzip2 -1 <disk.raw >source"),
    ("LZ4", "lz4 <disk.raw >source"),
    ("Disk in a sparse tar", "tar -Scf source disk.raw"),
    ("Disk in a zip", "zip -1q - disk.raw >source"),
    ("qcow2", "qemu-img convert -O qcow2 disk.raw source"),
    ("qcow2, compressed", "qemu-img convert -cO qcow2 disk.raw source"),
    ("VHD, fixed", "qemu-img convert -O vpc -o force_size=on,subformat=fixed disk.raw source"),
    ("VHD, dynamic", "qemu-img convert -O vpc -o force_size=on disk.raw source"),
    ("VHDX", "qemu-img convert -O vhdx disk.raw source"),
    ("VDI", "qemu-img convert -O vdi disk.raw source"),
    (
        "OVA",
        "qemu-img convert -O vmdk -o subformat=streamOptimized disk.raw a.vmdk; tar -cf source a.vmdk",
    ),
    (PIPE, "cp disk.raw source"),
];
const FILES: &[(&str, &str)] = &[
    ("Folder", "cp -a root source"),
    ("tar", "cp root.tar source"),
    (
        "OCI layout",
        "umoci init --layout source; umoci new --image source:1
         umoci raw add-layer --image source:1 root.tar; cp -r source oci",
    ),
    ("`docker save`", "skopeo --insecure-policy copy -q oci:oci:1 docker-archive:source"),
    ("skopeo's folder", "skopeo --insecure-policy copy -q oci:oci:1 dir:source"),
];
const PIPE: &str = "Pipe";

pub fn run() -> Table {
    let worlds = [SMALL, SMALL * FACTOR].map(|size| {
        let world = fixtures::world();
        image::mixed(&world.path("disk.raw"), size, 1);
        shell(&world, "mkdir -p root/srv; split -b 16K -a 4 disk.raw root/srv/; tar -C root -cf root.tar --format=pax srv").ok();
        world
    });
    let mut table = Table::default();
    for kinds in [DISKS, FILES] {
        let mut twins = [None, None];
        for (name, script) in kinds {
            for world in &worlds {
                remove(&world.path("source"));
                shell(world, script).ok();
            }
            let mut peak = 0;
            let [small, large] = in_turns(3, |size| {
                let world = &worlds[size];
                remove(&world.repo);
                let (work, memory) = work_and_peak(world, publish(world, name));
                let root_hash =
                    Release::open(&world.repo, "os", 1).manifest.streams["disk"].root_hash;
                assert_eq!(root_hash, *twins[size].get_or_insert(root_hash), "{name}");
                peak = peak.max(memory);
                work
            });
            let growth = large.median() / small.median();
            let most = FACTOR as f64 * TOLERANCE;
            table.row(
                &format!("{name}, 128 MiB: processor time, memory"),
                format!("{}, {}", large.show(time), mib(peak as f64)),
                format!("{growth:.1}× 16 MiB ({})", small.show(time)),
                &format!("≤ {most:.1}×"),
                growth <= most,
            );
        }
    }
    table
}

fn publish(world: &World, kind: &str) -> Cmd {
    let start =
        if kind == PIPE { "cat source | \"$0\" publish -" } else { "\"$0\" publish source" };
    let line = format!("{start} --name os --key \"$1\" --repo \"$2\"");
    shell(world, &line).arg(binary("rekindle")).arg(&world.key).arg(&world.repo)
}

fn shell(world: &World, script: &str) -> Cmd {
    world.command("sh").flag("-ec", script).limit(TIME_LIMIT)
}
