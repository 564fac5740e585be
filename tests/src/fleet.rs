//! Many guests' sides of `rekindle blk` on one daemon, for the fleet suite and its benchmark.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use crate::blk::Client;
use crate::{Cmd, KIB, Process, Proxy, Server, World, wait_until};

const LIMIT: Duration = Duration::from_secs(600);
const READ: u64 = 64 * KIB;

/// A host that is set up by a configuration file, and fetches through a counting proxy.
pub struct Host {
    pub daemon: Option<Process>,
    pub proxy: Proxy,
    pub config: PathBuf,
    pub server: Server,
    pub world: World,
}

/// How a cold start went.
pub struct Outcome {
    /// Both ways, headers included.
    pub origin_bytes: u64,
    /// Reads that failed or gave other bytes than the source's.
    pub bad_reads: u64,
    /// Those that hit a daemon before the image was whole.
    pub kills: u64,
    /// The most that the state folder was seen to take.
    pub peak_bytes: u64,
}

impl Host {
    /// Publishes `source` as `web`. `settings` are further lines of the configuration.
    pub fn new(world: World, source: &Path, settings: &str) -> Self {
        world.publish_command(source, "web").limit(LIMIT).ok();
        let server = world.serve();
        let (proxy, config) = (Proxy::start(&server.url), world.path("rekindle.toml"));
        let mut host = Self { daemon: None, proxy, config, server, world };
        host.start_afresh(settings);
        host
    }

    /// With an empty state folder.
    pub fn start_afresh(&mut self, settings: &str) {
        self.daemon = None;
        let _ = fs::remove_dir_all(&self.world.state);
        self.configure(settings);
        self.proxy.take_traffic();
    }

    pub fn configure(&mut self, settings: &str) {
        let origin = &self.proxy.url;
        let base = format!("state_dir = 'state'\ntrust = ['key.pub']\norigins = ['{origin}']\n");
        fs::write(&self.config, base + settings).unwrap();
        self.kill_daemon();
    }

    /// With `kill -9`; then another starts.
    pub fn kill_daemon(&mut self) {
        self.daemon.take().map(|mut daemon| daemon.kill());
        let mut daemon = self.rekindle("daemon").spawn();
        daemon.wait_for_line("listening on ");
        self.daemon = Some(daemon);
    }

    pub fn rekindle(&self, subcommand: &str) -> Cmd {
        self.world.rekindle(subcommand).flag("--config", &self.config).limit(LIMIT)
    }

    pub fn status(&self) -> Value {
        self.rekindle("status").arg("--json").ok().json()
    }

    /// `rekindle blk` of `image` on a socket called `name`, and a client of it.
    pub fn attach(&self, name: &str, image: &str, flags: &[&str]) -> (Client, Process) {
        let socket = self.world.path(name);
        let mut blk = self.rekindle("blk").arg(image).flag("--socket", &socket).args(flags).spawn();
        blk.wait_for_line("listening on ");
        (Client::connect(&socket, flags.contains(&"--read-only")), blk)
    }

    /// Starts `clients` drives at once. Each reads `reads` and checks them against `source`. The
    /// daemon is killed as the origin's traffic passes each of `kill_at`. With `until_whole`, the
    /// drives stay, and go on reading, until their healer is done.
    pub fn cold_start(
        &mut self,
        source: &Path,
        clients: usize,
        reads: &[Range<u64>],
        kill_at: &[u64],
        until_whole: bool,
    ) -> Outcome {
        let socket = |client| self.world.path(&format!("blk-{client}"));
        let start = |socket: PathBuf| {
            (
                self.rekindle("blk").args(["web", "--read-only"]).flag("--socket", &socket).spawn(),
                socket,
            )
        };
        let drives: Vec<_> = (0..clients).map(socket).map(start).collect();
        let (source, may_leave) = (File::open(source).unwrap(), AtomicBool::new(!until_whole));
        let (state, mut kills, mut peak_bytes) = (self.world.state.clone(), 0, 0);
        let bad_reads = thread::scope(|scope| {
            let guest = |(blk, socket): (Process, PathBuf)| {
                let (source, may_leave) = (&source, &may_leave);
                scope.spawn(move || read_along(blk, &socket, source, reads, may_leave))
            };
            let guests: Vec<_> = drives.into_iter().map(guest).collect();
            // Also on a panic, or the scope would wait for the guests for ever.
            let _dismissal = Dismissal(&may_leave);
            for &bytes in kill_at {
                wait_until("the origin is asked", LIMIT, || self.proxy.traffic().bytes() >= bytes);
                self.kill_daemon();
                kills += u64::from(!self.is_whole());
            }
            wait_until("the disk is whole", LIMIT, || !until_whole || self.is_whole());
            may_leave.store(true, Ordering::Relaxed);
            wait_until("the guests are done", LIMIT, || {
                peak_bytes = peak_bytes.max(space_taken(&state));
                guests.iter().all(|guest| guest.is_finished())
            });
            guests.into_iter().map(|guest| guest.join().unwrap()).sum()
        });
        Outcome { origin_bytes: self.proxy.traffic().bytes(), bad_reads, kills, peak_bytes }
    }

    pub fn is_whole(&self) -> bool {
        self.status()["images"].as_array().unwrap().iter().any(|image| image["whole"] == true)
    }
}

struct Dismissal<'a>(&'a AtomicBool);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Returns how many reads were bad.
fn read_along(
    mut blk: Process,
    socket: &Path,
    source: &File,
    reads: &[Range<u64>],
    may_leave: &AtomicBool,
) -> u64 {
    blk.wait_for_line("listening on ");
    let mut client = Client::connect(socket, true);
    let mut is_bad = |offset: u64, end: u64| {
        let mut expected = vec![0; (end - offset).min(READ) as usize];
        source.read_exact_at(&mut expected, offset).unwrap();
        client.read(offset, expected.len()) != Ok(expected)
    };
    let parts = || {
        reads.iter().flat_map(|read| read.clone().step_by(READ as usize).map(|at| (at, read.end)))
    };
    let mut bad = parts().filter(|&(at, end)| is_bad(at, end)).count();
    for (at, end) in parts().cycle().take_while(|_| !may_leave.load(Ordering::Relaxed)) {
        bad += usize::from(is_bad(at, end));
        thread::sleep(Duration::from_millis(100));
    }
    bad as u64
}

/// As `du` counts.
pub fn space_taken(path: &Path) -> u64 {
    let Ok(found) = path.symlink_metadata() else { return 0 };
    let children = fs::read_dir(path).into_iter().flatten().flatten();
    found.blocks() * 512 + children.map(|child| space_taken(&child.path())).sum::<u64>()
}
