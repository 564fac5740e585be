//! The state folder as the [policy for space](rekindle_disk::space) sees it: what it takes, and the
//! items that it consists of. Only this part knows their files.

mod content;
mod files;
mod last_count;
mod records;
mod spools;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use rekindle_disk::os::HostFile;
use rekindle_disk::space::{Item, Store};

pub(crate) use self::content::Content;
use self::files::{delete_all, walk};
use self::last_count::LastCount;
pub(crate) use self::records::Displaced;
use self::records::{Garbage, StoredRelease, stale_catalog, unused_name};
pub(crate) use self::spools::Spools;
use crate::state::kept_overlays::{self, Sweeper};
use crate::state::{DomainState, StatePath, content_id, known_disks};

/// A temporary file that is older was left by a process that died.
const MAX_TEMPORARY_AGE: Duration = Duration::from_secs(3600);

pub(crate) struct StateStore {
    pub(crate) root: StatePath,
    pub(crate) keep_free: Option<u64>,
    pub(crate) sweeper: Arc<Sweeper>,
}

impl Store for StateStore {
    fn used(&self) -> u64 {
        let mut total = 0;
        let mut files = 0;
        let room = self.room();
        walk(&self.root.path, 0, &mut |_, found| {
            total += found.blocks() * 512;
            files += 1;
        });
        LastCount::save(&self.root, files, total, room);
        total
    }

    fn estimate(&self) -> Option<u64> {
        LastCount::estimate(&self.root, || self.room())
    }

    /// A file system that cannot be asked is left to refuse writes itself.
    fn room(&self) -> u64 {
        let folder = self.root.path.ancestors().find_map(|path| File::open(path).ok());
        let room = folder.map(|folder| HostFile::new(folder).room_above(self.keep_free));
        room.and_then(Result::ok).unwrap_or(u64::MAX)
    }

    fn items(&self, limit: u64) -> Vec<Box<dyn Item>> {
        self.sweeper.sweep();
        let mut items = spools::items(&self.root);
        for domain in DomainState::all(&self.root) {
            add_domain(&domain, limit, &mut items);
        }
        let mut abandoned = Vec::new();
        walk(&self.root.path, 0, &mut |path, found| {
            let is_temporary =
                path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".tmp"));
            let age = found.modified().ok().and_then(|time| time.elapsed().ok());
            if is_temporary && age.is_some_and(|age| age > MAX_TEMPORARY_AGE) {
                abandoned.push(path.to_owned());
            }
        });
        items.push(Box::new(Garbage(move || delete_all(&abandoned))));
        items
    }
}

fn add_domain(domain: &DomainState, limit: u64, items: &mut Vec<Box<dyn Item>>) {
    let releases = domain.releases();
    let mut retained = BTreeSet::new();
    for (_, manifest) in &releases {
        let mut disks = manifest.disks().map(|(_, disk)| content_id(disk));
        if disks.any(|disk| kept_overlays::on(domain, disk).next().is_some()) {
            retained.extend(Content::ids_of(manifest));
        }
    }
    for id in domain.content_ids() {
        let mut content = Content::new(domain, id);
        content.is_retained = retained.contains(&id);
        items.push(Box::new(content));
    }
    for (file, manifest) in releases {
        if !manifest.main_stream().is_some_and(|main| retained.contains(&content_id(main))) {
            let contents = Content::ids_of(&manifest).map(|id| Content::new(domain, id)).collect();
            let outline = domain.outline(&manifest.name, manifest.version);
            items.push(Box::new(StoredRelease { file, outline, contents }));
        }
    }
    items.extend(domain.names().into_iter().filter_map(unused_name));
    let mut held = 0;
    for id in domain.known_disk_ids() {
        let size = known_disks::disk_size(domain, id);
        held += size.unwrap_or(0);
        items.push(Box::new(Displaced::new(domain, id, size.is_none())));
    }
    items.extend(stale_catalog(domain.catalog(), held, limit));
}
