//! A publisher, an origin and a host, in one scratch folder.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use rekindle_format::{Manifest, SecretKey, Signed, layout};
use tempfile::TempDir;

use crate::{Cmd, Process, Release, binary, project_root};

/// A folder that is removed when it is dropped. Its path is short enough for a Unix socket.
pub struct Scratch(TempDir);

impl Default for Scratch {
    fn default() -> Self {
        Self(TempDir::with_prefix("rekindle-").unwrap())
    }
}

impl Scratch {
    /// For files too large for a `/tmp` that lives in memory.
    pub fn inside(parent: &Path) -> Self {
        Self(TempDir::with_prefix_in("scratch-", parent).unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }
}

/// A running `rekindle serve`.
pub struct Server {
    pub url: String,
    pub process: Process,
}

impl Server {
    /// Starts `serve`, and waits until it listens.
    pub fn start(serve: Cmd) -> Self {
        let mut process = serve.spawn();
        Self { url: process.wait_for_line("listening on "), process }
    }
}

/// Only the key pair exists at first. To play a second host or publisher, change a field.
pub struct World {
    pub key: PathBuf,
    pub public_key: PathBuf,
    pub repo: PathBuf,
    pub state: PathBuf,
    pub scratch: Scratch,
}

impl Default for World {
    fn default() -> Self {
        Self::inside(Scratch::default())
    }
}

impl World {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn inside(scratch: Scratch) -> Self {
        let [key, public_key, repo, state] =
            ["key", "key.pub", "repo", "state"].map(|name| scratch.path(name));
        let world = Self { key, public_key, repo, state, scratch };
        world.rekindle("keygen").arg(&world.key).ok();
        world
    }

    /// The host of `tests/fixtures/format-1`, as that format left it.
    pub fn with_stored_files() -> Self {
        let fixture = project_root().join("tests/fixtures/format-1");
        let world =
            Self { repo: fixture.join("repo"), public_key: fixture.join("key.pub"), ..Self::new() };
        world.command("tar").args(["--no-same-owner", "-xf"]).arg(fixture.join("host.tar.gz")).ok();
        world
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path(name)
    }

    /// Any program, with the scratch folder as its home and its working folder.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Cmd {
        let root = self.scratch.root();
        let homes = ["HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"];
        homes.iter().fold(Cmd::new(program).current_dir(root), |cmd, name| cmd.env(name, root))
    }

    pub fn rekindle(&self, subcommand: &str) -> Cmd {
        self.command(binary("rekindle")).arg(subcommand)
    }

    pub fn publish_command(&self, source: impl AsRef<Path>, name: &str) -> Cmd {
        let publish = self.rekindle("publish").arg(source.as_ref()).flag("--name", name);
        publish.flag("--key", &self.key).flag("--repo", &self.repo)
    }

    /// Publishes the next version of `name`.
    #[track_caller]
    pub fn publish(&self, source: impl AsRef<Path>, name: &str) -> Release {
        let report = self.publish_command(source, name).arg("--json").ok().json();
        Release::open(&self.repo, name, report["version"].as_u64().unwrap())
    }

    /// Adds a release as a publisher with tools of their own could, whatever it says.
    pub fn sign(&self, manifest: &Manifest) {
        let key = SecretKey::from_pem(&fs::read(&self.key).unwrap()).unwrap();
        let path = self.repo.join(layout::release(&manifest.name, manifest.version));
        fs::write(path, Signed::sign(manifest, &key).unwrap().as_bytes()).unwrap();
    }

    /// `release` is `NAME:VERSION`.
    pub fn promote_command(&self, release: &str) -> Cmd {
        self.rekindle("promote").arg(release).flag("--key", &self.key).flag("--repo", &self.repo)
    }

    pub fn serve_command(&self) -> Cmd {
        self.rekindle("serve").flag("--repo", &self.repo).flag("--listen", "127.0.0.1:0")
    }

    pub fn serve(&self) -> Server {
        Server::start(self.serve_command())
    }

    /// `heal`, `check`, `export`, `blk` or `run` of `image`, with this host's key and state.
    pub fn host(&self, subcommand: &str, image: &str, origin: impl AsRef<OsStr>) -> Cmd {
        self.with_host_flags(self.rekindle(subcommand).arg(image), origin)
    }

    pub fn daemon_command(&self, origin: impl AsRef<OsStr>) -> Cmd {
        self.with_host_flags(self.rekindle("daemon"), origin)
    }

    /// Starts this host's daemon, and waits until it listens. Returns it and its socket.
    pub fn daemon(&self, origin: impl AsRef<OsStr>) -> (Process, PathBuf) {
        let mut process = self.daemon_command(origin).spawn();
        let socket = process.wait_for_line("listening on ").into();
        (process, socket)
    }

    fn with_host_flags(&self, command: Cmd, origin: impl AsRef<OsStr>) -> Cmd {
        let command = command.flag("--origin", origin).flag("--trust", &self.public_key);
        command.flag("--state-dir", &self.state)
    }
}
