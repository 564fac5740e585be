//! A publisher who is not root, with a key, sources and a repository in one folder.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rekindle_e2e::{Cmd, Scratch, World, binary, copy_program, guest};
use serde_json::Value;

pub struct Publisher(Scratch);

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl Publisher {
    /// Has neither key nor repository yet.
    pub fn new() -> Self {
        let publisher = Self(Scratch::default());
        fs::set_permissions(publisher.0.root(), Permissions::from_mode(0o777)).unwrap();
        // The build folder may be closed to other users.
        copy_program(&binary("rekindle"), &publisher.path("rekindle"));
        publisher
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path(name)
    }

    /// Runs in the publisher's folder, and returns what it printed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let shell = Cmd::new("sh").args(["-ec", script]).current_dir(self.0.root());
        shell.env("HOME", self.0.root()).limit(guest::LIMIT).ok().stdout
    }

    /// Its one image is tagged `v1`.
    pub fn make_layout(&self, name: &str, layers: &[Vec<u8>]) {
        self.shell(&format!("umoci init --layout {name}; umoci new --image {name}:v1"));
        for layer in layers {
            fs::write(self.path("layer.tar"), layer).unwrap();
            self.shell(&format!("umoci raw add-layer --image {name}:v1 layer.tar"));
        }
    }

    pub fn rekindle(&self) -> Cmd {
        // umoci and skopeo write files that only their owner can read.
        self.shell("chmod -R a+rX .");
        let nobody = ["--reuid=65534", "--regid=65534", "--clear-groups"];
        let command = Cmd::new("setpriv").args(nobody.into_iter().filter(|_| is_root()));
        command.arg(self.path("rekindle")).current_dir(self.0.root()).env("HOME", self.0.root())
    }

    pub fn publish_command(&self, source: &str, name: &str) -> Cmd {
        let publish = self.rekindle().args(["publish", source, "--name", name]);
        publish.args(["--key", "key", "--repo", "repo", "--json"])
    }

    /// Returns the report.
    #[track_caller]
    pub fn publish(&self, source: &str, name: &str) -> Value {
        self.publish_command(source, name).ok().json()
    }

    /// Heals `image` on `host`, and returns the disk.
    pub fn heal_on(&self, host: &World, image: &str) -> PathBuf {
        let heal = host.host("heal", image, self.path("repo")).limit(guest::LIMIT);
        heal.flag("--trust", self.path("key.pub")).flag("--disk", host.path("disk")).ok();
        host.path("disk")
    }
}
