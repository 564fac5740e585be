//! What the cases share and only read: the small kernel, and a root file system with busybox.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

pub use rekindle_e2e::network::{isolate_network, make_tap};
use rekindle_e2e::{Cmd, MIB, Process, World, guest, image, project_root, suite};

pub struct Fixture(PathBuf);

pub fn stock_firecracker() -> Option<PathBuf> {
    path_in("FIRECRACKER_BIN")
}

pub fn earlier_monitor() -> Option<PathBuf> {
    path_in("REKINDLE_EARLIER_VMM")
}

fn path_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Publishes the images `root`, `data` and `late`, each from the file of that name.
    fn prepare(&self) {
        let sources = project_root().join("tests/suites/firecracker");
        let tree = self.path("tree");
        for folder in ["bin", "dev", "proc", "sys", "tmp"] {
            fs::create_dir_all(tree.join(folder)).unwrap();
        }
        fs::copy("/bin/busybox", tree.join("bin/busybox")).unwrap();
        for applet in
            Cmd::new("/bin/busybox").arg("--list").ok().stdout.lines().filter(|it| *it != "busybox")
        {
            symlink("busybox", tree.join("bin").join(applet)).unwrap();
        }
        fs::copy(sources.join("init"), tree.join("init")).unwrap();
        fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755)).unwrap();
        Cmd::new("gcc")
            .arg("-static")
            .flag("-o", tree.join("bin/vsock"))
            .arg(sources.join("vsock.c"))
            .ok();
        let format = Cmd::new("mke2fs").args(["-qt", "ext4", "-b", "4096", "-O", "^has_journal"]);
        format.flag("-d", &tree).arg(self.path("root")).arg("8M").ok();
        image::noise(&self.path("data"), MIB, 1);
        image::noise(&self.path("late"), MIB, 9);

        let publisher = World { repo: self.path("repo"), ..World::new() };
        for name in ["root", "data", "late"] {
            publisher.publish(self.path(name), name);
        }
        fs::copy(&publisher.public_key, self.path("key.pub")).unwrap();
        symlink(guest::file("small-vmlinux"), self.path("kernel")).unwrap();
        symlink(guest::file("initrd"), self.path("initrd")).unwrap();
        symlink(guest::file("agent"), self.path("agent.cpio")).unwrap();
    }
}

impl Fixture {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// A host that has nothing yet, and trusts the publisher.
    pub fn host(&self) -> World {
        World { repo: self.path("repo"), public_key: self.path("key.pub"), ..World::new() }
    }

    /// A copy of the image `root`, in which the superblock and a tenth of the rest are wrong.
    pub fn damaged_root(&self, disk: &Path) {
        image::copy(&self.path("root"), disk);
        image::damage(disk, 10, 1);
        image::damage_blocks(disk, &[0], 2);
    }

    /// `rekindle blk` of `image` on the file `disk`, read-only, once it listens at `blk.sock`.
    pub fn blk(&self, host: &World, image: &str, disk: &str) -> Process {
        let blk = host.host("blk", image, &host.repo).args(["--read-only", "--socket", "blk.sock"]);
        let mut blk = blk.flag("--disk", disk).spawn();
        blk.wait_for_line("listening on ");
        blk
    }
}

/// `hlt`, for ever.
pub const HALT: &[u8] = &[0xf4, 0xeb, 0xfd];

/// A kernel that is nothing but this machine code, and so starts at once.
pub fn write_kernel(path: &Path, code: &[u8]) {
    const ADDRESS: u64 = 16 << 20;
    let (words, len) = (
        |words: &[u64]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes())),
        code.len() as u64,
    );
    let kind = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0";
    let sizes = [0, 0, 0, 0, 64, 0, 56, 0, 1, 0, 0, 0, 0, 0, 0, 0];
    let segment = words(&[5 << 32 | 1, 120, ADDRESS, ADDRESS, len, len, 1]);
    fs::write(path, [&kind[..], &words(&[ADDRESS, 64, 0]), &sizes, &segment, code].concat())
        .unwrap();
}
