//! The items of the state folder that are no image's content.

use std::fs;
use std::time::SystemTime;

use rekindle_disk::space::{Item, Rank};

use super::Content;
use super::files::{allocated, delete, delete_all, modified, punch_holes, walk};
use crate::state::loans::BlockSet;
use crate::state::{DomainState, StatePath};

/// The catalog's first level, which a few megabytes of content touch all over.
const SMALLEST_CATALOG: u64 = (2 << 20) + (64 << 10);
/// A catalog of blocks that the host still has takes less than a fiftieth of them.
const HELD_PER_CATALOG_BYTE: u64 = 16;

/// What nobody needs, as the function that frees it.
pub(super) struct Garbage<F>(pub(super) F);

impl<F: Fn() -> u64 + Send + Sync> Item for Garbage<F> {
    fn rank(&self) -> Rank {
        Rank::Garbage
    }

    fn evict(&self) -> u64 {
        self.0()
    }
}

/// The copy of a release's signed file. It lasts as long as any of its contents.
pub(super) struct StoredRelease {
    pub(super) file: StatePath,
    pub(super) outline: StatePath,
    pub(super) contents: Vec<Content>,
}

impl Item for StoredRelease {
    fn rank(&self) -> Rank {
        if self.contents.iter().all(|it| it.lock().is_some()) { Rank::Idle } else { Rank::Running }
    }

    fn last_used(&self) -> Option<SystemTime> {
        self.contents.iter().map(Item::last_used).fold(modified(&self.file.path), Ord::max)
    }

    fn evict(&self) -> u64 {
        if self.rank() == Rank::Idle {
            delete(&self.file.path) + delete(&self.outline.path)
        } else {
            0
        }
    }
}

/// The folder of an image's name, with channels and no release left.
pub(super) fn unused_name(folder: StatePath) -> Option<Box<dyn Item>> {
    let releases = folder.join("releases");
    let is_unused = releases.children().is_empty();
    let evict = move || {
        // It fails if a release has come meanwhile.
        if fs::remove_dir(&releases.path).is_err() && releases.path.exists() {
            return 0;
        }
        let mut files = Vec::new();
        walk(&folder.path, 1, &mut |path, _| files.push(path.to_owned()));
        files.iter().rev().map(|path| delete(path)).sum()
    };
    is_unused.then(|| Box::new(Garbage(evict)) as _)
}

/// The blocks that an update has displaced from a disk file; and once that file is gone, all that
/// the host noted of it.
pub(crate) struct Displaced {
    domain: DomainState,
    disk_record: u32,
    is_orphan: bool,
}

impl Displaced {
    pub(crate) fn new(domain: &DomainState, disk_record: u32, is_orphan: bool) -> Self {
        Self { domain: domain.clone(), disk_record, is_orphan }
    }

    fn blocks(&self) -> StatePath {
        self.domain.disk_record(self.disk_record, "cache")
    }

    fn is_in_use(&self) -> bool {
        self.blocks().open_existing().is_some_and(|file| file.try_lock().is_err())
    }
}

impl Item for Displaced {
    fn rank(&self) -> Rank {
        match (self.is_in_use(), self.is_orphan) {
            (true, _) => Rank::Running,
            (false, true) => Rank::Garbage,
            (false, false) => Rank::Idle,
        }
    }

    fn last_used(&self) -> Option<SystemTime> {
        modified(&self.blocks().path)
    }

    fn evict(&self) -> u64 {
        match self.rank() {
            Rank::Garbage => delete_all(&self.domain.disk_record_files(self.disk_record)),
            Rank::Idle => self.trim(u64::MAX),
            _ => 0,
        }
    }

    fn trim(&self, bytes: u64) -> u64 {
        punch_holes(&self.blocks(), bytes, &mut 0, &BlockSet::default())
    }
}

/// A catalog that has outgrown what it describes. It fills again as disks are healed.
/// `held` is the size of the domain's disk files.
pub(super) fn stale_catalog(file: StatePath, held: u64, limit: u64) -> Option<Box<dyn Item>> {
    let needed = (held / HELD_PER_CATALOG_BYTE).min(limit / 4).max(SMALLEST_CATALOG);
    let is_stale = allocated(&file.path) > if held == 0 { 0 } else { needed };
    // In place, since others have it open.
    let evict = move || {
        let bytes = allocated(&file.path);
        file.open_writable().and_then(|file| file.set_len(0).ok()).map_or(0, |()| bytes)
    };
    is_stale.then(|| Box::new(Garbage(evict)) as _)
}
