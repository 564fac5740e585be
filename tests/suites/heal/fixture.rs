//! A host with one published image behind a faulty proxy, and a guest on `rekindle blk`.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rekindle_e2e::blk::{Client, Io, IoError, Pending};
use rekindle_e2e::{Cmd, MIB, Process, Proxy, Release, Server, World, image, wait_until};
use rustix::process::Signal;

pub const BLOCK: u64 = 4096;
pub const SIZE: u64 = 4 * MIB;
pub const LIMIT: Duration = Duration::from_secs(60);
/// How long a test watches for something that must not happen.
pub const QUIET: Duration = Duration::from_millis(500);

/// Only the guest's reads repair anything.
pub const NO_HEALER: &[&str] = &["--read-only", "--heal", "off"];

pub struct Host {
    pub proxy: Proxy,
    pub server: Server,
    /// What commands are given as the image.
    pub image: &'static str,
    /// The last one published, and its source.
    pub release: Release,
    pub source: PathBuf,
    /// `None` leaves the disk file's place to the daemon.
    pub disk: Option<PathBuf>,
    /// Commands use the host's daemon, and not one of their own.
    has_daemon: bool,
    pub world: World,
}

impl Host {
    /// Text, noise, zeros and equal blocks.
    pub fn mixed() -> Self {
        Self::publishing(|path| image::mixed(path, SIZE, 1))
    }

    /// Every block has to be fetched, and costs its full size.
    pub fn noise() -> Self {
        Self::publishing(|path| image::noise(path, SIZE, 1))
    }

    pub fn publishing(make: impl FnOnce(&Path)) -> Self {
        let world = World::new();
        let (source, disk) = (world.path("source-1"), Some(world.path("disk")));
        make(&source);
        let (release, server) = (world.publish(&source, "web"), world.serve());
        Self {
            proxy: Proxy::start(&server.url),
            server,
            image: "web",
            release,
            source,
            disk,
            has_daemon: false,
            world,
        }
    }

    /// Publishes the next version.
    pub fn update(&mut self, bytes: &[u8], flags: &[&str]) {
        let version = self.release.manifest.version + 1;
        self.source = self.world.path(&format!("source-{version}"));
        fs::write(&self.source, bytes).unwrap();
        self.world.publish_command(&self.source, "web").args(flags).ok();
        self.release = Release::open(&self.world.repo, "web", version);
    }

    pub fn bytes(&self) -> Vec<u8> {
        fs::read(&self.source).unwrap()
    }

    pub fn disk(&self) -> &Path {
        self.disk.as_deref().unwrap()
    }

    /// For the daemons that start from now on.
    pub fn configure(&self, settings: &str) {
        fs::write(self.world.path("daemon.toml"), settings).unwrap();
    }

    pub fn start_daemon(&mut self) -> Process {
        self.has_daemon = true;
        let config = self.world.path("daemon.toml");
        fs::File::options().create(true).append(true).open(&config).unwrap();
        let mut daemon =
            self.world.daemon_command(&self.proxy.url).flag("--config", config).spawn();
        daemon.wait_for_line("listening on ");
        daemon
    }

    pub fn command(&self, subcommand: &str) -> Cmd {
        let command = match self.has_daemon {
            true => self
                .world
                .rekindle(subcommand)
                .arg(self.image)
                .flag("--state-dir", &self.world.state),
            false => self.world.host(subcommand, self.image, &self.proxy.url),
        };
        self.disk.iter().fold(command, |command, disk| command.flag("--disk", disk))
    }

    /// A command on the whole host.
    pub fn operate(&self, subcommand: &str) -> Cmd {
        let command = self.world.rekindle(subcommand).flag("--state-dir", &self.world.state);
        if self.has_daemon { command } else { command.flag("--trust", &self.world.public_key) }
    }

    /// Heals the disk, checks it, and returns how many bytes the origin sent for that.
    #[track_caller]
    pub fn heal(&self) -> u64 {
        self.proxy.take_traffic();
        self.command("heal").ok();
        self.assert_whole();
        self.proxy.take_traffic().down
    }

    #[track_caller]
    pub fn assert_whole(&self) {
        match &self.disk {
            Some(disk) => image::assert_same(disk, &self.source),
            None => drop(self.command("check").ok()),
        }
    }

    #[track_caller]
    pub fn wait_until_whole(&self) {
        let bytes = self.bytes();
        wait_until("a whole disk", LIMIT, || fs::read(self.disk()).is_ok_and(|disk| disk == bytes));
    }

    pub fn blk(&self, flags: &[&str]) -> Cmd {
        static SOCKETS: AtomicUsize = AtomicUsize::new(0);
        let socket = self.world.path(&format!("{}.sock", SOCKETS.fetch_add(1, Ordering::Relaxed)));
        self.command("blk").args(flags).flag("--socket", socket)
    }

    #[track_caller]
    pub fn guest(&self, flags: &[&str]) -> Guest {
        Guest::start(self.blk(flags), flags.contains(&"--read-only"))
    }
}

/// Dropping it is `kill -9`.
pub struct Guest {
    client: Client,
    pub blk: Process,
}

impl Guest {
    #[track_caller]
    pub fn start(blk: Cmd, read_only: bool) -> Self {
        let mut blk = blk.spawn();
        let socket = blk.wait_for_line("listening on ");
        Self { client: Client::connect(socket.as_ref(), read_only), blk }
    }

    /// The drive starts with `expected`.
    #[track_caller]
    pub fn assert_reads(&mut self, expected: &[u8]) {
        self.assert_reads_at(0, expected);
    }

    /// A last sector that `expected` does not fill is padded with zeros.
    #[track_caller]
    pub fn assert_reads_at(&mut self, offset: u64, expected: &[u8]) {
        let mut expected = expected.to_vec();
        expected.resize(expected.len().next_multiple_of(512), 0);
        let found = self.read(offset, expected.len()).expect("an I/O error");
        if found != expected {
            let at = found.iter().zip(&expected).position(|(found, expected)| found != expected);
            panic!("a wrong byte at {}", offset + at.unwrap() as u64);
        }
    }

    pub fn ask_for(&mut self, block: u64) -> Pending {
        self.submit(Io::Read { offset: block * BLOCK, len: BLOCK as usize })
    }

    #[track_caller]
    pub fn block(&mut self, block: u64) -> Result<Vec<u8>, IoError> {
        self.read(block * BLOCK, BLOCK as usize)
    }

    #[track_caller]
    pub fn wait_for_log(&self, words: &str) {
        wait_until(&format!("{words:?} in the log"), LIMIT, || self.blk.stderr().contains(words));
    }

    /// Ends `blk` in good order.
    #[track_caller]
    pub fn stop(mut self) {
        self.blk.signal(Signal::TERM);
        self.blk.wait().exits(0);
    }
}

impl Deref for Guest {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Guest {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

pub fn block_of(bytes: &[u8], block: u64) -> Vec<u8> {
    bytes[(block * BLOCK) as usize..][..BLOCK as usize].to_vec()
}

pub fn noise(len: u64, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    // Far from the seeds that images are made from.
    fastrand::Rng::with_seed(seed.wrapping_mul(0x1234_5678_9abc_def1) ^ 0x55).fill(&mut bytes);
    bytes
}

pub fn set_len(path: &Path, len: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(len).unwrap();
}

/// The space that a file takes.
pub fn allocated(path: &Path) -> u64 {
    path.metadata().unwrap().blocks() * 512
}
