//! A drive with a kept overlay, and a model of what each of its blocks may hold.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use rekindle_e2e::blk::Client;
use rekindle_e2e::{Process, wait_until};

use super::site::{Release, Site};

const BLOCK: usize = 4096;
/// Writes go to every so many blocks, which bounds the overlay.
const WRITE_EVERY: usize = 31;

/// The seed of a block's contents, or `None` for the image's.
type Content = Option<u64>;

struct Block {
    /// What a read may give: one, except after a kill or a failed write.
    visible: Vec<Content>,
    /// What a kill may leave: the last that was flushed, and each since.
    durable: Vec<Content>,
}

struct Drive<'a> {
    site: &'a Site,
    release: Release,
    written: BTreeMap<usize, Block>,
}

fn bytes(seed: u64) -> Vec<u8> {
    let mut block = vec![0; BLOCK];
    Rng::with_seed(seed).fill(&mut block);
    block
}

/// Client 0 is never killed, so that it can be watched for growth.
pub fn run(site: &Site, number: u64, mut rng: Rng) {
    let overlay = site.small.join(format!("overlay-{number}"));
    let mut drive = Drive { site, release: site.release_of(number), written: BTreeMap::new() };
    sleep(Duration::from_millis(100 * number));
    while !site.is_over() {
        let (mut blk, mut client) = drive.attach(number, &overlay);
        if number == 0 {
            site.watched.lock().unwrap().insert("drive", blk.id());
        }
        for block in Vec::from_iter(drive.written.keys().copied()) {
            drive.read(&mut client, block, 1, "lost flushed writes");
        }
        let is_outdated = |drive: &Drive| site.release_of(number).0 != drive.release.0;
        while !site.is_over() && (number == 0 || rng.u32(..200) > 0 && !is_outdated(&drive)) {
            sleep(Duration::from_millis(rng.u64(..1000)));
            drive.step(&mut client, &mut rng);
        }
        assert!(blk.is_running(), "{}", blk.wait());
        blk.kill();
        site.count("drive kills", 1);
        drive.written.values_mut().for_each(|block| block.visible.clone_from(&block.durable));
        if is_outdated(&drive) {
            std::fs::remove_file(&overlay).unwrap();
            (drive.release, drive.written) = (site.release_of(number), BTreeMap::new());
        }
    }
}

impl Drive<'_> {
    fn attach(&self, number: u64, overlay: &std::path::Path) -> (Process, Client) {
        let site = self.site;
        let socket = self.site.world.path(&format!("blk-{number}"));
        loop {
            let fullness = site.fullness.load(Ordering::SeqCst);
            let blk = site
                .rekindle("blk")
                .arg(format!("web:{}", self.release.0))
                .flag("--overlay", overlay);
            let mut blk = site.spawn(blk.flag("--socket", &socket));
            wait_until("a drive", Duration::from_secs(120), || {
                sleep(Duration::from_millis(50));
                blk.stdout().contains("listening") || !blk.is_running()
            });
            if blk.is_running() {
                return (blk, Client::connect(&socket, false));
            }
            assert!(site.was_full_since(fullness), "{}", blk.wait());
            sleep(Duration::from_secs(2));
        }
    }

    fn step(&mut self, client: &mut Client, rng: &mut Rng) {
        let blocks = self.release.1.len() / BLOCK;
        let fullness = self.site.fullness.load(Ordering::SeqCst);
        let first = rng.usize(..blocks);
        let outcome = match rng.u8(..10) {
            0..6 => {
                return self.read(
                    client,
                    first,
                    rng.usize(1..=16).min(blocks - first),
                    "wrong blocks",
                );
            }
            6..9 => {
                let number = first / WRITE_EVERY * WRITE_EVERY;
                let seed = rng.u64(..);
                let outcome = client.write((number * BLOCK) as u64, &bytes(seed));
                let block = self
                    .written
                    .entry(number)
                    .or_insert(Block { visible: vec![None], durable: vec![None] });
                block.visible.retain(|_| outcome.is_err());
                block.visible.push(Some(seed));
                block.durable.push(Some(seed));
                outcome.map(|()| "writes")
            }
            _ => client.flush().map(|()| {
                self.written
                    .values_mut()
                    .for_each(|block| block.durable.clone_from(&block.visible));
                "flushes"
            }),
        };
        let failure = if self.site.was_full_since(fullness) {
            "writes refused while full"
        } else {
            "failed requests"
        };
        self.site.count(outcome.unwrap_or(failure), 1);
    }

    fn read(&mut self, client: &mut Client, first: usize, count: usize, if_wrong: &str) {
        let Ok(data) = client.read((first * BLOCK) as u64, count * BLOCK) else {
            return self.site.count("failed requests", 1);
        };
        self.site.count("reads", 1);
        for (number, data) in (first..).zip(data.chunks(BLOCK)) {
            let image = &self.release.1[number * BLOCK..][..BLOCK];
            let matches =
                |content: &Content| content.map_or(data == image, |seed| data == bytes(seed));
            let allowed = self.written.get(&number).map_or(&[None][..], |block| &block.visible);
            self.site.count(if_wrong, u64::from(!allowed.iter().any(matches)));
        }
    }
}
