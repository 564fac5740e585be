//! The items of the state folder that are no image's content.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use rekindle_disk::space::{Item, Rank};

use super::Content;
use super::files::{allocated, delete, modified, punch_holes, walk};
use crate::state::{DomainState, StatePath};

/// The catalog's first level, which a few megabytes of content touch all over.
const SMALLEST_CATALOG: u64 = (2 << 20) + (64 << 10);
/// A catalog of blocks that the host still has takes less than a fiftieth of them.
const HELD_PER_CATALOG_BYTE: u64 = 16;

/// Leftovers that nobody needs.
pub(super) struct Leftovers(pub(super) Vec<PathBuf>);

impl Item for Leftovers {
    fn rank(&self) -> Rank {
        Rank::Garbage
    }

    fn evict(&self) -> u64 {
        self.0.iter().map(|path| delete(path)).sum()
    }
}

/// The copy of a release's signed file. It lasts as long as any of its contents.
pub(super) struct StoredRelease {
    pub(super) file: StatePath,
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
        if self.rank() == Rank::Idle { delete(&self.file.path) } else { 0 }
    }
}

/// The folder of an image's name, with channels and no release left.
pub(super) struct UnusedName(StatePath);

impl UnusedName {
    pub(super) fn find(folder: StatePath) -> Option<Self> {
        folder.join("releases").children().is_empty().then_some(Self(folder))
    }
}

impl Item for UnusedName {
    fn rank(&self) -> Rank {
        Rank::Garbage
    }

    fn evict(&self) -> u64 {
        // It fails if a release has come meanwhile.
        let releases = self.0.join("releases").path;
        if fs::remove_dir(&releases).is_err() && releases.exists() {
            return 0;
        }
        let mut files = Vec::new();
        walk(&self.0.path, 1, &mut |path, _| files.push(path.to_owned()));
        files.iter().rev().map(|path| delete(path)).sum()
    }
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
            Rank::Garbage => Leftovers(self.domain.disk_record_files(self.disk_record)).evict(),
            Rank::Idle => self.trim(u64::MAX),
            _ => 0,
        }
    }

    fn trim(&self, bytes: u64) -> u64 {
        punch_holes(&self.blocks(), bytes, &mut 0)
    }
}

/// A catalog that has outgrown what it describes. It fills again as disks are healed.
pub(super) struct Catalog(StatePath);

impl Catalog {
    /// `held` is the size of the domain's disk files.
    pub(super) fn if_stale(file: StatePath, held: u64, limit: u64) -> Option<Self> {
        let needed = (held / HELD_PER_CATALOG_BYTE).min(limit / 4).max(SMALLEST_CATALOG);
        (allocated(&file.path) > if held == 0 { 0 } else { needed }).then_some(Self(file))
    }
}

impl Item for Catalog {
    fn rank(&self) -> Rank {
        Rank::Garbage
    }

    /// In place, since others have it open.
    fn evict(&self) -> u64 {
        let bytes = allocated(&self.0.path);
        self.0.open_writable().and_then(|file| file.set_len(0).ok()).map_or(0, |()| bytes)
    }
}
