//! The state folder as the [policy for space](rekindle_disk::space) sees it: what it takes, and the
//! items that it consists of. Only this part knows their files.

mod content;
mod records;
mod spools;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rekindle_disk::Storage;
use rekindle_disk::os::HostFile;
use rekindle_disk::space::{Item, Store};

pub(crate) use self::content::Content;
pub(crate) use self::records::Displaced;
use self::records::{Catalog, Leftovers, StoredRelease, UnusedName};
pub(crate) use self::spools::Spools;
use crate::kept_overlays::Sweeper;
use crate::state::{DomainState, content_id};
use crate::state_path::StatePath;
use crate::{kept_overlays, known_disks};

/// As deep as the daemon's own files lie.
const MAX_DEPTH: usize = 6;
/// Blocks are taken from a file in use in pieces of this size.
const PIECE: u64 = 128 << 10;
/// A temporary file that is older was left by a process that died.
const TEMPORARY_LASTS: Duration = Duration::from_secs(3600);

pub(crate) struct StateStore {
    pub(crate) root: StatePath,
    pub(crate) keep_free: Option<u64>,
    pub(crate) sweeper: Arc<Sweeper>,
}

impl Store for StateStore {
    fn used(&self) -> u64 {
        let mut total = 0;
        walk(&self.root.path, 0, &mut |_, found| total += found.blocks() * 512);
        total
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
            if is_temporary && age.is_some_and(|age| age > TEMPORARY_LASTS) {
                abandoned.push(path.to_owned());
            }
        });
        items.push(Box::new(Leftovers(abandoned)));
        items
    }
}

fn add_domain(domain: &DomainState, limit: u64, items: &mut Vec<Box<dyn Item>>) {
    let releases = domain.releases();
    let mut retained = BTreeSet::new();
    for (_, manifest) in &releases {
        let main = manifest.main_stream().map(content_id);
        if main.is_some_and(|main| kept_overlays::on(domain, main).next().is_some()) {
            retained.extend(Content::ids_of(manifest));
        }
    }
    for id in domain.content_ids() {
        items.push(Box::new(Content::new(domain, id).retained_if(retained.contains(&id))));
    }
    for (file, manifest) in releases {
        if !manifest.main_stream().is_some_and(|main| retained.contains(&content_id(main))) {
            let contents = Content::ids_of(&manifest).map(|id| Content::new(domain, id)).collect();
            items.push(Box::new(StoredRelease { file, contents }));
        }
    }
    items.extend(
        domain.names().into_iter().filter_map(UnusedName::find).map(|it| Box::new(it) as _),
    );
    let mut held = 0;
    for id in domain.known_disk_ids() {
        let size = known_disks::disk_size(domain, id);
        held += size.unwrap_or(0);
        items.push(Box::new(Displaced::new(domain, id, size.is_none())));
    }
    items.extend(Catalog::if_stale(domain.catalog(), held, limit).map(|it| Box::new(it) as _));
}

fn walk(path: &Path, depth: usize, visit: &mut impl FnMut(&Path, &fs::Metadata)) {
    // The state folder itself may be a link.
    let found = if depth == 0 { path.metadata() } else { path.symlink_metadata() };
    let Ok(found) = found else { return };
    visit(path, &found);
    if found.is_dir() && depth < MAX_DEPTH {
        let children = fs::read_dir(path).into_iter().flatten().flatten();
        children.for_each(|child| walk(&child.path(), depth + 1, visit));
    }
}

fn allocated(path: &Path) -> u64 {
    path.symlink_metadata().map_or(0, |found| found.blocks() * 512)
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|found| found.modified()).ok()
}

/// Of a file or an empty folder. Returns the bytes that this freed.
fn delete(path: &Path) -> u64 {
    let bytes = allocated(path);
    fs::remove_file(path).or_else(|_| fs::remove_dir(path)).map_or(0, |()| bytes)
}

/// Punches about `bytes` out of a file in use, going on from `hand` as a clock does. Guests read it
/// without the daemon, so there is no telling which blocks they use. Returns the bytes freed.
fn thin_out(file: &StatePath, bytes: u64, hand: &mut u64) -> u64 {
    let Some(file) = file.open_writable().map(HostFile::new) else { return 0 };
    let has = || file.allocated().unwrap_or(0);
    let had = has();
    let mut has_wrapped = false;
    while had.saturating_sub(has()) < bytes {
        let next = file.next_data(*hand);
        if next == u64::MAX && !std::mem::replace(&mut has_wrapped, true) {
            *hand = 0;
        } else if next != u64::MAX && file.zero(next / PIECE * PIECE, PIECE).is_ok() {
            *hand = (next / PIECE + 1) * PIECE;
        } else {
            break;
        }
    }
    had.saturating_sub(has())
}
