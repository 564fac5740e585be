//! Many disks on one host, in simulated time: real readers, healers and repairers that share the real
//! policies for the link and for space.

mod link;
mod network;
mod node;
mod space;
mod store;

use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rekindle_disk::Storage;
use rekindle_disk::congestion::Budget;
use rekindle_disk::overlay::{Binding, Overlay};
use rekindle_disk::repairer::{BlockStore, LocalDisk, Repairer, RepairerParts};
use rekindle_disk::space::{Account, Area, Cache, Quota, Rank};
use rekindle_format::BLOCK_BYTES;

use self::network::Origin;
use self::node::{Bell, Node};
use self::store::{FileSystem, Image, OverlayVolume};
use crate::file::{File, Machine};
use crate::host::{Memory, Older};
use crate::release::Release;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
/// Of each release.
const BLOCKS: u64 = 512;
const SIZE: u64 = BLOCKS * BLOCK_BYTES;
const GUEST_DEADLINE: Duration = Duration::from_secs(600);
const COMMAND_DEADLINE: Duration = Duration::from_secs(30);
const STEP: Duration = Duration::from_millis(10);

static RELEASES: LazyLock<Vec<Release>> =
    LazyLock::new(|| (0..24).map(|seed| Release::noise(seed, BLOCKS)).collect());

struct Fleet {
    rng: Rng,
    now: Instant,
    machine: Arc<Mutex<Machine>>,
    origins: Vec<Origin>,
    budget: Budget,
    file_system: FileSystem,
    cache: Arc<Cache>,
    nodes: Vec<Node>,
}

impl Fleet {
    /// With one origin, and room for everything.
    fn new(seed: u64, rate: u64, round_trip_ms: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let file_system =
            FileSystem { size: 1 << 40, images: Arc::default(), overlays: Arc::default() };
        Self {
            now: Instant::now(),
            machine: Arc::new(Mutex::new(Machine { rng: rng.fork(), fuse: None })),
            origins: vec![Origin::new(rate, Duration::from_millis(round_trip_ms))],
            budget: Budget::default(),
            cache: Arc::new(Cache::new(Box::new(file_system.clone()), None)),
            file_system,
            nodes: Vec::new(),
            rng,
        }
    }

    /// Before any disk is added.
    fn confine(&mut self, file_system_size: u64, cache_limit: Option<u64>) {
        self.file_system.size = file_system_size;
        self.cache = Arc::new(Cache::new(Box::new(self.file_system.clone()), cache_limit));
    }

    /// Returns its number.
    fn add_disk(&mut self, rank: Rank) -> usize {
        let number = self.nodes.len();
        let release = &RELEASES[number];
        let [disk, tree, index, catalog, saved] = [(); 5].map(|()| File::new(&self.machine));
        disk.resize(SIZE).unwrap();
        let image = Image { disk, tree, index, rank: Arc::new(Mutex::new(rank)) };
        self.file_system.images.lock().unwrap().push(image.clone());
        let account = Account::new(self.now, self.cache.clone(), vec![Box::new(image.clone())]);
        let meter = |file: &Arc<File>| account.meter(file.clone(), Area::Cache);
        let local = LocalDisk { disk: meter(&image.disk), cache: meter(&saved) };
        let bell = Arc::<Bell>::default();
        let parts = RepairerParts {
            stream: release.stream.clone(),
            packs: release.packs.clone(),
            origins: self.origins.iter().map(|it| ("origin".to_owned(), it.link.clone())).collect(),
            budget: self.budget.clone(),
            waker: bell.clone().into(),
            tree: meter(&image.tree),
            index: meter(&image.index),
            relatives: None,
            cipher: None,
            store: BlockStore::new(catalog, 1, local, Arc::new(Older(None))),
            journal: Box::<Memory>::default(),
            account: Some(account.clone()),
            seed: self.rng.u64(..),
        };
        self.nodes.push(Node::new(release, image, Repairer::new(parts).unwrap(), bell));
        number
    }

    fn add_guest(&mut self) -> &mut Node {
        let number = self.add_disk(Rank::Running);
        self.nodes[number].start_guest(None, GUEST_DEADLINE);
        &mut self.nodes[number]
    }

    /// As `rekindle heal` would.
    fn add_heal(&mut self) -> usize {
        let number = self.add_disk(Rank::Background);
        self.nodes[number].start_healer(self.now, Some(COMMAND_DEADLINE));
        number
    }

    /// Gives a disk a guest with a throw-away overlay, on the cache's file system.
    fn make_writable(&mut self, number: usize, size: u64) {
        let file = File::new(&self.machine);
        self.file_system.overlays.lock().unwrap().push(file.clone());
        let root_hash = self.nodes[number].release.stream.root_hash;
        let binding = Binding {
            root_hash,
            image_size: SIZE,
            name: "os".parse().unwrap(),
            version: 1,
            release: None,
        };
        let mut overlay = Overlay::create(file.clone(), binding, size, [1; 16], false).unwrap();
        let volume = OverlayVolume(file, self.file_system.clone(), self.cache.clone());
        overlay.set_quota(Quota::new(Box::new(volume), None, None));
        self.nodes[number].start_guest(Some(overlay), GUEST_DEADLINE);
    }

    fn step(&mut self) {
        self.now += STEP;
        for origin in &mut self.origins {
            origin.carry(self.now, STEP, &mut self.nodes);
        }
        let mut order = Vec::from_iter(0..self.nodes.len());
        self.rng.shuffle(&mut order);
        for number in order {
            self.nodes[number].step(self.now, number, &mut self.origins);
        }
    }

    fn run_for(&mut self, time: Duration) {
        (0..time.div_duration_f64(STEP) as u64).for_each(|_| self.step());
    }

    /// Returns how long it took.
    #[track_caller]
    fn run_until(&mut self, mut is_over: impl FnMut(&mut Self) -> bool) -> Duration {
        let began = self.now;
        while !is_over(self) {
            assert!(self.now < began + Duration::from_secs(3600), "it hangs");
            self.step();
        }
        self.now - began
    }

    #[track_caller]
    fn finish(&mut self) -> Duration {
        self.run_until(|fleet| fleet.nodes.iter().all(Node::is_done))
    }

    #[track_caller]
    fn assert_no_failure(&self) {
        for node in &self.nodes {
            assert_eq!(node.failures.first(), None);
            assert!(matches!(node.healed, None | Some(Ok(()))), "{:?}", node.healed);
        }
    }
}
