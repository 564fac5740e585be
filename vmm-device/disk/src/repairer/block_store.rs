//! The blocks that the host holds for one trust domain, found by digest.
//!
//! A *holder* is a disk file together with its cache: a sparse file that keeps, at the same
//! position, a block which an update displaced or the disk file would not take.

use std::collections::HashMap;

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Block, Digest};

use crate::SharedStorage;
use crate::repairer::catalog::{Catalog, Place};

const MAX_OPEN_DISKS: usize = 16;
const MAX_KNOWN_DISKS: usize = 4096;

pub type DiskId = u32;

#[derive(Clone)]
pub struct LocalDisk {
    pub disk: SharedStorage,
    pub cache: SharedStorage,
}

/// The other holders of the trust domain.
pub trait OtherDisks: Send {
    fn exists(&self, id: DiskId) -> bool;
    fn open(&self, id: DiskId) -> Option<LocalDisk>;
}

pub struct BlockStore {
    catalog: Catalog,
    own_id: DiskId,
    pub(crate) own: LocalDisk,
    others: Box<dyn OtherDisks>,
    open: HashMap<DiskId, Option<LocalDisk>>,
    gone: HashMap<DiskId, bool>,
}

impl BlockStore {
    pub fn new(
        catalog: SharedStorage,
        own_id: DiskId,
        own: LocalDisk,
        others: Box<dyn OtherDisks>,
    ) -> Self {
        let (open, gone) = Default::default();
        Self { catalog: Catalog::new(catalog), own_id, own, others, open, gone }
    }

    /// Closes the other holders, so that a deleted one frees its space and a new one is seen.
    pub(crate) fn let_go(&mut self) {
        self.open.clear();
        self.gone.clear();
    }

    /// Where copies may be.
    pub(crate) fn places(&mut self, digest: &Digest) -> Vec<Place> {
        let mut places = self.catalog.find(digest);
        places.retain(|place| !is_gone(&mut self.gone, &*self.others, self.own_id, place.holder));
        places
    }

    pub(crate) fn own_place(&self, block: u64) -> Place {
        Place { holder: self.own_id, block: block as u32 }
    }

    /// A verified copy from one of `places`, for the own disk's `block`. That block itself is not
    /// read: it is wrong, and may be a bad sector that takes seconds to say so.
    pub(crate) fn copy(&mut self, digest: &Digest, places: &[Place], block: u64) -> Option<Block> {
        places.iter().find_map(|&place| {
            let LocalDisk { disk, cache } = self.holder(place.holder)?;
            let disk = (place != self.own_place(block)).then_some(disk);
            disk.into_iter().chain([cache]).find_map(|file| {
                let mut copy = [0; BLOCK_SIZE];
                file.read(&mut copy, u64::from(place.block) * BLOCK_BYTES).ok()?;
                (Digest::of_block(&copy) == *digest).then_some(copy)
            })
        })
    }

    /// The own holder has this content where its release wants it.
    pub(crate) fn note_settled(&mut self, digest: &Digest, block: u64) {
        self.record(digest, block, true);
    }

    /// The own holder has this content in a block that will be overwritten.
    pub(crate) fn note_stray(&mut self, digest: &Digest, block: u64) {
        self.record(digest, block, false);
    }

    /// Keeps `content` in the cache if the own disk's `block` is where it would be looked for.
    pub(crate) fn save(&mut self, digest: &Digest, block: u64, content: &Block) {
        if self.catalog.find(digest).contains(&self.own_place(block)) {
            // With no room it is fetched again, which is the lesser harm.
            let _ = self.own.cache.write(content, block * BLOCK_BYTES);
        }
    }

    fn record(&mut self, digest: &Digest, block: u64, may_move: bool) {
        self.catalog.record(digest, self.own_place(block), may_move, |holder| {
            is_gone(&mut self.gone, &*self.others, self.own_id, holder)
        });
    }

    fn holder(&mut self, id: DiskId) -> Option<LocalDisk> {
        if id == self.own_id {
            return Some(self.own.clone());
        }
        if self.open.len() >= MAX_OPEN_DISKS && !self.open.contains_key(&id) {
            self.open.clear();
        }
        self.open.entry(id).or_insert_with(|| self.others.open(id)).clone()
    }
}

fn is_gone(
    known: &mut HashMap<DiskId, bool>,
    others: &dyn OtherDisks,
    own: DiskId,
    id: DiskId,
) -> bool {
    if known.len() >= MAX_KNOWN_DISKS {
        known.clear();
    }
    id != own && *known.entry(id).or_insert_with(|| !others.exists(id))
}
