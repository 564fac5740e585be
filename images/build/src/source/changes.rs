//! Notices a source that changes while it is published, and so would be signed in a state that it
//! never had. Add each path before it is read, and check before anything is signed.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use rustix::fs::{major, minor};
use rustix::time::{ClockId, clock_gettime};

use crate::BuildError;

/// The longest tick of the clock by which Linux stamps files.
const TICK: Duration = Duration::from_millis(10);
/// Of a block device's `stat` file: the sectors written, and those discarded.
const SECTOR_COUNTERS: [usize; 2] = [6, 13];

#[derive(PartialEq, Eq)]
enum FileStamp {
    /// Unlike the time of modification, that of change cannot be set back.
    File { size: u64, modified: (i64, i64), changed: (i64, i64) },
    /// The times of a device's node say nothing of its content.
    Device { counters: [Option<u64>; 2] },
}

#[derive(Default)]
pub(crate) struct ChangeDetector {
    files: Vec<(PathBuf, FileStamp)>,
    folders: Vec<PathBuf>,
    /// By the hash of the path, since a folder may hold millions.
    entries: HashMap<u64, FileStamp>,
    hasher: RandomState,
}

impl ChangeDetector {
    /// Ignores all but a file or a block device. Whoever opens the path says what is wrong with it.
    pub fn add_file(&mut self, path: &Path) {
        if let Some(stamp) = FileStamp::of_source(path) {
            stamp.settle();
            self.files.push((path.to_owned(), stamp));
        }
    }

    pub fn add_folder(&mut self, folder: &Path) -> io::Result<()> {
        walk(folder, |path, stamp| {
            stamp.settle();
            self.entries.insert(self.hasher.hash_one(path), stamp);
        })?;
        self.folders.push(folder.to_owned());
        Ok(())
    }

    pub fn check(&self) -> Result<(), BuildError> {
        for (path, stamp) in &self.files {
            if FileStamp::of_source(path).as_ref() != Some(stamp) {
                return Err(BuildError::changed(path));
            }
        }
        for folder in &self.folders {
            // The last one found, since a new file changes its folder too.
            let mut changed = None;
            let walked = walk(folder, |path, stamp| {
                if self.entries.get(&self.hasher.hash_one(path)) != Some(&stamp) {
                    changed = Some(path.to_owned());
                }
            });
            if changed.is_some() || walked.is_err() {
                return Err(BuildError::changed(changed.as_ref().unwrap_or(folder)));
            }
        }
        Ok(())
    }
}

impl FileStamp {
    fn of(metadata: &Metadata) -> Self {
        Self::File {
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    fn of_source(path: &Path) -> Option<Self> {
        path.metadata().ok().filter(|it| it.is_file() || it.file_type().is_block_device())?;
        // A write to a mapped page that is dirty already leaves no trace, and a device counts a
        // write only when it leaves the cache.
        let _ = File::open(path).and_then(|file| file.sync_data());
        let metadata = path.metadata().ok()?;
        if metadata.is_file() {
            return Some(Self::of(&metadata));
        }
        let device = metadata.rdev();
        let stat =
            fs::read_to_string(format!("/sys/dev/block/{}:{}/stat", major(device), minor(device)));
        let counter = |index| stat.as_ref().ok()?.split_whitespace().nth(index)?.parse().ok();
        Some(Self::Device { counters: SECTOR_COUNTERS.map(counter) })
    }

    /// Lets the tick of the last change pass, since another in the same tick would not show.
    fn settle(&self) {
        let Self::File { changed, .. } = *self else { return };
        let now = clock_gettime(ClockId::RealtimeCoarse);
        // A time far ahead is another clock's.
        if (now.tv_sec, now.tv_nsec) <= changed && changed < (now.tv_sec + 1, now.tv_nsec) {
            for _ in 0..2 * TICK.as_millis() {
                thread::sleep(Duration::from_millis(1));
                let now = clock_gettime(ClockId::RealtimeCoarse);
                if (now.tv_sec, now.tv_nsec) > changed {
                    break;
                }
            }
        }
    }
}

/// Visits `root` and all that is below it, each folder before what it holds.
fn walk(root: &Path, mut visit: impl FnMut(&Path, FileStamp)) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let about = |why| io::Error::other(format!("{path:?}: {why}"));
        let metadata = path.symlink_metadata().map_err(about)?;
        visit(&path, FileStamp::of(&metadata));
        if metadata.is_dir() {
            for entry in fs::read_dir(&path).map_err(about)? {
                pending.push(entry.map_err(about)?.path());
            }
        }
    }
    Ok(())
}
