//! Zeroing of free blocks, checked against e2fsprogs, `sfdisk` and `veritysetup`.

mod common;
#[path = "common/e2fsprogs.rs"]
mod e2fsprogs;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use common::{Publisher, noise};
use e2fsprogs::{fill, tool, without_free_blocks};
use rekindle_build::{FreeBlocks, data_blocks};

const MIB: usize = 1 << 20;
const DISK_SIZE: usize = 40 * MIB;
const VERITY_TYPE: &str = "2C7357ED-EBD2-46D9-AEC1-23D437EC2BF5";

/// A file system made over noise, so that every free block, and every unwritten bitmap, is dirty.
fn dirty_ext4(options: &str) -> Publisher {
    let publisher = Publisher::new();
    let files = publisher.path("files");
    let source = publisher.path("source");
    fill(&files);
    fs::write(&source, noise(DISK_SIZE, 9)).unwrap();
    let mke2fs = ["mke2fs", "-qF", "-t", "ext4", "-E", "nodiscard", "-d", files.to_str().unwrap()];
    tool(&[&mke2fs[..], &options.split(' ').collect::<Vec<_>>()].concat(), &source);
    for number in (1..60).step_by(3) {
        tool(&["debugfs", "-wR", &format!("rm /etc/{number}")], &source);
    }
    // What lies after the file system is not free space.
    write_at(&source, b"tail", DISK_SIZE);
    publisher
}

fn write_at(path: &Path, bytes: &[u8], offset: usize) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset as u64).unwrap();
}

/// Runs `script` in the publisher's folder.
#[track_caller]
fn shell(publisher: &Publisher, script: &str) {
    tool(&["sh", "-ec", &format!("cd \"$0\"; {script}")], &publisher.path(""));
}

/// Makes the file `name` a file system with a deleted file. Returns it, and it without that.
fn used_ext4(publisher: &Publisher, name: &str, mib: usize) -> (Vec<u8>, Vec<u8>) {
    fs::write(publisher.path("secret"), noise(100_000, 1)).unwrap();
    shell(
        publisher,
        &format!(
            "mke2fs -qFt ext4 -b 4096 {name} {mib}M
             printf 'write secret kept\nwrite secret gone\nrm gone\n' | debugfs -wf - {name}"
        ),
    );
    let used = fs::read(publisher.path(name)).unwrap();
    let zeroed = without_free_blocks(&publisher.path(name));
    assert!(used != zeroed);
    (used, zeroed)
}

/// Makes `source` a disk with this table of `sfdisk`'s.
fn partition(publisher: &Publisher, table: &str) {
    shell(
        publisher,
        &format!("rm -f source; truncate -s 32M source; echo '{table}' | sfdisk -q source"),
    );
}

#[track_caller]
fn published(publisher: &Publisher, choice: FreeBlocks) -> Vec<u8> {
    let report = publisher.publish(|options| options.free_blocks = choice).unwrap();
    fs::read(publisher.unpack(report.version)).unwrap()
}

#[track_caller]
fn is_published_as_it_is(publisher: &Publisher, choice: FreeBlocks) -> bool {
    published(publisher, choice) == fs::read(publisher.path("source")).unwrap()
}

#[test]
fn zeroing_agrees_with_dumpe2fs() {
    for (options, has_uninit_groups) in [
        ("-b 4096", false),
        ("-b 4096 -g 1024", true),
        ("-b 1024", true),
        ("-b 2048 -g 1024 -O ^flex_bg,^64bit,^has_journal", true),
        ("-b 1024 -g 512 -O meta_bg,^resize_inode", true),
        ("-b 1024 -g 2048 -O sparse_super2,^metadata_csum_seed", true),
        ("-b 1024 -g 2048 -O ^sparse_super,^resize_inode,metadata_csum_seed", true),
        ("-b 1024 -O ^metadata_csum,uninit_bg", true),
        ("-b 1024 -O ^metadata_csum,uninit_bg,^64bit", true),
        ("-b 1024 -O ^metadata_csum,^uninit_bg", false),
        ("-b 1024 -O none,filetype,sparse_super,has_journal", false),
        ("-b 4096 -C 16384 -O bigalloc", false),
        ("-b 1024 -C 4096 -g 1024 -O bigalloc", true),
    ] {
        let publisher = dirty_ext4(options);
        let source = publisher.path("source");
        let before = fs::read(&source).unwrap();
        assert_eq!(
            tool(&["dumpe2fs"], &source).contains("BLOCK_UNINIT"),
            has_uninit_groups,
            "{options}"
        );

        let report = publisher.publish(|_| {});
        assert!(report.expect(options).packed_bytes < DISK_SIZE as u64 / 2, "{options}");
        let unpacked = publisher.unpack(1);
        assert!(fs::read(&unpacked).unwrap() == without_free_blocks(&source), "{options}");
        assert!(fs::read(&source).unwrap() == before, "{options}");
        tool(&["e2fsck", "-fn"], &unpacked);
    }
}

