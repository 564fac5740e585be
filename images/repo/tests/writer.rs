//! The writer's promises: one owner for a version, nothing half-written, nothing left by a crash.

use std::path::Path;
use std::sync::mpsc;
use std::{fs, thread};

use rekindle_format::{Digest, ImageName, Manifest, SecretKey, Signed, layout};
use rekindle_repo::{ImageWriter, Repository, RepositoryError, StagedPack};

fn name() -> ImageName {
    "os".parse().unwrap()
}

fn lock(root: &Path) -> ImageWriter {
    Repository::new(root, &Default::default())
        .unwrap()
        .lock(&name(), || panic!("nobody holds the lock"))
        .unwrap()
}

fn release(version: u64, min_version: u64) -> (Signed<Manifest>, Manifest) {
    let manifest = Manifest { min_version, ..Manifest::new(name(), version) };
    (Signed::sign(&manifest, &SecretKey::from_seed([1; 32])).unwrap(), manifest)
}

fn add(writer: &ImageWriter, version: u64, min_version: u64) -> Result<(), RepositoryError> {
    let (signed, manifest) = release(version, min_version);
    writer.add_release((&signed, &manifest))
}

fn stage(writer: &ImageWriter) -> StagedPack {
    let mut pack = writer.start_pack().unwrap();
    pack.append(b"frame").unwrap();
    pack.finish().unwrap()
}

#[test]
fn a_version_is_written_once() {
    let root = tempfile::tempdir().unwrap();
    let writer = lock(root.path());
    for version in [10, 9] {
        add(&writer, version, 0).unwrap();
    }
    let again = add(&writer, 9, 1);
    assert!(matches!(again, Err(RepositoryError::VersionTaken { version: 9, .. })), "{again:?}");
    assert_eq!(writer.release(9).unwrap().unwrap(), release(9, 0));

    for stray in ["011", "+12", "13.bak"] {
        fs::write(root.path().join("os/releases").join(stray), "").unwrap();
    }
    assert_eq!(
        Repository::new(root.path(), &Default::default()).unwrap().versions(&name()).unwrap(),
        [9, 10]
    );
}

#[test]
fn a_misplaced_or_changed_release_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let writer = lock(root.path());
    add(&writer, 1, 0).unwrap();
    fs::rename(root.path().join("os/releases/1"), root.path().join("os/releases/2")).unwrap();
    let changed = str::from_utf8(release(3, 3).0.as_bytes())
        .unwrap()
        .replace("n_version\":3", "n_version\":0");
    fs::write(root.path().join("os/releases/3"), changed).unwrap();
    for version in [2, 3] {
        assert!(matches!(writer.release(version), Err(RepositoryError::Damaged { .. })));
    }
}

#[test]
fn a_pack_appears_whole_under_its_digest_and_is_mended() {
    let root = tempfile::tempdir().unwrap();
    let writer = lock(root.path());
    let contents = b"rekindle-pack 1\nframe";
    let path = root.path().join(layout::pack(&name(), &Digest::of(contents)));
    let staged = stage(&writer);
    assert!(!path.exists());
    writer.add_pack(staged).unwrap();
    assert_eq!(fs::read(&path).unwrap(), contents);

    fs::write(&path, b"rekindle-pack 1\nfr4me").unwrap();
    writer.add_pack(stage(&writer)).unwrap();
    assert_eq!(fs::read(&path).unwrap(), contents);
}

#[test]
fn the_next_writer_drops_what_a_crash_left() {
    let root = tempfile::tempdir().unwrap();
    let left = lock(root.path()).scratch(false).join("half-a-pack");
    fs::create_dir_all(left.parent().unwrap()).unwrap();
    fs::write(&left, "").unwrap();
    let _writer = lock(root.path());
    assert!(!left.exists());
}

#[test]
fn a_second_writer_waits_for_the_first() {
    let root = tempfile::tempdir().unwrap();
    let first = lock(root.path());
    let staged = stage(&first);
    let (waiting, is_waiting) = mpsc::channel();
    let repository = Repository::new(root.path(), &Default::default()).unwrap();
    let second = thread::spawn(move || {
        let writer = repository.lock(&name(), move || waiting.send(()).unwrap()).unwrap();
        writer.release(1).unwrap().is_some()
    });
    is_waiting.recv().unwrap();
    first.add_pack(staged).unwrap();
    add(&first, 1, 0).unwrap();
    drop(first);
    assert!(second.join().unwrap());
}
