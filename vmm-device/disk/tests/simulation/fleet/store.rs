//! A file system of a given size, with a cache and overlays on it.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rekindle_disk::Storage;
use rekindle_disk::space::{Cache, Item, Rank, Store, Usage, Volume};
use rekindle_format::BLOCK_BYTES;

use crate::file::File;

/// The cached files of one release.
#[derive(Clone)]
pub struct Image {
    pub disk: Arc<File>,
    pub tree: Arc<File>,
    pub index: Arc<File>,
    pub rank: Arc<Mutex<Rank>>,
}

impl Image {
    pub fn allocated(&self) -> u64 {
        self.disk.allocated() + self.tree.allocated() + self.index.allocated()
    }
}

impl Item for Image {
    fn rank(&self) -> Rank {
        *self.rank.lock().unwrap()
    }

    fn last_used(&self) -> Option<SystemTime> {
        None
    }

    fn evict(&self) -> u64 {
        assert_eq!(self.rank(), Rank::Idle, "only what is idle is evicted");
        let bytes = self.allocated();
        [&self.disk, &self.tree, &self.index].iter().for_each(|file| file.resize(0).unwrap());
        bytes
    }

    fn trim(&self, bytes: u64) -> u64 {
        let before = self.allocated();
        for page in self.disk.pages().into_keys().take(bytes.div_ceil(BLOCK_BYTES) as usize) {
            self.disk.zero(page * BLOCK_BYTES, BLOCK_BYTES).unwrap();
        }
        before - self.allocated()
    }
}

#[derive(Clone)]
pub struct FileSystem {
    pub size: u64,
    pub images: Arc<Mutex<Vec<Image>>>,
    pub overlays: Arc<Mutex<Vec<Arc<File>>>>,
}

impl FileSystem {
    pub fn taken(&self) -> u64 {
        self.used() + self.overlays.lock().unwrap().iter().map(|file| file.allocated()).sum::<u64>()
    }
}

impl Store for FileSystem {
    fn used(&self) -> u64 {
        self.images.lock().unwrap().iter().map(Image::allocated).sum()
    }

    fn room(&self) -> u64 {
        self.size.saturating_sub(self.taken())
    }

    fn items(&self, _limit: u64) -> Vec<Box<dyn Item>> {
        self.images.lock().unwrap().iter().map(|image| Box::new(image.clone()) as _).collect()
    }
}

pub struct OverlayVolume(pub Arc<File>, pub FileSystem, pub Arc<Cache>);

impl Volume for OverlayVolume {
    fn usage(&self) -> io::Result<Usage> {
        Ok(Usage { used: self.0.allocated(), room: self.1.room() })
    }

    fn make_room(&mut self, room: u64) -> bool {
        self.2.make_room_beside(room) > 0
    }
}