#[test]
fn a_compressed_disk_is_zeroed_and_keep_free_is_exact() {
    let publisher = Publisher::new();
    let (used, zeroed) = used_ext4(&publisher, "disk", 8);
    shell(&publisher, "gzip -1 <disk >source");
    assert!(published(&publisher, FreeBlocks::Zero) == zeroed);
    assert!(published(&publisher, FreeBlocks::Keep) == used);
}

#[test]
fn each_partition_is_zeroed_and_nothing_else() {
    let publisher = Publisher::new();
    let source = publisher.path("source");
    let (used, zeroed) = used_ext4(&publisher, "part", 4);
    let mbr = "label: dos\n63,8192\n10240,4M\n20480,,E\n22528,4M\n32768,4M\n43008,4M";
    let gpt = "label: gpt\n2048,4M\n10240,4M\n22528,4M";
    for (table, sectors, lost_sector) in [
        (mbr, &[63, 22528, 32768, 43008][..], None),
        (gpt, &[2048, 22528], None),
        (gpt, &[2048, 22528], Some(1)),
    ] {
        partition(&publisher, table);
        lost_sector.inspect(|sector| write_at(&source, &[0; 512], sector * 512));
        write_at(&source, &noise(4 * MIB, 2), 10240 * 512);
        let mut expected = fs::read(&source).unwrap();
        for sector in sectors {
            write_at(&source, &used, sector * 512);
            expected[sector * 512..][..zeroed.len()].copy_from_slice(&zeroed);
        }
        assert!(published(&publisher, FreeBlocks::Zero) == expected, "{table}");
    }
}

#[test]
fn a_doubtful_file_system_is_refused_unless_its_free_blocks_are_empty() {
    let publisher = Publisher::new();
    let source = publisher.path("source");
    let (used, zeroed) = used_ext4(&publisher, "source", 8);
    for (edit, words) in [
        ("dirty", "not clean"),
        ("ssv state 3", "has errors"),
        ("feature needs_recovery", "needs recovery"),
        ("ssv last_orphan 12", "orphaned"),
        ("feature FEATURE_I27", "does not know"),
        ("setb 2000", "disagrees"),
        ("set_bg 0 block_bitmap_csum 1\nset_bg 0 checksum calc", "wrong checksum"),
        ("set_bg 0 checksum 1", "wrong checksum"),
    ] {
        let write = |bytes| {
            fs::write(&source, bytes).unwrap();
            shell(&publisher, &format!("echo '{edit}' | debugfs -wf - source"));
        };
        write(&used);
        publisher.refusal(|_| {}, words);
        publisher.refusal(|_| {}, "--keep-free");
        assert!(is_published_as_it_is(&publisher, FreeBlocks::Keep), "{edit}");
        write(&zeroed);
        assert!(is_published_as_it_is(&publisher, FreeBlocks::Zero), "{edit}");
    }

    fs::write(&source, &used).unwrap();
    write_at(&source, b"a label", 1024 + 0x78);
    publisher.refusal(|_| {}, "superblock has a wrong checksum");
    fs::write(&source, &used[..6 * MIB]).unwrap();
    publisher.refusal(|_| {}, "cut short");
}

#[test]
fn other_data_is_published_as_it_is() {
    let publisher = Publisher::new();
    fs::write(publisher.path("source"), noise(MIB, 1)).unwrap();
    write_at(&publisher.path("source"), &[0x53, 0xef], 1024 + 0x38);
    publisher.refusal(|options| options.free_blocks = FreeBlocks::MustZero, "not an ext4");
    assert!(!publisher.path("repo").exists());
    assert!(is_published_as_it_is(&publisher, FreeBlocks::Zero));
}

#[test]
fn a_stale_file_system_frees_nothing_of_a_partition() {
    let publisher = Publisher::new();
    shell(
        &publisher,
        "mke2fs -qt ext4 source 32M; echo 40960,4M | sfdisk -q --wipe never --force source",
    );
    write_at(&publisher.path("source"), &noise(4 * MIB, 1), 20 * MIB);
    publisher.refusal(|_| {}, "overlaps");
}

