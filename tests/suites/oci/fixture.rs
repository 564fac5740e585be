//! The test image, as an OCI layout and as a release, and a publisher who is not root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rekindle_e2e::{Cmd, World, binary, guest, suite};
use serde_json::Value;

use crate::layers;

/// The same files as the image `app`, with nothing said about what to run, or as whom.
pub const AS_ROOT: &str = "as-root";

pub struct Fixture(pub PathBuf);

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn prepare(&self) {
        fs::set_permissions(&self.0, Permissions::from_mode(0o777)).unwrap();
        // The build folder may be closed to other users.
        fs::copy(binary("rekindle"), self.path("rekindle")).unwrap();
        self.unprivileged().args(["keygen", "key"]).ok();
        self.make_layout("layout", &layers::all());
        self.publish("layout", AS_ROOT);
        self.shell(
            "umoci config --image layout:v1 --config.entrypoint entrypoint --config.cmd default \
             --config.env GREETING=hello --config.user app --config.workingdir /srv",
        );
        self.publish("layout", "app");

        fs::create_dir(self.path("guest")).unwrap();
        symlink(guest::file("small-kernel"), self.path("guest/kernel")).unwrap();
        symlink(guest::file("agent"), self.path("guest/agent.cpio")).unwrap();
        let sudo = if is_root() { "" } else { "sudo" };
        self.shell(&format!(
            "{sudo} sh -ec 'trap \"rm -rf bundle\" EXIT; umoci unpack --image layout:v1 bundle >&2
             PATH=/bin /usr/sbin/chroot bundle/rootfs list /' >expected"
        ));
    }
}

impl Fixture {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Runs in the fixture's folder, and returns what it printed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let shell = Cmd::new("sh").args(["-ec", script]).current_dir(&self.0);
        shell.env("HOME", &self.0).limit(guest::LIMIT).ok().stdout
    }

    /// Its one image is tagged `v1`.
    pub fn make_layout(&self, name: &str, layers: &[Vec<u8>]) {
        self.shell(&format!("umoci init --layout {name}; umoci new --image {name}:v1"));
        for layer in layers {
            fs::write(self.path("layer.tar"), layer).unwrap();
            self.shell(&format!("umoci raw add-layer --image {name}:v1 layer.tar"));
        }
    }

    fn unprivileged(&self) -> Cmd {
        let nobody = ["--reuid=65534", "--regid=65534", "--clear-groups"];
        let command = Cmd::new("setpriv").args(nobody.into_iter().filter(|_| is_root()));
        command.arg(self.path("rekindle")).current_dir(&self.0).env("HOME", &self.0)
    }

    pub fn publish_command(&self, source: &str, name: &str) -> Cmd {
        // umoci and skopeo write files that only their owner can read.
        self.shell("chmod -R a+rX .");
        let publish = self.unprivileged().args(["publish", source, "--name", name]);
        publish.args(["--key", "key", "--repo", "repo", "--json"])
    }

    /// Returns the report.
    #[track_caller]
    pub fn publish(&self, source: &str, name: &str) -> Value {
        self.publish_command(source, name).ok().json()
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
