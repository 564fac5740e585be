//! The sources on the host. They read where the catalog has seen the block.

use std::collections::HashMap;
use std::sync::Arc;

use super::block_source::{BlockSource, Supply, WantedBlock};
use super::catalog::{DiskId, Place};
use crate::SharedStorage;

const MAX_OPEN_DISKS: usize = 16;

#[derive(Clone)]
pub struct LocalDisk {
    pub disk: SharedStorage,
    /// A sparse file that keeps, at the same position, a block which an update displaced or the disk
    /// file would not take.
    pub cache: SharedStorage,
}

/// The trust domain's other disks: older releases of the image, and other images.
pub trait OtherDisks: Send + Sync {
    fn exists(&self, id: DiskId) -> bool;
    fn open(&self, id: DiskId) -> Option<LocalDisk>;
}

pub(super) struct ZeroSource;

impl BlockSource for ZeroSource {
    fn is_expected_to_have(&self, wanted: &WantedBlock) -> bool {
        wanted.location.is_none()
    }

    fn supply(&mut self, wanted: &WantedBlock) -> Result<Supply, String> {
        Ok(if self.is_expected_to_have(wanted) { Supply::Zeros } else { Supply::Absent })
    }
}

/// The disk that is being repaired: an equal block, or one of the release that it held before.
pub(super) struct DiskSource(pub(super) SharedStorage);

impl DiskSource {
    /// Never the wanted place itself, which may be a bad sector that takes seconds to fail.
    fn copies(wanted: &WantedBlock) -> impl Iterator<Item = &Place> {
        on_own_disk(wanted).filter(|copy| **copy != wanted.place)
    }
}

impl BlockSource for DiskSource {
    fn is_expected_to_have(&self, wanted: &WantedBlock) -> bool {
        Self::copies(wanted).next().is_some()
    }

    fn supply(&mut self, wanted: &WantedBlock) -> Result<Supply, String> {
        Ok(Self::copies(wanted).find_map(|copy| wanted.read_from(&*self.0, copy.block)).into())
    }
}

/// That disk's [`LocalDisk::cache`].
pub(super) struct CacheSource(pub(super) SharedStorage);

impl BlockSource for CacheSource {
    fn supply(&mut self, wanted: &WantedBlock) -> Result<Supply, String> {
        Ok(on_own_disk(wanted).find_map(|copy| wanted.read_from(&*self.0, copy.block)).into())
    }
}

pub(super) struct OtherDiskSource {
    disks: Arc<dyn OtherDisks>,
    open: HashMap<DiskId, Option<LocalDisk>>,
}

impl OtherDiskSource {
    pub(super) fn new(disks: Arc<dyn OtherDisks>) -> Self {
        Self { disks, open: HashMap::new() }
    }

    fn open(&mut self, id: DiskId) -> Option<&LocalDisk> {
        if self.open.len() >= MAX_OPEN_DISKS && !self.open.contains_key(&id) {
            self.open.clear();
        }
        self.open.entry(id).or_insert_with(|| self.disks.open(id)).as_ref()
    }
}

impl BlockSource for OtherDiskSource {
    fn is_expected_to_have(&self, wanted: &WantedBlock) -> bool {
        on_other_disks(wanted).next().is_some()
    }

    fn supply(&mut self, wanted: &WantedBlock) -> Result<Supply, String> {
        let copy = on_other_disks(wanted).find_map(|copy| {
            let LocalDisk { disk, cache } = self.open(copy.disk)?;
            [disk, cache].into_iter().find_map(|file| wanted.read_from(&**file, copy.block))
        });
        Ok(copy.into())
    }

    /// So that a deleted disk frees its space.
    fn close_files(&mut self) {
        self.open.clear();
    }
}

fn on_own_disk(wanted: &WantedBlock) -> impl Iterator<Item = &Place> {
    wanted.copies.iter().filter(|copy| copy.disk == wanted.place.disk)
}

fn on_other_disks(wanted: &WantedBlock) -> impl Iterator<Item = &Place> {
    wanted.copies.iter().filter(|copy| copy.disk != wanted.place.disk)
}
