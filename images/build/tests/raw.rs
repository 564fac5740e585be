//! Publishing raw disks, and the rules of versions and channels.

mod common;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;

use common::{Publisher, key, noise};
use rekindle_build::{Progress, PromoteOptions, PublishOptions, promote, publish};
use rekindle_format::{Channel, DISK_STREAM, MAX_STREAM_SIZE, SecretKey, Signed};

fn with_source(bytes: &[u8]) -> Publisher {
    let publisher = Publisher::new();
    fs::write(publisher.path("source"), bytes).unwrap();
    publisher
}

/// The version and sequence of `latest`.
fn latest(publisher: &Publisher) -> (u64, u64) {
    let bytes = fs::read(publisher.path("repo/os/channels/latest")).unwrap();
    let (channel, _) = Signed::<Channel>::parse(&bytes).unwrap().verify(|_| true).unwrap();
    (channel.version, channel.sequence)
}

/// Every file under `folder`, and its inode, which a rewrite changes.
fn files(folder: &Path) -> Vec<(PathBuf, u64)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match path.is_dir() {
            true => found.extend(files(&path)),
            false => found.push((path.clone(), path.metadata().unwrap().ino())),
        }
    }
    found.sort();
    found
}

fn text(length: usize, seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..).flat_map(|_| noise(32, rng.u64(..500))).take(length).collect()
}

#[test]
fn every_size_comes_back_exactly() {
    for (seed, size) in (0..).zip([1, 4095, 4096, 4097, 1 << 19, (1 << 19) + 1, (3 << 20) + 77]) {
        for bytes in [noise(size, seed), text(size, seed), vec![0; size]] {
            let publisher = with_source(&bytes);
            assert_eq!(publisher.publish(|_| {}).unwrap().size, size as u64);
            assert!(fs::read(publisher.unpack(1)).unwrap() == bytes, "{size} bytes");
        }
    }
}

#[test]
fn a_dictionary_is_stored_only_where_it_pays() {
    for (bytes, pays) in [(text(4 << 20, 1), true), (noise(4 << 20, 1), false)] {
        let publisher = with_source(&bytes);
        publisher.publish(|_| {}).unwrap();
        assert_eq!(publisher.manifest(1).streams[DISK_STREAM].dictionary.is_some(), pays);
    }
}

#[test]
fn a_small_disk_gets_a_small_dictionary_however_much_its_blocks_share() {
    let mut rng = fastrand::Rng::with_seed(1);
    let bytes = Vec::from_iter((0..4096).flat_map(|_| noise(1024, rng.u64(..400))));
    let publisher = with_source(&bytes);
    publisher.publish(|_| {}).unwrap();
    let dictionary = publisher.manifest(1).streams[DISK_STREAM].dictionary.unwrap();
    assert!((32 << 10..65 << 10).contains(&dictionary.location.length), "{dictionary:?}");
}

#[test]
fn frames_continue_in_the_next_pack_and_equal_blocks_are_stored_once() {
    let bytes = [noise(66 << 20, 1), noise(8 << 20, 1)].concat();
    let publisher = with_source(&bytes);
    assert!(publisher.publish(|_| {}).unwrap().packed_bytes < 67 << 20);
    let packs = publisher.manifest(1).packs.0;
    assert!(packs.len() == 2 && packs[0].size <= 64 << 20, "{packs:?}");
    assert!(fs::read(publisher.unpack(1)).unwrap() == bytes);
}

#[test]
fn a_sparse_tebibyte_costs_only_its_data_and_more_is_refused() {
    let publisher = Publisher::new();
    let source = File::create(publisher.path("source")).unwrap();
    let places = [0, (5 << 30) + 4000, MAX_STREAM_SIZE - 5000];
    for at in places {
        source.write_all_at(&noise(5000, at), at).unwrap();
    }
    let options = PublishOptions::new(
        publisher.path("source"),
        publisher.path("repo"),
        "os".parse().unwrap(),
    );
    let mut steps = Vec::new();
    let report = publish(&options, &key(), |step| steps.push(step)).unwrap();
    let [.., Progress::Packing { done, total }, Progress::Storing] = steps[..] else {
        panic!("{steps:?}")
    };
    assert!(done == total && total < 16 << 20 && report.size == MAX_STREAM_SIZE, "{steps:?}");
    let unpacked = File::open(publisher.unpack(1)).unwrap();
    for at in places {
        let mut bytes = vec![0; 5000];
        unpacked.read_exact_at(&mut bytes, at).unwrap();
        assert_eq!(bytes, noise(5000, at));
    }

    for size in [MAX_STREAM_SIZE + 1, 0] {
        source.set_len(size).unwrap();
        publisher.refusal(|_| {}, "from 1 byte to 1 TiB");
    }
}

