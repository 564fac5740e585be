//! The blocks that the host holds for one trust domain, found by digest, as one disk sees them.

use std::collections::HashMap;
use std::sync::Arc;

use rekindle_format::{BLOCK_BYTES, Block, Digest, Location};

use super::block_source::{BlockSource, VerifiedBlock, WantedBlock};
use super::borrower::{Borrower, Loans};
use super::catalog::{Catalog, DiskId, Place};
use super::local::{CacheSource, DiskSource, LocalDisk, OtherDiskSource, OtherDisks, ZeroSource};
use crate::{MappedDisk, SharedStorage};

const MAX_KNOWN_DISKS: usize = 4096;

pub struct BlockStore {
    catalog: Catalog,
    public_catalogs: Vec<Catalog>,
    borrower: Option<Borrower>,
    own_id: DiskId,
    /// The disk that is being repaired.
    pub(crate) own: LocalDisk,
    /// In the order in which they are tried.
    pub(crate) sources: Vec<Box<dyn BlockSource>>,
    deleted: DeletedDisks,
}

impl BlockStore {
    pub fn new(
        catalog: SharedStorage,
        own_id: DiskId,
        own: LocalDisk,
        others: Arc<dyn OtherDisks>,
    ) -> Self {
        let sources: Vec<Box<dyn BlockSource>> = vec![
            Box::new(ZeroSource),
            Box::new(DiskSource(own.disk.clone())),
            Box::new(CacheSource(own.cache.clone())),
            Box::new(OtherDiskSource::new(others.clone())),
        ];
        let deleted = DeletedDisks { own_id, others, known: HashMap::new() };
        let catalog = Catalog::new(catalog);
        Self { catalog, public_catalogs: Vec::new(), borrower: None, own_id, own, sources, deleted }
    }

    /// It looks in the catalogs of other domains too, and never writes to them.
    pub fn with_public_catalogs(self, files: Vec<SharedStorage>) -> Self {
        Self { public_catalogs: files.into_iter().map(Catalog::new).collect(), ..self }
    }

    /// `disk` is the own disk.
    pub fn borrowing(self, disk: Arc<MappedDisk>, loans: Arc<dyn Loans>) -> Self {
        Self { borrower: Some(Borrower::new(disk, loans)), ..self }
    }

    /// The block, if the own disk now has it from a lender. Call [`BlockStore::end_borrowing`] soon.
    pub(crate) fn borrow(&mut self, wanted: &WantedBlock) -> Option<VerifiedBlock> {
        self.borrower.as_mut()?.borrow(wanted)
    }

    pub(crate) fn end_borrowing(&mut self) {
        self.borrower.iter_mut().for_each(Borrower::release);
    }

    /// Closes the other disks, and forgets which of them exist.
    pub(crate) fn close_files(&mut self) {
        self.sources.iter_mut().for_each(|source| source.close_files());
        self.deleted.known.clear();
    }

    /// Finds where the host may have what the own disk's `block` should hold.
    pub(crate) fn look_up(
        &mut self,
        block: u64,
        digest: Digest,
        location: Option<Location>,
    ) -> WantedBlock {
        let catalogs = self.public_catalogs.iter_mut().chain([&mut self.catalog]);
        let mut copies =
            Vec::from_iter(catalogs.filter(|_| location.is_some()).flat_map(|it| it.find(&digest)));
        copies.retain(|copy| !self.deleted.contains(copy.disk));
        WantedBlock { digest, place: self.own_place(block), location, copies }
    }

    /// The own disk has this content where its release wants it.
    pub(crate) fn note_settled(&mut self, digest: &Digest, block: u64) {
        self.record(digest, block, true);
    }

    /// The same, or it borrows it.
    pub(crate) fn note_sound(&mut self, digest: &Digest, block: u64) {
        match self.borrower.as_ref().and_then(|borrower| borrower.place_of(block)) {
            Some(place) => self.catalog.record(digest, place, true, |it| self.deleted.contains(it)),
            None => self.note_settled(digest, block),
        }
    }

    /// The own disk has this content in a block that will be overwritten.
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
        let place = self.own_place(block);
        self.catalog.record(digest, place, may_move, |disk| self.deleted.contains(disk));
    }

    fn own_place(&self, block: u64) -> Place {
        Place { disk: self.own_id, block: block as u32 }
    }
}

/// Which of the catalog's disks no longer exist, cached.
struct DeletedDisks {
    own_id: DiskId,
    others: Arc<dyn OtherDisks>,
    known: HashMap<DiskId, bool>,
}

impl DeletedDisks {
    fn contains(&mut self, id: DiskId) -> bool {
        if self.known.len() >= MAX_KNOWN_DISKS {
            self.known.clear();
        }
        id != self.own_id && *self.known.entry(id).or_insert_with(|| !self.others.exists(id))
    }
}
