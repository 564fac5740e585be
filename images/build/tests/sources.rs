//! What must not be signed: a source that holds the key, that changes, or that is past a limit.

mod common;

use std::fs::{self, File, FileTimes};
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use common::{Publisher, key, noise, secret_key};
use rekindle_build::{Progress, PublishOptions, Signer, publish};
use rekindle_format::SecretKey;
use rekindle_format::snapshot::{MAX_MEMORY, Snapshot};

const MIB: usize = 1 << 20;

fn options(publisher: &Publisher) -> PublishOptions {
    PublishOptions::new(publisher.path("source"), publisher.path("repo"), "os".parse().unwrap())
}

fn tar(folder: &Path, archive: &Path, flags: &str) {
    let mut tar = Command::new("tar");
    assert!(tar.arg(flags).arg(archive).arg("-C").arg(folder).arg(".").status().unwrap().success());
}

#[track_caller]
fn assert_nothing_is_stored(publisher: &Publisher) {
    assert!(!publisher.path("repo/os").exists());
}

#[test]
fn the_signing_key_is_found_in_a_folder_in_any_guise() {
    let publisher = Publisher::new();
    let pem = secret_key().to_pem();
    let body = pem.lines().nth(1).unwrap();
    fs::create_dir_all(publisher.path("source/etc")).unwrap();
    let copy = publisher.path("source/etc/copy");
    for guise in [
        pem.clone().into_bytes(),
        format!("# the build key\r\n{}", pem.replace('\n', "\r\n")).into(),
        format!("{{\"key\": {pem:?}}}").into(),
        format!("{}\n    {}", &body[..32], &body[32..]).into(),
        BASE64_STANDARD.decode(body).unwrap(),
        [noise(3 * MIB + 5, 1), pem.clone().into()].concat(),
    ] {
        fs::write(&copy, guise).unwrap();
        publisher.refusal(|_| {}, "etc/copy\": it is the secret key");
    }
    let command = Signer::Command { line: "false".into(), key: key().public() };
    let refusal = publish(&options(&publisher), &command, |_| {}).unwrap_err().to_string();
    assert!(refusal.contains("it is the secret key"), "{refusal}");
    assert_nothing_is_stored(&publisher);

    // Another key may belong in an image, and a symbolic link holds only a path.
    fs::write(&copy, SecretKey::from_seed([2; 32]).to_pem()).unwrap();
    fs::write(publisher.path("key"), &pem).unwrap();
    symlink(publisher.path("key"), publisher.path("source/link")).unwrap();
    let version = publisher.publish(|_| {}).unwrap().version;
    let disk = fs::read(publisher.unpack(version)).unwrap();
    assert_eq!(memchr::memmem::find(&disk, body.as_bytes()), None);
}

#[test]
fn the_signing_key_is_found_in_an_archive_and_across_any_border_of_a_disk() {
    let publisher = Publisher::new();
    let pem = secret_key().to_pem();
    fs::create_dir(publisher.path("files")).unwrap();
    fs::write(publisher.path("files/key"), &pem).unwrap();
    tar(&publisher.path("files"), &publisher.path("source"), "-czf");
    publisher.refusal(|_| {}, "source\": it holds the secret key");
    for offset in [4096 - 60, MIB - 60, MIB - 44] {
        fs::write(publisher.path("source"), [noise(offset, 1), pem.clone().into()].concat())
            .unwrap();
        publisher.refusal(|_| {}, &format!("the secret key that signs, at byte {}", offset + 40));
    }
    assert_nothing_is_stored(&publisher);
}

/// Neither the size nor the time of modification tells of this.
fn change_by_stealth(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"!", file.metadata().unwrap().len() - 1).unwrap();
    file.set_times(FileTimes::new().set_modified(modified)).unwrap();
}

/// A publish during which `change` is done to the file `name` names that file, and stores nothing.
#[track_caller]
fn assert_noticed(publisher: &Publisher, options: &PublishOptions, name: &str, change: fn(&Path)) {
    let path = publisher.path(name);
    let mut change = Some(change);
    let refusal = publish(options, &key(), |step| {
        if matches!(step, Progress::Packing { .. }) {
            change.take().inspect(|change| change(&path));
        }
    });
    let refusal = refusal.unwrap_err().to_string();
    assert!(refusal.contains(&format!("{name}\": it changed while it was read")), "{refusal}");
    assert_nothing_is_stored(publisher);
}