#[test]
fn a_source_that_changes_meanwhile_is_not_signed() {
    let publisher = with_source(&noise(1 << 20, 1));
    let options = PublishOptions::new(
        publisher.path("source"),
        publisher.path("repo"),
        "os".parse().unwrap(),
    );
    let source = File::options().write(true).open(&options.source).unwrap();
    for size in [2 << 20, 5] {
        let refusal = publish(&options, &key(), |_| source.set_len(size).unwrap()).unwrap_err();
        assert!(refusal.to_string().contains("changed while it was read"), "{refusal}");
    }
    assert_eq!(files(&options.repo), []);
}

#[test]
fn repeating_changes_nothing_but_finishes_what_was_left() {
    let publisher = with_source(&text(2 << 20, 1));
    let first = publisher.publish(|_| {}).unwrap();
    let before = files(&publisher.path("repo"));
    for version in [None, Some(1)] {
        let again = publisher.publish(|options| options.version = version).unwrap();
        assert_eq!((again.version, again.release, again.changed), (1, first.release, false));
        assert_eq!(files(&publisher.path("repo")), before);
    }

    fs::remove_dir_all(publisher.path("repo/os/channels")).unwrap();
    fs::remove_dir_all(publisher.path("repo/os/packs")).unwrap();
    assert!(publisher.publish(|_| {}).unwrap().changed);
    assert_eq!(latest(&publisher), (1, 1));
    assert!(fs::read(publisher.unpack(1)).unwrap() == text(2 << 20, 1));
}

#[test]
fn versions_and_min_version_only_rise() {
    let publisher = with_source(b"one");
    publisher.refusal(|options| options.min_version = Some(2), "above its version");
    publisher
        .publish(|options| (options.version, options.min_version) = (Some(5), Some(4)))
        .unwrap();

    fs::write(publisher.path("source"), "two").unwrap();
    let before = files(&publisher.path("repo"));
    publisher.refusal(|options| options.version = Some(5), "already exists");
    publisher.refusal(|options| options.version = Some(4), "versions only rise");
    publisher.refusal(|options| options.version = Some(u64::MAX), "2^53");
    publisher.refusal(|options| options.min_version = Some(3), "cannot be lowered");
    assert_eq!(files(&publisher.path("repo")), before);

    let next = publisher.publish(|_| {}).unwrap();
    assert_eq!((next.version, next.min_version), (6, 4));
    let raised = publisher.publish(|options| options.min_version = Some(6)).unwrap();
    assert_eq!((raised.version, raised.min_version), (7, 6));
    let renewed = publisher.publish(|options| options.expires = Some(1 << 40)).unwrap();
    assert_eq!((renewed.version, publisher.manifest(8).expires), (8, Some(1 << 40)));
}

#[test]
fn only_promote_moves_a_channel_back() {
    let publisher = with_source(b"one");
    publisher.publish(|_| {}).unwrap();
    fs::write(publisher.path("source"), "two").unwrap();
    publisher.publish(|options| options.min_version = Some(2)).unwrap();
    fs::write(publisher.path("source"), "one").unwrap();
    assert!(!publisher.publish(|options| options.version = Some(1)).unwrap().changed);
    assert_eq!(latest(&publisher), (2, 2));

    let repo = publisher.path("repo");
    let name = "os".parse().unwrap();
    let access = Default::default();
    let channel = Default::default();
    let options = PromoteOptions { repo, access, name, version: 1, channel };
    let stranger =
        promote(&options, &rekindle_build::Signer::Key(SecretKey::from_seed([2; 32]))).unwrap_err();
    assert!(stranger.to_string().contains("this key signed neither"), "{stranger}");
    for changed in [true, false] {
        let report = promote(&options, &key()).unwrap();
        assert!(report.changed == changed && report.warnings[0].contains("min_version"));
        assert_eq!(latest(&publisher), (1, 3));
    }
}

#[test]
fn publishers_at_once_each_get_a_version() {
    let publisher = &Publisher::new();
    thread::scope(|scope| {
        for seed in 0..6 {
            scope.spawn(move || {
                let source = publisher.path(&format!("source-{seed}"));
                fs::write(&source, noise(100_000, seed)).unwrap();
                let report = publisher.publish(|options| options.source = source).unwrap();
                let stored = &publisher.manifest(report.version).streams[DISK_STREAM];
                assert_eq!(stored.root_hash, report.root_hash);
            });
        }
    });
    assert_eq!(latest(publisher), (6, 6));
}
