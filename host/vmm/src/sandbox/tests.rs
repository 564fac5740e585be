//! Each test confines a copy of this test program, which then does one forbidden thing.

use std::fs::{self, File};
use std::net::UdpSocket;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use super::*;
use crate::{signals, threads};

const IS_COPY: &str = "REKINDLE_SANDBOXED";
const SECCOMP: Settings = Settings { seccomp: true, landlock: false };
const LANDLOCK: Settings = Settings { seccomp: false, landlock: true };

/// The copy works in an empty folder but for `inside`, and must end with `status`.
#[track_caller]
fn confined(settings: Settings, paths: &[PathBuf], status: i32, attempt: impl FnOnce()) {
    if std::env::var_os(IS_COPY).is_some() {
        signals::catch().unwrap();
        enter(settings, paths, CustomFilters::default(), || Ok(())).unwrap();
        attempt();
        std::process::exit(42);
    }
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("inside")).unwrap();
    let mut copy = Command::new(std::env::current_exe().unwrap());
    copy.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    let output = copy.env(IS_COPY, "").current_dir(&folder).output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    assert_eq!(
        String::from_utf8_lossy(&output.stderr).contains("forbids system call"),
        status == 148
    );
}

fn on_vcpu(work: fn()) {
    threads::spawn(Role::Vcpu { index: 0, has_pci: true }, work).unwrap().join().unwrap();
}

fn has_landlock() -> bool {
    let probe = || files::restrict_thread().is_ok() && File::open(".").is_err();
    std::thread::spawn(probe).join().unwrap()
}

#[test]
fn the_process_runs_no_program() {
    use std::os::unix::process::CommandExt;
    confined(SECCOMP, &[], 148, || drop(Command::new("/bin/true").exec()));
}

#[test]
fn the_process_opens_no_network_socket() {
    confined(SECCOMP, &[], 148, || drop(UdpSocket::bind("127.0.0.1:0")));
}

#[test]
fn a_vcpu_opens_no_socket() {
    confined(SECCOMP, &[], 148, || on_vcpu(|| drop(UnixDatagram::unbound())));
}

#[test]
fn only_the_main_thread_opens_files() {
    confined(SECCOMP, &[], 42, || {
        UnixDatagram::unbound().unwrap();
        fs::write("file", "").unwrap();
        on_vcpu(|| assert!(File::open("file").is_err()));
    });
}

#[test]
fn landlock_alone_keeps_threads_from_files_and_the_process_from_programs() {
    if !has_landlock() {
        return eprintln!("left out: this kernel has no Landlock");
    }
    confined(LANDLOCK, &[], 42, || {
        fs::write("file", "").unwrap();
        on_vcpu(|| assert!(File::open("file").is_err()));
        assert!(Command::new("/bin/true").status().is_err() && fs::create_dir("new").is_err());
    });
}

#[test]
fn allowed_paths_are_the_only_ones() {
    if !has_landlock() {
        return eprintln!("left out: this kernel has no Landlock");
    }
    confined(LANDLOCK, &["inside".into()], 42, || {
        fs::write("inside/file", "").unwrap();
        assert!(fs::write("file", "").is_err());
    });
}
