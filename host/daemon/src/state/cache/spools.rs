//! Packs that an origin sends whole. They lie in the state folder, and give way like what is idle.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use rekindle_disk::space::{Area, Cache, Item, Priority, Rank};
use rekindle_repo::SpoolStore;

use super::files::{delete, modified};
use crate::state::StatePath;

const FOLDER: &str = "spools";

pub(crate) struct Spools {
    pub(crate) root: StatePath,
    pub(crate) cache: Arc<Cache>,
}

impl SpoolStore for Spools {
    /// It has to leave room for what is unpacked from it.
    fn create(&self, size: Option<u64>) -> Option<File> {
        items(&self.root)
            .iter()
            .filter(|it| it.rank() == Rank::Garbage)
            .for_each(|it| _ = it.evict());
        size.is_none_or(|size| size <= self.cache.limit(self.cache.usage()) / 2).then_some(())?;
        let file =
            self.root.join(FOLDER).join(format!("{:016x}", fastrand::u64(..))).create().ok()?;
        file.try_lock_shared().ok().map(|()| file)
    }

    fn charge(&self, bytes: u64) -> io::Result<()> {
        self.cache.charge(Instant::now(), Priority::Background, Area::Cache, bytes)
    }
}

pub(super) fn items(root: &StatePath) -> Vec<Box<dyn Item>> {
    root.join(FOLDER).children().into_iter().map(|file| Box::new(Spool(file)) as _).collect()
}

struct Spool(StatePath);

impl Item for Spool {
    fn rank(&self) -> Rank {
        let is_locked = self.0.open_existing().is_some_and(|file| file.try_lock().is_err());
        if is_locked { Rank::Idle } else { Rank::Garbage }
    }

    fn last_used(&self) -> Option<SystemTime> {
        modified(&self.0.path)
    }

    fn evict(&self) -> u64 {
        let file = self.0.open_writable();
        let freed = delete(&self.0.path);
        // Its owner still has it open.
        let _ = file.map(|file| file.set_len(0));
        freed
    }
}