#[test]
fn a_file_system_with_an_appended_verity_tree_is_never_zeroed() {
    let publisher = Publisher::new();
    // The top block of the largest one's tree is full.
    for (mib, gap, flags) in [
        (8, 0, ""),
        (8, 1, "--hash sha512"),
        (8, 0, "--no-superblock"),
        (8, 1, "--no-superblock --hash sha1"),
        (64, 0, "--no-superblock"),
    ] {
        let (used, zeroed) = used_ext4(&publisher, "part", mib);
        let append = |bytes| {
            fs::write(publisher.path("source"), bytes).unwrap();
            let place = format!("--data-blocks {} --hash-offset {}", mib * 256, (mib + gap) * MIB);
            shell(&publisher, &format!("veritysetup format {flags} {place} source source"));
        };
        append(&used);
        publisher.refusal(|_| {}, "a verity hash tree covers it");
        append(&zeroed);
        assert!(is_published_as_it_is(&publisher, FreeBlocks::Zero), "{flags}");

        // Other bytes after a file system are no reason to refuse.
        let tail = noise(MIB, 3);
        fs::write(publisher.path("source"), [&used[..], &tail].concat()).unwrap();
        assert!(published(&publisher, FreeBlocks::Zero) == [zeroed, tail].concat());
    }
}

#[test]
fn a_verity_partition_protects_the_file_system_that_it_covers() {
    let publisher = Publisher::new();
    let source = publisher.path("source");
    let (root, zeroed_root) = used_ext4(&publisher, "root", 4);
    let (data, zeroed_data) = used_ext4(&publisher, "data", 4);
    let make = |label: &str, kind: &str, root: &[u8], flags: &str| {
        partition(&publisher, &format!("label: {label}\n1M,4M\n5M,1M,{kind}\n6M,4M"));
        fs::write(publisher.path("root"), root).unwrap();
        shell(&publisher, &format!("rm -f tree; veritysetup format {flags} root tree"));
        write_at(&source, root, MIB);
        write_at(&source, &fs::read(publisher.path("tree")).unwrap(), 5 * MIB);
        write_at(&source, &data, 6 * MIB);
    };
    for (label, kind, flags) in [
        ("gpt", VERITY_TYPE, ""),
        ("dos", "L", ""),
        ("gpt", VERITY_TYPE, "--no-superblock --hash-block-size 1024"),
        ("dos", "L", "--no-superblock"),
    ] {
        make(label, kind, &root, flags);
        publisher.refusal(|_| {}, "partition 1 hold data");
        assert!(is_published_as_it_is(&publisher, FreeBlocks::Keep));
    }

    make("gpt", VERITY_TYPE, &zeroed_root, "");
    let mut expected = fs::read(&source).unwrap();
    expected[6 * MIB..10 * MIB].copy_from_slice(&zeroed_data);
    assert!(published(&publisher, FreeBlocks::Zero) == expected);
}

/// Changes a few bytes in `places` of the source, again and again.
fn garble(publisher: &Publisher, places: &[std::ops::Range<usize>]) {
    let source = publisher.path("source");
    let clean = fs::read(&source).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..2000 {
        let offsets = Vec::from_iter((0..rng.u8(1..6)).map(|_| {
            let place = rng.choice(places).unwrap();
            rng.usize(place.clone())
        }));
        for &at in &offsets {
            write_at(&source, &[[0, 0xff, 1 << rng.u8(..8), rng.u8(..)][rng.usize(..4)]], at);
        }
        accepted += usize::from(data_blocks(&source, FreeBlocks::Zero).is_ok());
        offsets.iter().for_each(|&at| write_at(&source, &clean[at..=at], at));
    }
    assert!((100..1900).contains(&accepted), "{accepted} accepted");
}

#[test]
fn a_garbled_superblock_or_descriptor_causes_no_panic() {
    let publisher = dirty_ext4("-b 1024 -O ^metadata_csum,^uninit_bg");
    garble(&publisher, &[1024..1024 + 0x68, 1024..1024 + 0x260, 2048..2368]);
}

#[test]
fn a_garbled_partition_table_or_verity_superblock_causes_no_panic() {
    let publisher = Publisher::new();
    let source = publisher.path("source");
    let (used, _) = used_ext4(&publisher, "part", 4);
    let (_, covered) = used_ext4(&publisher, "other", 4);
    shell(&publisher, "veritysetup format other tree");
    let link = 6 * MIB;
    for (table, places) in [
        ("label: gpt\n1M,4M\n7M,4M\n12M,1M", [584..600, 1056..1072]),
        ("label: dos\n1M,4M\n6M,,E\n7M,4M\n12M,1M", [446..478, link + 446..link + 478]),
    ] {
        partition(&publisher, table);
        write_at(&source, &used, MIB);
        write_at(&source, &covered, 7 * MIB);
        write_at(&source, &fs::read(publisher.path("tree")).unwrap(), 12 * MIB);
        let [first, second] = places;
        garble(&publisher, &[first.clone(), first, second, 12 * MIB + 64..12 * MIB + 82]);
    }
}
