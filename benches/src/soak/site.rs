//! One publisher, origin and host, whose state folder is on a small file system.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rekindle_e2e::{Cmd, Process, Proxy, Server, World, guest, image};

const FILES: u64 = 8;
/// The daemon's memory follows the number of releases in use, so growth shows only while that is steady.
const RELEASES_IN_USE: u64 = 8;

pub type Counts = BTreeMap<String, u64>;
/// A version, and its disk.
pub type Release = (u64, Arc<Vec<u8>>);

pub struct Site {
    pub began: Instant,
    pub length: Duration,
    pub counts: Mutex<Counts>,
    /// Processes that live to the end, by kind.
    pub watched: Mutex<BTreeMap<&'static str, u32>>,
    /// Odd while the small file system is full.
    pub fullness: AtomicU64,
    pub small: PathBuf,
    /// By version.
    releases: Mutex<BTreeMap<u64, Arc<Vec<u8>>>>,
    daemon: Mutex<Option<Process>>,
    pub proxy: Proxy,
    _server: Server,
    pub world: World,
}

impl Site {
    pub fn new(rng: &mut Rng, length: Duration) -> Self {
        let world = World::new();
        let small = world.path("small");
        for folder in ["small", "repo", "tree/bin"] {
            fs::create_dir_all(world.path(folder)).unwrap();
        }
        Cmd::new("mount").args(["-t", "tmpfs", "-o", "size=600M", "tmpfs"]).arg(&small).ok();
        fs::copy("/bin/busybox", world.path("tree/bin/busybox")).unwrap();
        (0..FILES).for_each(|file| {
            image::mixed(&world.path(&format!("tree/data-{file}")), 512 << 10, rng.u64(..))
        });
        let server = world.serve();
        let proxy = Proxy::start(&server.url);
        let settings =
            "state_dir = 'small/state'\ntrust = ['key.pub']\ncache_limit = '300M'\nrefresh = 10\n";
        fs::write(world.path("rekindle.toml"), format!("{settings}origins = ['{}']", proxy.url))
            .unwrap();
        let watched = Mutex::new([("origin", server.process.id())].into());
        let mut site = Self {
            began: Instant::now(),
            length,
            counts: Mutex::default(),
            watched,
            fullness: AtomicU64::default(),
            small,
            releases: Mutex::default(),
            daemon: Mutex::default(),
            proxy,
            _server: server,
            world,
        };
        (0..RELEASES_IN_USE).for_each(|_| site.publish(rng));
        site.kill_daemon();
        site.began = Instant::now();
        site
    }

    pub fn is_over(&self) -> bool {
        self.began.elapsed() > self.length
    }

    pub fn count(&self, name: &str, more: u64) {
        *self.counts.lock().unwrap().entry(name.to_owned()).or_default() += more;
    }

    /// Whether the file system has been full at any time since `fullness` was `then`.
    pub fn was_full_since(&self, then: u64) -> bool {
        then % 2 == 1 || self.fullness.load(Ordering::SeqCst) != then
    }

    pub fn rekindle(&self, subcommand: &str) -> Cmd {
        self.world
            .rekindle(subcommand)
            .flag("--config", self.world.path("rekindle.toml"))
            .limit(guest::LIMIT)
    }

    /// A command that found no daemon would run its own, so none starts while there is none.
    pub fn spawn(&self, command: Cmd) -> Process {
        drop(self.daemon.lock().unwrap());
        command.spawn()
    }

    /// Each update takes over the drives of the oldest release.
    pub fn release_of(&self, drive: u64) -> Release {
        let releases = self.releases.lock().unwrap();
        let is_its = |version: u64| version % RELEASES_IN_USE == drive % RELEASES_IN_USE;
        let (version, disk) = releases.iter().find(|(version, _)| is_its(**version)).unwrap();
        (*version, disk.clone())
    }

    /// A fresh file system, in which one file has changed.
    pub fn publish(&self, rng: &mut Rng) {
        let tree = self.world.path("tree");
        let disk = self.world.path("disk");
        image::mixed(&tree.join(format!("data-{}", rng.u64(..FILES))), 512 << 10, rng.u64(..));
        let make = "sha256sum data-* >sums; rm -f ../disk; mke2fs -qt ext4 -b 4096 -O ^has_journal -d . ../disk 12M";
        Cmd::new("sh").args(["-ec", make]).current_dir(tree).ok();
        let version = self.world.publish(&disk, "web").manifest.version;
        let mut releases = self.releases.lock().unwrap();
        releases.insert(version, fs::read(disk).unwrap().into());
        releases.retain(|old, _| old + RELEASES_IN_USE > version);
    }

    /// With `kill -9`; then another starts.
    pub fn kill_daemon(&self) {
        let mut daemon = self.daemon.lock().unwrap();
        if let Some(mut old) = daemon.take() {
            assert!(old.is_running(), "{}", old.wait());
        }
        let new = daemon.insert(self.rekindle("daemon").spawn());
        new.wait_for_line("listening on ");
        self.watched.lock().unwrap().insert("daemon", new.id());
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        Cmd::new("umount").arg("--lazy").arg(&self.small).run();
    }
}
