//! Folders and `zero_free`, checked against e2fsprogs.

mod common;

use std::fs::{self, File, FileTimes, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use common::{Publisher, noise, secret_key};

const DISK_SIZE: usize = 40 << 20;

/// Runs `words` on `image`, and returns what it printed.
#[track_caller]
fn tool(words: &[&str], image: &Path) -> String {
    let path = std::env::var("PATH").unwrap() + ":/usr/sbin:/sbin";
    let mut command = Command::new(words[0]);
    let output = command.args(&words[1..]).arg(image).env("PATH", path).env("LC_ALL", "C").output();
    let output = output.expect("e2fsprogs is installed");
    assert!(output.status.success(), "{words:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn fill(folder: &Path) {
    fs::create_dir_all(folder.join("etc/deep")).unwrap();
    for number in 0..60 {
        fs::write(folder.join(format!("etc/{number}")), noise(number * 3001, number as u64))
            .unwrap();
    }
    fs::write(folder.join("etc/deep/motd"), "hello").unwrap();
    fs::set_permissions(folder.join("etc/deep/motd"), Permissions::from_mode(0o4751)).unwrap();
    fs::hard_link(folder.join("etc/deep/motd"), folder.join("twin")).unwrap();
    symlink("/nowhere", folder.join("link")).unwrap();
}

/// A file system made over noise, so that every free block, and every unwritten bitmap, is dirty.
fn dirty_ext4(options: &str) -> Publisher {
    let publisher = Publisher::new();
    let (files, source) = (publisher.path("files"), publisher.path("source"));
    fill(&files);
    fs::write(&source, noise(DISK_SIZE, 9)).unwrap();
    let mke2fs = ["mke2fs", "-qF", "-t", "ext4", "-E", "nodiscard", "-d", files.to_str().unwrap()];
    tool(&[&mke2fs[..], &options.split(' ').collect::<Vec<_>>()].concat(), &source);
    for number in (1..60).step_by(3) {
        tool(&["debugfs", "-wR", &format!("rm /etc/{number}")], &source);
    }
    // What lies after the file system is not free space.
    File::options()
        .write(true)
        .open(&source)
        .unwrap()
        .write_all_at(b"tail", DISK_SIZE as u64)
        .unwrap();
    publisher
}

/// The image with zeros in the blocks that `dumpe2fs` lists as free.
fn without_free_blocks(image: &Path) -> Vec<u8> {
    let dump = tool(&["dumpe2fs"], image);
    let field = |label| {
        dump.lines().find_map(|line| line.strip_prefix(label)?.trim().parse::<usize>().ok())
    };
    let block = field("Block size:").unwrap();
    let cluster = field("Cluster size:").unwrap_or(block);
    let mut bytes = fs::read(image).unwrap();
    let lists = dump.lines().filter_map(|line| line.strip_prefix("  Free blocks: "));
    for run in lists.flat_map(|list| list.split(", ")).filter(|run| !run.is_empty()) {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        let [first, last] = [first, last].map(|number| number.parse::<usize>().unwrap() * block);
        bytes[first..last + cluster].fill(0);
    }
    bytes
}

#[test]
fn zero_free_agrees_with_dumpe2fs() {
    for (options, has_uninit_groups) in [
        ("-b 4096", false),
        ("-b 4096 -g 1024", true),
        ("-b 1024", true),
        ("-b 2048 -g 1024 -O ^flex_bg,^64bit,^has_journal", true),
        ("-b 1024 -g 512 -O meta_bg,^resize_inode", true),
        ("-b 1024 -g 2048 -O sparse_super2", true),
        ("-b 1024 -g 2048 -O ^sparse_super,^resize_inode", true),
        ("-b 1024 -O ^metadata_csum,uninit_bg", true),
        ("-b 1024 -O ^metadata_csum,^uninit_bg", false),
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

        let report = publisher.publish(|options| options.zero_free = true);
        assert!(report.expect(options).packed_bytes < DISK_SIZE as u64 / 2, "{options}");
        let unpacked = publisher.unpack(1);
        assert!(fs::read(&unpacked).unwrap() == without_free_blocks(&source), "{options}");
        assert!(fs::read(&source).unwrap() == before, "{options}");
        tool(&["e2fsck", "-fn"], &unpacked);
    }
}

#[test]
fn zero_free_refuses_what_it_cannot_be_sure_of() {
    let publisher = dirty_ext4("-b 4096");
    let source = publisher.path("source");
    let clean = fs::read(&source).unwrap();
    let edits: [(&[&str], &str); 7] = [
        (&["debugfs", "-wR", "dirty"], "not clean"),
        (&["tune2fs", "-E", "force_fsck"], "not clean"),
        (&["debugfs", "-wR", "feature needs_recovery"], "not clean"),
        (&["debugfs", "-wR", "ssv last_orphan 12"], "orphaned"),
        (&["debugfs", "-wR", "feature FEATURE_I27"], "does not know"),
        (&["debugfs", "-wR", "freeb 2000"], "disagrees"),
        (&["truncate", "-s", "30M"], "larger than the disk"),
    ];
    for (edit, words) in edits {
        fs::write(&source, &clean).unwrap();
        tool(edit, &source);
        publisher.refusal(|options| options.zero_free = true, words);
    }
    fs::write(&source, noise(1 << 20, 1)).unwrap();
    publisher.refusal(|options| options.zero_free = true, "not an ext4");
    fs::write(&source, &clean).unwrap();
    tool(&["mke2fs", "-qF", "-t", "ext2"], &source);
    publisher.refusal(|options| options.zero_free = true, "not an ext4");
    assert!(!publisher.path("repo").exists());
}

#[test]
fn a_garbled_superblock_or_descriptor_causes_no_panic() {
    let publisher = dirty_ext4("-b 1024");
    let source = File::options().read(true).write(true).open(publisher.path("source")).unwrap();
    let mut clean = [0; 2048];
    source.read_exact_at(&mut clean, 1024).unwrap();
    // Each publish ends here, once the file system has been read.
    fs::write(publisher.path("repo"), "").unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..3000 {
        let mut bytes = clean;
        for _ in 0..rng.u8(1..6) {
            let at = [rng.usize(..0x68), rng.usize(..0x260), rng.usize(1024..1344)][rng.usize(..3)];
            bytes[at] = [0, 0xff, 1 << rng.u8(..8), rng.u8(..)][rng.usize(..4)];
        }
        source.write_all_at(&bytes, 1024).unwrap();
        match publisher.publish(|options| options.zero_free = true).unwrap_err() {
            rekindle_build::BuildError::Source { .. } => refused += 1,
            _ => accepted += 1,
        }
    }
    assert!(accepted > 100 && refused > 100, "{accepted} accepted, {refused} refused");
}

#[test]
fn a_folder_becomes_a_sound_file_system_with_room_to_spare() {
    let publisher = Publisher::new();
    let source = publisher.path("source");
    fill(&source);
    // More files than mke2fs would make inodes for.
    for number in 0..20_000 {
        let folder = source.join(format!("many/{}", number % 100));
        fs::create_dir_all(&folder).unwrap();
        File::create(folder.join(number.to_string())).unwrap();
    }
    publisher.publish(|_| {}).unwrap();
    let disk = publisher.unpack(1);
    tool(&["e2fsck", "-fn"], &disk);
    assert_eq!(tool(&["debugfs", "-R", "cat /twin"], &disk), "hello");
    let inode = tool(&["debugfs", "-R", "stat /etc/deep/motd"], &disk);
    assert!(inode.contains("04751") && inode.contains("Links: 2"), "{inode}");
    assert!(tool(&["debugfs", "-R", "stat /link"], &disk).contains("\"/nowhere\""));
    let free = without_free_blocks(&disk)
        .chunks(4096)
        .filter(|block| rekindle_format::is_zero(block))
        .count();
    assert!(free * 4096 > 32 << 20);
}

#[test]
fn the_same_files_give_the_same_release() {
    let publisher = Publisher::new();
    fill(&publisher.path("source"));
    let first = publisher.publish(|_| {}).unwrap();
    // The clock moves on, files are read, and their times of change are touched.
    std::thread::sleep(Duration::from_millis(1100));
    let read_long_ago = FileTimes::new().set_accessed(UNIX_EPOCH + Duration::from_secs(7));
    for name in ["source", "source/etc/0", "source/twin"] {
        File::open(publisher.path(name)).unwrap().set_times(read_long_ago).unwrap();
    }
    let again = publisher.publish(|_| {}).unwrap();
    assert_eq!((again.release, again.changed), (first.release, false));
}

#[test]
fn a_folder_gets_the_size_asked_for_or_a_refusal() {
    let publisher = Publisher::new();
    fill(&publisher.path("source"));
    publisher.refusal(|options| options.size = Some(2 << 20), "has room");
    publisher.refusal(|options| options.size = Some(2 << 40), "1 TiB");
    publisher.refusal(|options| options.repo = options.source.join("a/b"), "lies inside it");
    assert_eq!(publisher.publish(|options| options.size = Some(20 << 20)).unwrap().size, 20 << 20);
    tool(&["e2fsck", "-fn"], &publisher.unpack(1));

    fs::write(publisher.path("source/etc/key"), secret_key().to_pem()).unwrap();
    publisher.refusal(|_| {}, "is the secret key");
}
