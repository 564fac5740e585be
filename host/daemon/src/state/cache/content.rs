//! The files of one content in one trust domain, which are evicted together.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use rekindle_disk::space::{Item, Rank};
use rekindle_format::{Boot, Digest, Manifest};

use super::files::{allocated, delete_all, modified, punch_holes};
use crate::lock;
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

    /// The tree goes last: its lock is what keeps others out.
    pub(crate) fn delete(&self, _lock: Option<File>) -> u64 {
        delete_all(&self.files())
    }

    fn files(&self) -> Vec<PathBuf> {
        let disk = self.domain.disk(self.id).path;
        let mut files = self.domain.disk_record_files(known_disks::id_of(&disk));
        files.extend(self.domain.indexes(self.id).into_iter().map(|index| index.path));
        let others = [self.domain.boot_files(self.id), self.domain.used(self.id)];
        files.extend(others.map(|file| file.path));
        files.extend([disk, self.domain.tree(self.id).path]);
        files
    }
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
        let mut freed = punch_holes(&self.domain.disk(self.id), bytes, &mut lock(&self.hand));
        if freed == 0 {
            let files = self.domain.indexes(self.id).into_iter().chain([self.domain.tree(self.id)]);
            freed = files.map(|file| punch_holes(&file, bytes / 2, &mut 0)).sum();
        }
        if freed > 0 {
            journal::note_trimmed(&self.domain, self.id);
        }
        freed
    }
}
