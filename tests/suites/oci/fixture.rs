//! What the cases share and only read: the test image, as an OCI layout and as a release.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rekindle_e2e::{Cmd, World, guest, suite};

use crate::layers;
use crate::publisher::{Publisher, is_root};

/// The same files as the image `app`, with nothing said about what to run, or as whom.
pub const AS_ROOT: &str = "as-root";

const PUBLISHERS_FILES: [&str; 4] = ["key", "key.pub", "layout", "repo"];

pub struct Fixture(PathBuf);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn prepare(&self) {
        let publisher = Publisher::new();
        publisher.rekindle().args(["keygen", "key"]).ok();
        publisher.make_layout("layout", &layers::all());
        publisher.publish("layout", AS_ROOT);
        publisher.shell(
            "umoci config --image layout:v1 --config.entrypoint entrypoint --config.cmd default \
             --config.env GREETING=hello --config.user app --config.workingdir /srv",
        );
        publisher.publish("layout", "app");
        let files = PUBLISHERS_FILES.map(|name| publisher.path(name));
        Cmd::new("cp").arg("-a").args(files).arg(&self.0).ok();

        fs::create_dir(self.path("guest")).unwrap();
        symlink(guest::file("small-kernel"), self.path("guest/kernel")).unwrap();
        symlink(guest::file("agent"), self.path("guest/agent.cpio")).unwrap();
        let sudo = if is_root() { "" } else { "sudo" };
        let expected = publisher.shell(&format!(
            "{sudo} sh -ec 'trap \"rm -rf bundle\" EXIT; umoci unpack --image layout:v1 bundle >&2
             PATH=/bin /usr/sbin/chroot bundle/rootfs list /'"
        ));
        fs::write(self.path("expected"), expected).unwrap();
    }
}

impl Fixture {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// One for a case alone, with copies of the key, the layout and the repository.
    pub fn publisher(&self) -> Publisher {
        let publisher = Publisher::new();
        let files = PUBLISHERS_FILES.map(|name| self.path(name));
        Cmd::new("cp").arg("-a").args(files).arg(publisher.path(".")).ok();
        publisher
    }

    /// A command for a new host that trusts the publisher.
    pub fn on(&self, host: &World, subcommand: &str, image: &str) -> Cmd {
        let command = host.host(subcommand, image, self.path("repo")).limit(guest::LIMIT);
        command.flag("--trust", self.path("key.pub")).env("REKINDLE_GUEST_DIR", self.path("guest"))
    }
}

#[track_caller]
pub fn e2fsprogs(arguments: &[&str], disk: &Path) -> String {
    Cmd::new(format!("/sbin/{}", arguments[0])).args(&arguments[1..]).arg(disk).ok().stdout
}
