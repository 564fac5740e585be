//! The lock on an image in a folder. It is the kernel's, and dies with its owner.
//!
//! The owner has `NAME/.unfinished` for its files, and the next one drops what it finds there. An
//! image that holds nothing goes away with its lock. A stopped owner may go on at any moment, so
//! its lock is never taken from it: a waiter gives up, and names it.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rekindle_format::{ImageName, layout};

use super::folder::{UNFINISHED, create_folder, if_present, sync};
use super::heartbeat::Heartbeat;
use super::lock_wait::{LockWait, owner_note};
use super::{Folder, Lock, LockingStore, Store};
use crate::error::{RepositoryError as Error, Result};
use crate::{PackWriter, staging};

const OWNER_NOTE: &str = "holder";
const POLL: Duration = Duration::from_millis(20);
const BEAT_EVERY: Duration = Duration::from_secs(1);
/// Long enough for a beat that waits behind a busy disk.
const STALLED_AFTER: Duration = Duration::from_secs(30);

struct FileLock {
    folder: PathBuf,
    unfinished: PathBuf,
    path: PathBuf,
    /// Whether a writer made the folder. One that the user has made stays.
    owns_folder: bool,
    heartbeat: Option<Heartbeat>,
    _file: File,
}

impl LockingStore for Folder {
    fn lock(&self, name: &ImageName, wait: &mut LockWait) -> Result<Box<dyn Lock>> {
        let folder = self.0.join(name.as_str());
        let path = self.0.join(layout::lock(name));
        let owns_folder = !folder.exists() || path.exists();
        let file = loop {
            if let Some(file) = try_lock(&folder, &path)? {
                break file;
            }
            let note = self.read(&format!("{name}/{UNFINISHED}/{OWNER_NOTE}")).ok().flatten();
            if wait.observe(note.as_deref()) >= STALLED_AFTER {
                return Err(wait.refusal(format!(
                    "has given no sign of life for {STALLED_AFTER:?} while it holds {path:?}; \
                     resume it (kill -CONT) or end it"
                )));
            }
            wait.keep_waiting()?;
            thread::sleep(POLL);
        };
        // The last writer may have died between a change and its sync.
        for folder in [layout::packs(name), layout::releases(name), layout::channels(name)] {
            let folder = self.0.join(folder);
            if_present(sync(&folder)).map_err(Error::io("sync", &folder))?;
        }
        let unfinished = folder.join(UNFINISHED);
        let heartbeat = if_present(fs::remove_dir_all(&unfinished))
            .and_then(|_| fs::create_dir(&unfinished))
            .and_then(|()| start_heartbeat(&unfinished.join(OWNER_NOTE)))
            .map_err(Error::io("create", &unfinished))?;
        let heartbeat = Some(heartbeat);
        Ok(Box::new(FileLock { folder, unfinished, path, owns_folder, heartbeat, _file: file }))
    }
}

impl FileLock {
    fn clean_up(&self) -> io::Result<()> {
        fs::remove_dir_all(&self.unfinished)?;
        let rest = fs::read_dir(&self.folder)?.map(|entry| entry.map(|entry| entry.path()));
        let mut rest = rest.collect::<io::Result<Vec<_>>>()?;
        rest.retain(|path| *path != self.path);
        let is_empty_part = |path: &PathBuf| {
            ["packs", "releases"].iter().any(|part| path.ends_with(part))
                && fs::read_dir(path).is_ok_and(|mut files| files.next().is_none())
        };
        if rest.iter().all(is_empty_part) {
            rest.iter().try_for_each(fs::remove_dir)?;
            fs::remove_file(&self.path)?;
            if self.owns_folder {
                fs::remove_dir(&self.folder)?;
            }
        }
        Ok(())
    }
}

/// `None` if another writer has the lock, or has just removed its file.
fn try_lock(folder: &Path, path: &Path) -> Result<Option<File>> {
    create_folder(folder).map_err(Error::io("create", folder))?;
    let file = match File::options().create(true).append(true).open(path) {
        Err(why) if why.kind() == ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
        file => file.map_err(Error::io("create", path))?,
    };
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(cause)) => return Err(Error::io("lock", path)(cause)),
    }
    let locked = file.metadata().map_err(Error::io("lock", path))?;
    let named = if_present(path.metadata()).map_err(Error::io("lock", path))?;
    Ok(named.is_some_and(|named| named.ino() == locked.ino()).then_some(file))
}

fn start_heartbeat(path: &Path) -> io::Result<Heartbeat> {
    let file = File::create(path)?;
    let owner = fastrand::u128(..);
    let mut count = 0;
    file.write_all_at(&owner_note(owner, count), 0)?;
    Heartbeat::start(BEAT_EVERY, move || {
        count += 1;
        // Only waiters need it.
        let _ = file.write_all_at(&owner_note(owner, count), 0);
    })
}

impl Lock for FileLock {
    fn scratch(&self) -> &Path {
        &self.unfinished
    }

    fn start_pack(&self) -> Result<PackWriter> {
        let (file, name) = staging::temporary(&self.unfinished)?.into_parts();
        PackWriter::new(file, Some(name), &self.unfinished)
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        self.heartbeat = None;
        // If this fails, the next writer does it.
        let _ = self.clean_up();
    }
}
