//! Folders, checked against e2fsprogs.

mod common;
#[path = "common/e2fsprogs.rs"]
mod e2fsprogs;

use std::fs::{self, File, FileTimes};
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use common::{Publisher, noise, secret_key};
use e2fsprogs::{fill, tool, without_free_blocks};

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

/// Its holes alone are past the limit on what is read.
#[test]
fn a_sparse_file_costs_what_it_holds() {
    let publisher = Publisher::new();
    fs::create_dir(publisher.path("source")).unwrap();
    let file = File::create(publisher.path("source/lastlog")).unwrap();
    let blocks = [0, 5, 1 << 20, 3 << 28];
    for block in blocks {
        file.write_all_at(&noise(4096, block), block * 4096).unwrap();
    }
    file.set_len(4 << 40).unwrap();
    assert!(publisher.publish(|_| {}).unwrap().packed_bytes < 1 << 20);
    let path = publisher.unpack(1);
    tool(&["e2fsck", "-fn"], &path);
    let inode = tool(&["debugfs", "-R", "stat /lastlog"], &path);
    assert!(inode.contains("Size: 4398046511104") && inode.contains("Blockcount: 32"), "{inode}");
    let disk = File::open(&path).unwrap();
    for block in blocks {
        let place = tool(&["debugfs", "-R", &format!("bmap /lastlog {block}")], &path);
        let mut bytes = vec![0; 4096];
        disk.read_exact_at(&mut bytes, place.trim().parse::<u64>().unwrap() * 4096).unwrap();
        assert_eq!(bytes, noise(4096, block));
    }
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
