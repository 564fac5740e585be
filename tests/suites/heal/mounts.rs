//! File systems and devices of a test's own. They take root, and vanish however the test ends.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, thread};

use rekindle_e2e::Cmd;

const INSIDE: &str = "HEAL_SUITE_HAS_PRIVATE_MOUNTS";

/// Runs the calling test again, as root in a mount namespace of its own, where it runs `body`.
#[track_caller]
pub fn privately(body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let is_root = rustix::process::geteuid().is_root();
    let as_root = if is_root { Cmd::new("env") } else { Cmd::new("sudo").arg("env") };
    let unshare = as_root.arg(format!("{INSIDE}=1")).args(["unshare", "--mount"]);
    let test = unshare.arg(env::current_exe().unwrap()).arg(thread::current().name().unwrap());
    let output = test.arg("--exact").ok();
    assert!(output.stdout.contains(" 1 passed"), "{output}");
}

pub struct Tmpfs(pub PathBuf);

impl Tmpfs {
    pub fn mount(path: PathBuf, size: u64) -> Self {
        assert!(env::var_os(INSIDE).is_some());
        fs::create_dir_all(&path).unwrap();
        Cmd::new("mount")
            .args(["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"])
            .arg(&path)
            .ok();
        Self(path)
    }

    pub fn remount(&self, options: &str) {
        Cmd::new("mount").flag("-o", format!("remount,{options}")).arg(&self.0).ok();
    }

    /// Takes all the space that is left, with a file whose path it returns.
    pub fn fill(&self) -> PathBuf {
        let path = self.0.join("filler");
        let mut file = File::create(&path).unwrap();
        while file.write_all(&[1; 4096]).is_ok() {}
        path
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        Cmd::new("umount").arg("--lazy").arg(&self.0).run();
    }
}

pub struct LoopDevice {
    pub path: PathBuf,
    /// The device is detached when the last descriptor for it is closed.
    _open: File,
}

impl LoopDevice {
    pub fn over(file: &Path) -> Self {
        let path = PathBuf::from(
            Cmd::new("losetup").args(["--find", "--show"]).arg(file).ok().stdout.trim(),
        );
        let open = File::open(&path).unwrap();
        Cmd::new("losetup").flag("--detach", &path).ok();
        Self { path, _open: open }
    }
}