#[test]
fn a_file_that_changes_meanwhile_is_not_signed() {
    let publisher = Publisher::new();
    let source = publisher.path("source");
    let options = options(&publisher);
    fs::write(&source, noise(MIB, 1)).unwrap();
    assert_noticed(&publisher, &options, "source", change_by_stealth);
    assert_noticed(&publisher, &options, "source", |path| {
        fs::write(path.with_extension("new"), noise(MIB, 2)).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    });
    fs::create_dir(publisher.path("files")).unwrap();
    for flags in ["-cf", "-czf"] {
        tar(&publisher.path("files"), &source, flags);
        assert_noticed(&publisher, &options, "source", change_by_stealth);
    }
}

#[test]
fn a_folder_that_changes_meanwhile_is_not_signed() {
    let publisher = Publisher::new();
    let options = options(&publisher);
    fs::create_dir_all(publisher.path("source/etc")).unwrap();
    fs::write(publisher.path("source/etc/motd"), "hello").unwrap();
    assert_noticed(&publisher, &options, "source/etc/motd", change_by_stealth);
    assert_noticed(&publisher, &options, "source/etc/new", |path| fs::write(path, "").unwrap());
    assert_noticed(&publisher, &options, "source/etc", |path| {
        fs::remove_file(path.join("new")).unwrap();
    });
    publisher.publish(|_| {}).unwrap();
}

fn snapshot(publisher: &Publisher, memory_size: u64, machine_config: &str) -> PublishOptions {
    let machine = format!(r#"{{"config": {{"machine-config": {{{machine_config}}}}}}}"#);
    let machine = machine.parse().unwrap();
    let state: Snapshot =
        Snapshot { memory_size, is_diff: false, drives: vec![], interfaces: vec![], machine };
    fs::write(publisher.path("source"), state.encode().unwrap()).unwrap();
    File::create(publisher.path("memory")).unwrap().set_len(memory_size).unwrap();
    PublishOptions { memory: Some(publisher.path("memory")), plaintext: true, ..options(publisher) }
}

#[test]
fn a_snapshot_that_changes_meanwhile_is_not_signed() {
    let publisher = Publisher::new();
    for name in ["memory", "source"] {
        let options = snapshot(&publisher, 1 << 20, r#""mem_size_mib": 1"#);
        assert_noticed(&publisher, &options, name, change_by_stealth);
    }
}

#[test]
fn a_snapshot_past_a_limit_is_refused_before_anything_is_made() {
    let publisher = Publisher::new();
    for (memory_size, config, words) in [
        (MAX_MEMORY + (1 << 20), "", "262145 MiB of memory, and the limit"),
        (1 << 20, r#""mem_size_mib": 4000000000"#, "4000000000 MiB of memory, and the limit"),
        (1 << 20, r#""vcpu_count": 33"#, "33 vCPUs, and the limit"),
        (1 << 20, r#""mem_size_mib": 2"#, "its state needs 2097152"),
    ] {
        let snapshot = snapshot(&publisher, memory_size, config);
        publisher.refusal(|options| *options = snapshot, words);
    }
    assert!(!publisher.path("repo").exists());
}

#[test]
fn a_snapshot_s_memory_is_never_zeroed() {
    let publisher = Publisher::new();
    let options = snapshot(&publisher, 4 << 20, "");
    fs::write(publisher.path("memory"), noise(4 * MIB, 1)).unwrap();
    let mut mke2fs = Command::new("/sbin/mke2fs");
    mke2fs.args(["-qFt", "ext4", "-E", "nodiscard"]).arg(publisher.path("memory"));
    assert!(mke2fs.status().unwrap().success());
    let memory = fs::read(publisher.path("memory")).unwrap();
    let report = publish(&options, &key(), |_| {}).unwrap();
    assert_eq!(report.root_hash, rekindle_format::verity::root_hash(&memory));
}
