//! The files of one content in one trust domain, which are evicted together.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use rekindle_disk::space::{Item, Rank};
use rekindle_format::{Boot, Digest, Manifest};

use super::files::{allocated, delete_all, modified, punch_holes};
use crate::lock;
use crate::state::loans::{BlockSet, Lender, Lent, StoredDisk};
use crate::state::{DomainState, content_id, journal, kept_overlays, known_disks, locks};

pub(crate) struct Content {
    domain: DomainState,
    id: Digest,
    /// It belongs to a release that is retained for another of its streams.
    pub(super) is_retained: bool,
    /// Where the next blocks are taken from its disk file.
    hand: Mutex<u64>,
}

impl Content {
    pub(crate) fn new(domain: &DomainState, id: Digest) -> Self {
        Self { domain: domain.clone(), id, is_retained: false, hand: Mutex::default() }
    }

    /// What the host may hold of a release: its streams, and its unpacked boot files.
    pub(crate) fn ids_of(manifest: &Manifest) -> impl Iterator<Item = Digest> {
        let streams = manifest.streams.values().map(content_id);
        streams.chain(manifest.boot.iter().map(Boot::content_id))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.files().iter().map(|path| allocated(path)).sum()
    }

    /// `None` if it is in use. Otherwise nobody can start to use it while the result is held.
    pub(crate) fn lock(&self) -> Option<Option<File>> {
        match self.domain.tree(self.id).open_existing() {
            Some(tree) => tree.try_lock().is_ok().then_some(Some(tree)),
            None => Some(None),
        }
    }

    /// Blocks that other disk files have borrowed stay, until the last of those goes.
    pub(crate) fn delete(&self, _lock: Option<File>) -> u64 {
        let lenders = self.disk().lenders();
        let mut freed = delete_all(&self.own_files()) + self.shrink();
        // The tree goes last: its lock is what keeps others out.
        freed += delete_all(&[self.domain.tree(self.id).path]);
        freed + shrink_leftovers(&lenders)
    }

    /// Frees all of the disk file that no other needs.
    fn shrink(&self) -> u64 {
        let disk = self.disk();
        match disk.lent() {
            Some(lent) if lent.has_borrowers => {
                punch_holes(&disk.file(), u64::MAX, &mut 0, &lent.blocks)
            }
            Some(_lent) => delete_all(&self.disk_files()),
            None => 0,
        }
    }

    /// Gives back all that it has borrowed, if that frees any lender's.
    fn end_loans(&self) -> u64 {
        let lenders = self.disk().lenders();
        let map = self.domain.map(self.id).open_writable();
        match map.filter(|_| lenders.iter().any(is_leftover)).map(|map| map.set_len(0)) {
            Some(Ok(())) => {
                journal::note_trimmed(&self.domain, self.id);
                shrink_leftovers(&lenders)
            }
            _ => 0,
        }
    }

    fn disk(&self) -> StoredDisk {
        StoredDisk { domain: self.domain.clone(), content: self.id }
    }

    fn files(&self) -> Vec<PathBuf> {
        [self.own_files(), self.disk_files(), vec![self.domain.tree(self.id).path]].concat()
    }

    /// Those that no borrower needs, but for the tree.
    fn own_files(&self) -> Vec<PathBuf> {
        let Self { domain, id, .. } = self;
        let files =
            [domain.map(*id), domain.lenders(*id), domain.boot_files(*id), domain.used(*id)];
        files.into_iter().chain(domain.indexes(*id)).map(|file| file.path).collect()
    }

    fn disk_files(&self) -> Vec<PathBuf> {
        let disk = self.domain.disk(self.id).path;
        [self.domain.disk_record_files(known_disks::id_of(&disk)), vec![disk]].concat()
    }
}

/// Whether its content has been deleted, and only what it lends is left.
fn is_leftover(Lender { disk, .. }: &Lender) -> bool {
    !disk.domain.tree(disk.content).path.exists()
}

fn shrink_leftovers(lenders: &[Lender]) -> u64 {
    let leftovers = lenders.iter().filter(|lender| is_leftover(lender));
    leftovers.map(|Lender { disk, .. }| Content::new(&disk.domain, disk.content).shrink()).sum()
}

impl Item for Content {
    fn rank(&self) -> Rank {
        let tree = || self.domain.tree(self.id).open_existing();
        if self.is_retained || kept_overlays::on(&self.domain, self.id).next().is_some() {
            Rank::Retained
        } else if self.lock().is_some() {
            Rank::Idle
        } else if tree().is_some_and(|tree| locks::has_guest(&tree)) {
            Rank::Running
        } else {
            Rank::Background
        }
    }

    fn last_used(&self) -> Option<SystemTime> {
        modified(&self.domain.used(self.id).path)
    }

    fn evict(&self) -> u64 {
        let freed = self.lock().map_or(0, |lock| self.delete(lock));
        if freed > 0 {
            tracing::info!(bytes = freed, "evicted the least recently used image");
        }
        freed
    }

    /// The tree and the index only once there are no blocks left.
    fn trim(&self, bytes: u64) -> u64 {
        let disk = self.disk();
        let punch =
            |lent: Lent| punch_holes(&disk.file(), bytes, &mut lock(&self.hand), &lent.blocks);
        let mut freed = disk.lent().map_or(0, punch);
        if freed == 0 {
            freed = self.end_loans();
        }
        if freed == 0 {
            let files = self.domain.indexes(self.id).into_iter().chain([self.domain.tree(self.id)]);
            freed =
                files.map(|file| punch_holes(&file, bytes / 2, &mut 0, &BlockSet::default())).sum();
        }
        if freed > 0 {
            journal::note_trimmed(&self.domain, self.id);
        }
        freed
    }
}
