//! The image of 10 GiB, behind a shaped link, and how long it takes to get all of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;

use rekindle_e2e::blk::Client;
use rekindle_e2e::{Cmd, Link, Process, Proxy, Release, Server, World, image, project_root};

use crate::fixtures;
use crate::measure::{Samples, TIME_LIMIT, in_turns, long_rounds, remove, seconds, time};
use crate::table::{Goal, Table};

pub const WITHOUT_PROFILE: &str = "large:2";
pub const WITH_PROFILE: &str = "large:1";
const ARCHIVE: &str = "disk.gz";

/// The peer's times so far, by link, so that they are not taken again for each row.
static DOWNLOADS: Mutex<Vec<(Link, Samples)>> = Mutex::new(Vec::new());

pub struct Large {
    pub world: World,
    pub folder: PathBuf,
    pub source: PathBuf,
    pub proxy: Proxy,
    pub link: Link,
    _server: Server,
}

pub fn make_disk(arguments: &[&str]) -> PathBuf {
    // Not a `Cmd`, since apt may need the user's proxy.
    let mut make = Command::new(project_root().join("benches/make-disk"));
    let made = make.args(arguments).stderr(std::io::stderr()).output().unwrap();
    assert!(made.status.success(), "the disk could not be made");
    String::from_utf8(made.stdout).unwrap().trim_end().into()
}

pub fn name_of(link: Link) -> &'static str {
    if link == Link::FAST { "fast" } else { "slow" }
}

pub fn heal(link: Link) -> Table {
    let large = Large::new(link);
    let mut table = Table::default();
    let [ours, peer] = in_turns(long_rounds(), |who| match who {
        0 => {
            large.forget_everything();
            let heal = large.world.host("heal", WITH_PROFILE, &large.proxy.url);
            large.compared(seconds(heal.flag("--disk", "disk")))
        }
        _ => large.download(),
    });
    let case = format!("Healing the large image from nothing, {} link", name_of(link));
    let goal = Goal::AtMost(if link == Link::FAST { 0.7 } else { 1.1 });
    table.compare(&case, &ours, ("download and gunzip", &peer), time, goal);
    DOWNLOADS.lock().unwrap().push((link, peer));
    table
}

impl Large {
    /// The repository is kept beside the disk, and is made by the first run that needs it.
    pub fn new(link: Link) -> Self {
        let folder = make_disk(&["10", "boots"]);
        let world = publisher(&folder);
        let source = folder.join("disk");
        if !world.repo.join(ARCHIVE).exists() {
            complete(&world, &folder);
        }
        let _server = world.serve();
        let proxy = Proxy::start(&_server.url);
        proxy.shape(Some(link));
        Self { world, folder, source, proxy, link, _server }
    }

    pub fn downloads(&self) -> Samples {
        let known = DOWNLOADS.lock().unwrap();
        let known =
            known.iter().find(|(link, _)| *link == self.link).map(|(_, times)| times.clone());
        known.unwrap_or_else(|| Samples((0..long_rounds()).map(|_| self.download()).collect()))
    }

    /// Like `heal`, it leaves holes for zeros, and ends with the disk durable.
    fn download(&self) -> f64 {
        self.forget_everything();
        let script = r#"curl -fsS "$0" | gunzip | dd of=disk bs=1M iflag=fullblock conv=sparse,fsync status=none"#;
        let bash = self.world.command("bash").args(["-o", "pipefail", "-c", script]);
        self.compared(seconds(bash.arg(format!("{}/{ARCHIVE}", self.proxy.url))))
    }

    fn forget_everything(&self) {
        remove(&self.world.state);
        remove(&self.world.path("disk"));
    }

    fn compared(&self, seconds: f64) -> f64 {
        eprintln!("  {}, {} MB", time(seconds), self.proxy.take_traffic().bytes() / 1_000_000);
        image::assert_same(&self.source, &self.world.path("disk"));
        seconds
    }
}

/// A host, with the repository and the keys that are kept in a disk's `folder`.
pub fn publisher(folder: &Path) -> World {
    let [key, public_key, repo] = ["key", "key.pub", "repo"].map(|name| folder.join(name));
    let world = World { key, public_key, repo, ..fixtures::world() };
    if !world.key.exists() {
        world.rekindle("keygen").arg(&world.key).ok();
    }
    world
}

/// If the disk has been booted, its first boot becomes the profile.
pub fn publish_command(world: &World, folder: &Path) -> Cmd {
    let publish = world.publish_command(folder.join("disk"), "large").limit(TIME_LIMIT);
    if !folder.join("boot-1").exists() {
        return publish;
    }
    // The root hash is not known yet, which costs only a warning.
    let mut recording = format!("rekindle-profile 1\ndisk {:064}\n", 0);
    for (offset, len) in trace(folder, 1) {
        let first = offset / 4096;
        let end = (offset + len as u64).div_ceil(4096);
        recording += &format!("{first} {}\n", end - first);
    }
    fs::write(world.path("profile"), recording).unwrap();
    publish.flag("--profile", "profile")
}

/// Adds a release of the same packs that names no profile, and the peer's file.
fn complete(world: &World, folder: &Path) {
    if !world.repo.join("large/channels/latest").exists() {
        publish_command(world, folder).ok();
    }
    let mut manifest = Release::open(&world.repo, "large", 1).manifest;
    manifest.version = 2;
    manifest.streams.values_mut().for_each(|stream| assert!(stream.profile.take().is_some()));
    world.sign(&manifest);
    fs::hard_link(folder.join(ARCHIVE), world.repo.join(ARCHIVE)).unwrap();
}

pub fn start_blk(world: &World, release: &str, origin: &str) -> Process {
    let blk = world.host("blk", release, origin).args(["--socket", "socket", "--disk", "disk"]);
    // A new host cannot recognize a disk that is wholly damaged.
    let mut blk = blk.arg("--overwrite").spawn();
    blk.wait_for_line("listening on ");
    blk
}

/// The offset and length of each read of a boot.
pub fn trace(folder: &Path, boot: u8) -> Vec<(u64, usize)> {
    let read = |line: &str| {
        let (offset, len) = line.split_once(' ').unwrap();
        (offset.parse().unwrap(), len.parse().unwrap())
    };
    fs::read_to_string(folder.join(format!("boot-{boot}"))).unwrap().lines().map(read).collect()
}

/// Makes each read as soon as the one before is done. Returns when the last was.
pub fn replay(world: &World, source: &Path, trace: &[(u64, usize)]) -> Instant {
    let mut client = Client::connect(&world.path("socket"), false);
    let got = Vec::from_iter(trace.iter().map(|&(offset, len)| client.read(offset, len).unwrap()));
    let ended = Instant::now();
    for (&(offset, len), data) in trace.iter().zip(got) {
        assert!(data == fixtures::read(source, offset, len), "wrong bytes at {offset}");
    }
    ended
}
