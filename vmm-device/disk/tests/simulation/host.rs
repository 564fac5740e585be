//! The files of a simulated host, and the daemon's part that is made of them.

use std::io;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use rekindle_disk::congestion::Budget;
use rekindle_disk::protocol::Checkpoint;
use rekindle_disk::repairer::{
    BlockStore, DiskId, Journal, LocalDisk, OtherDisks, Repairer, RepairerParts,
};
use rekindle_disk::{ImageFiles, Storage};

use crate::file::{File, Machine};
use crate::release::Release;

pub const ORIGINS: usize = 2;

/// The files of one release on the host.
#[derive(Clone)]
pub struct Files {
    pub id: DiskId,
    pub disk: Arc<File>,
    pub cache: Arc<File>,
    pub tree: Arc<File>,
    pub index: Arc<File>,
    pub catalog: Arc<File>,
    pub checkpoint: Arc<Mutex<Checkpoint>>,
    older: Option<(DiskId, LocalDisk)>,
}

impl Files {
    pub fn new(machine: &Arc<Mutex<Machine>>) -> Self {
        let [disk, cache, tree, index, catalog] = [(); 5].map(|()| File::new(machine));
        Self { id: 1, disk, cache, tree, index, catalog, checkpoint: Arc::default(), older: None }
    }

    /// Those of the next release, in the same disk file or beside it.
    pub fn next(&self, machine: &Arc<Mutex<Machine>>, in_place: bool) -> Self {
        let next = Self { catalog: self.catalog.clone(), ..Self::new(machine) };
        match in_place {
            true => Self { disk: self.disk.clone(), cache: self.cache.clone(), ..next },
            false => Self { id: self.id + 1, older: Some((self.id, self.local())), ..next },
        }
    }

    pub fn all(&self) -> [&Arc<File>; 5] {
        [&self.disk, &self.cache, &self.tree, &self.index, &self.catalog]
    }

    pub fn for_client(&self) -> ImageFiles {
        ImageFiles { disk: self.disk.clone(), tree: self.tree.clone() }
    }

    pub fn start_repairer(&self, release: &Release, seed: u64) -> Repairer {
        if self.disk.size().unwrap() < release.stream.size {
            self.disk.resize(release.stream.size).unwrap();
        }
        let older = Arc::new(Older(self.older.clone()));
        Repairer::new(RepairerParts {
            stream: release.stream.clone(),
            packs: release.packs.clone(),
            origins: (0..ORIGINS).map(|origin| (origin.to_string(), Default::default())).collect(),
            budget: Budget::new(seed.is_multiple_of(4).then_some(256 << 10)),
            waker: Waker::noop().clone(),
            tree: self.tree.clone(),
            index: self.index.clone(),
            relatives: None,
            cipher: None,
            store: BlockStore::new(self.catalog.clone(), self.id, self.local(), older),
            journal: Box::new(Memory(self.checkpoint.clone())),
            account: None,
            seed,
        })
        .unwrap()
    }

    fn local(&self) -> LocalDisk {
        LocalDisk { disk: self.disk.clone(), cache: self.cache.clone() }
    }
}

pub struct Older(pub Option<(DiskId, LocalDisk)>);

impl OtherDisks for Older {
    fn exists(&self, id: DiskId) -> bool {
        self.open(id).is_some()
    }

    fn open(&self, id: DiskId) -> Option<LocalDisk> {
        self.0.clone().filter(|(older, _)| *older == id).map(|(_, local)| local)
    }
}

#[derive(Default)]
pub struct Memory(Arc<Mutex<Checkpoint>>);

impl Journal for Memory {
    fn recall(&mut self) -> Checkpoint {
        *self.0.lock().unwrap()
    }

    fn record(&mut self, checkpoint: Checkpoint) -> io::Result<()> {
        *self.0.lock().unwrap() = checkpoint;
        Ok(())
    }
}
