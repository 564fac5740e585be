//! What the state folder holds, measured from its files, and the means to make it less.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rekindle_disk::{HostFile, Storage};

/// As deep as the daemon's own files lie.
const MAX_DEPTH: usize = 6;
/// Blocks are taken from a file in use in pieces of this size.
const PIECE: u64 = 128 << 10;

fn allocated(path: &Path) -> u64 {
    path.symlink_metadata().map_or(0, |found| found.blocks() * 512)
}

/// The files of one content in one trust domain, which are evicted together.
#[derive(Default)]
pub(crate) struct Entry {
    files: Vec<PathBuf>,
    pub(crate) bytes: u64,
    pub(crate) last_used: Option<SystemTime>,
}

impl Entry {
    pub(crate) fn of(files: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut entry = Self::default();
        files.into_iter().for_each(|path| entry.add(path));
        entry
    }

    /// `None` if it is in use. Otherwise nobody can start to use it while the result is held.
    pub(crate) fn lock(&self) -> Option<Vec<File>> {
        let trees = self.files.iter().filter(|path| has_extension(path, "tree"));
        trees
            .filter_map(|path| open(path, false))
            .map(|tree| tree.try_lock().ok().map(|()| tree))
            .collect()
    }

    /// The tree goes last: its lock is what keeps others out.
    pub(crate) fn delete(mut self, _lock: Vec<File>) -> u64 {
        self.files.sort_by_key(|path| has_extension(path, "tree"));
        self.files.iter().for_each(|path| drop(fs::remove_file(path)));
        self.bytes
    }

    fn add(&mut self, path: PathBuf) {
        self.bytes += allocated(&path);
        if has_extension(&path, "used") {
            self.last_used = modified(&path);
        }
        self.files.push(path);
    }
}

#[derive(Default)]
pub(super) struct Inventory {
    pub(super) total: u64,
    /// The most recently used comes first.
    entries: Vec<Entry>,
    /// Files of blocks that can lose any of them at any time.
    block_files: Vec<PathBuf>,
}

impl Inventory {
    pub(super) fn take(root: &Path) -> Self {
        let (mut inventory, mut entries) = (Self::default(), BTreeMap::<_, Entry>::new());
        let mut folders = vec![(root.to_owned(), 0)];
        while let Some((folder, depth)) = folders.pop() {
            inventory.total += allocated(&folder);
            let is_named = |name: &str| {
                depth == 3 && folder.ends_with(name) && folder.starts_with(root.join("domains"))
            };
            for child in fs::read_dir(&folder).into_iter().flatten().flatten() {
                let path = child.path();
                if child.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.extend((depth < MAX_DEPTH).then_some((path, depth + 1)));
                    continue;
                }
                inventory.total += allocated(&path);
                if is_named("disks") || is_named("holders") && has_extension(&path, "cache") {
                    inventory.block_files.push(path.clone());
                }
                if is_named("disks") || is_named("trees") {
                    let content = folder.with_file_name(path.file_prefix().unwrap_or_default());
                    entries.entry(content).or_default().add(path);
                }
            }
        }
        inventory.entries = entries.into_values().collect();
        inventory.entries.sort_by_key(|entry| std::cmp::Reverse(entry.last_used));
        inventory
    }

    pub(super) fn bytes_in_use(&self) -> u64 {
        let idle = self.entries.iter().filter(|entry| entry.lock().is_some());
        self.total.saturating_sub(idle.map(|entry| entry.bytes).sum())
    }

    /// Deletes the least recently used entry that nobody uses. Returns the bytes that it took.
    pub(super) fn evict_idle(&mut self) -> Option<u64> {
        loop {
            let entry = self.entries.pop()?;
            if let Some(lock) = entry.lock() {
                let freed = entry.delete(lock);
                self.total = self.total.saturating_sub(freed);
                return Some(freed);
            }
        }
    }

    /// Punches about `bytes` out of the files that were repaired longest ago, going on from `hand`.
    /// Guests read these files without the daemon, so there is no telling which blocks they use.
    pub(super) fn thin_out(&mut self, bytes: u64, hand: &mut u64) -> u64 {
        self.block_files.sort_by_cached_key(|path| modified(path));
        let mut freed = 0;
        for file in self.block_files.iter().filter_map(|path| open(path, true)).map(HostFile::new) {
            let has = || file.allocated().unwrap_or(0);
            let (had, mut has_wrapped) = (has(), false);
            while freed + had.saturating_sub(has()) < bytes {
                let next = file.next_data(*hand);
                if next == u64::MAX && !std::mem::replace(&mut has_wrapped, true) {
                    *hand = 0;
                } else if next != u64::MAX && file.zero(next / PIECE * PIECE, PIECE).is_ok() {
                    *hand = (next / PIECE + 1) * PIECE;
                } else {
                    break;
                }
            }
            freed += had.saturating_sub(has());
        }
        self.total = self.total.saturating_sub(freed);
        freed
    }
}

fn open(path: &Path, write: bool) -> Option<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).write(write).custom_flags(flags).open(path).ok()?;
    file.metadata().is_ok_and(|found| found.is_file()).then_some(file)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|found| found.modified()).ok()
}
