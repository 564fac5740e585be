//! A publisher whose disk changes a little from release to release, and a host behind a counting proxy.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::blk::Client;
use crate::fleet::space_taken;
use crate::{Cmd, Process, Proxy, Server, Traffic, World, guest, image};

pub const BLOCK: usize = 4096;

pub struct Site {
    /// The disk that is published next.
    pub bytes: Vec<u8>,
    /// For each command of the host.
    pub host_flags: Vec<String>,
    pub proxy: Proxy,
    _server: Server,
    seed: u64,
    pub world: World,
}

/// What a release costs.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub repository: u64,
    pub link: u64,
    pub host: u64,
}

impl Site {
    /// With a disk of text, noise, zeros and equal blocks, which is not published yet.
    pub fn mixed(size: u64) -> Self {
        Self::new(World::new(), |path| image::mixed(path, size, 1))
    }

    pub fn noise(size: u64) -> Self {
        Self::new(World::new(), |path| image::noise(path, size, 1))
    }

    pub fn new(world: World, make: impl FnOnce(&Path)) -> Self {
        make(&world.path("source"));
        fs::create_dir_all(&world.repo).unwrap();
        let bytes = fs::read(world.path("source")).unwrap();
        let server = world.serve();
        let proxy = Proxy::start(&server.url);
        Self { bytes, host_flags: Vec::new(), proxy, _server: server, seed: 1 << 40, world }
    }

    /// Puts new noise in these blocks.
    pub fn change(&mut self, first: usize, count: usize) {
        self.seed += 1;
        fastrand::Rng::with_seed(self.seed).fill(&mut self.bytes[first * BLOCK..][..count * BLOCK]);
    }

    /// The same, and all that came after `first` moves toward the end.
    pub fn insert(&mut self, first: usize, count: usize) {
        self.bytes[first * BLOCK..].rotate_right(count * BLOCK);
        self.change(first, count);
    }

    pub fn publish_command(&self, name: &str) -> Cmd {
        fs::write(self.world.path("source"), &self.bytes).unwrap();
        self.world.publish_command("source", name).limit(guest::LIMIT)
    }

    #[track_caller]
    pub fn publish(&self, name: &str, flags: &[&str]) -> Value {
        self.publish_command(name).args(flags).arg("--json").ok().json()
    }

    /// A command on the repository. `words` are split at spaces.
    pub fn tend(&self, words: &str) -> Cmd {
        let (subcommand, rest) = words.split_once(' ').unwrap_or((words, ""));
        self.world
            .rekindle(subcommand)
            .args(rest.split_whitespace())
            .flag("--repo", &self.world.repo)
    }

    #[track_caller]
    pub fn prune(&self) -> Value {
        self.tend("prune --keep-retired 0 --json").ok().json()
    }

    pub fn host(&self, subcommand: &str, image: &str) -> Cmd {
        self.world
            .host(subcommand, image, &self.proxy.url)
            .args(&self.host_flags)
            .limit(guest::LIMIT)
    }

    /// From here on, the host has no state.
    pub fn new_host(&self) {
        let _ = fs::remove_dir_all(&self.world.state);
    }

    /// Heals `image` in the state folder, and checks that it holds `self.bytes`.
    #[track_caller]
    pub fn heal(&self, image: &str) -> Traffic {
        self.proxy.take_traffic();
        self.host("heal", image).ok();
        let traffic = self.proxy.take_traffic();
        self.assert_holds(image, &self.bytes);
        traffic
    }

    /// With no origin to ask.
    #[track_caller]
    pub fn assert_holds(&self, image: &str, bytes: &[u8]) {
        let offline = |command| self.world.host(command, image, "no origin").args(&self.host_flags);
        offline("check").ok();
        offline("export").args(["--raw", "exported", "--overwrite"]).ok();
        assert!(fs::read(self.world.path("exported")).unwrap() == bytes, "{image} has other bytes");
    }

    /// Publishes the disk as it is now, and heals it.
    #[track_caller]
    pub fn update(&self, name: &str, flags: &[&str]) -> Cost {
        let repository = self.stored();
        let host = space_taken(&self.world.state);
        self.publish(name, flags);
        let link = self.heal(name).bytes();
        Cost {
            repository: self.stored() - repository,
            link,
            host: space_taken(&self.world.state) - host,
        }
    }

    /// A guest's side of `image`, which only reads and has no healer.
    #[track_caller]
    pub fn attach(&self, image: &str) -> (Client, Process) {
        let blk =
            self.host("blk", image).args(["--read-only", "--heal", "off", "--deadline", "2s"]);
        let mut blk =
            blk.flag("--socket", self.world.path(&format!("{}.sock", fastrand::u32(..)))).spawn();
        let socket = blk.wait_for_line("listening on ");
        (Client::connect(socket.as_ref(), true), blk)
    }

    /// The bytes of all the repository's files.
    pub fn stored(&self) -> u64 {
        files_in(&self.world.repo).iter().map(|file| file.metadata().unwrap().len()).sum()
    }
}

/// In order, at any depth.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(folder).into_iter().flatten().map(|child| child.unwrap().path());
    let mut files =
        Vec::from_iter(children.flat_map(|it| if it.is_dir() { files_in(&it) } else { vec![it] }));
    files.sort();
    files
}

/// A folder that boots on the small kernel, runs `script`, and ends its VM.
pub fn make_bootable_root(root: &Path, script: &str) {
    let make = r#"mkdir -p boot etc/kernel bin dev proc srv; touch etc/os-release
        install -m 644 "$0" boot/vmlinuz-1; cp /bin/busybox bin; ln -s busybox bin/sh
        echo "$1 reboot=k init=/init" >etc/kernel/cmdline
        printf '#!/bin/sh\n%s\nreboot -f\n' "$2" >init; chmod +x init
        for tool in cat reboot sha256sum; do ln -s busybox bin/$tool; done"#;
    fs::create_dir(root).unwrap();
    let shell = Cmd::new("sh").args(["-ec", make]).arg(guest::file("small-kernel"));
    shell.args([guest::ARGUMENTS, &format!("PATH=/bin; {script}")]).current_dir(root).ok();
}
