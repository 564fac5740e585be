//! What a repository needs from the place that keeps its files. Every call blocks.
//!
//! A reader finds a file whole or not at all, and a change is durable when its call returns.

mod file_lock;
mod folder;
mod heartbeat;
mod lease;
mod lock_wait;
mod remote;

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;

use rekindle_format::{Digest, ImageName, Pack};

pub(crate) use self::folder::Folder;
pub(crate) use self::lock_wait::LockWait;
pub(crate) use self::remote::Remote;
use crate::error::Result;
use crate::{PackWriter, StagedPack};

pub(crate) trait Store: Display + Send + Sync {
    fn read(&self, path: &str) -> Result<Option<Vec<u8>>>;

    /// May return fewer bytes, but only if the file ends.
    fn read_range(&self, path: &str, range: Range<u64>) -> Result<Vec<u8>>;

    fn size(&self, path: &str) -> Result<Option<u64>>;

    /// All the names in `folder`, which is empty for the root.
    fn list(&self, folder: &str) -> Result<Vec<String>>;

    /// Writes `new` if the file holds `old`, or is absent and `old` is `None`. Returns whether it
    /// now holds `new`. `packs` are those that `new` names.
    fn swap(&self, path: &str, old: Option<&[u8]>, new: &[u8], packs: &[Pack]) -> Result<bool>;

    /// Leaves an equal pack untouched.
    fn put_pack(&self, path: &str, staged: StagedPack) -> Result<()>;

    /// For a pack that is known to be damaged. A registry may keep what it has all the same.
    fn replace_pack(&self, path: &str, staged: StagedPack) -> Result<()> {
        self.put_pack(path, staged)
    }

    /// A file that is absent is no error.
    fn delete(&self, path: &str) -> Result<()>;

    /// Whether packs that no release names are the server's to delete.
    fn collects_packs(&self) -> bool;

    /// Whether reading a whole pack costs little.
    fn is_local(&self) -> bool {
        false
    }

    /// Asks a registry to show the pack at `from` at `path` too. It may decline, and say nothing.
    fn mount_pack(&self, _path: &str, _from: &str) -> Result<()> {
        Ok(())
    }
}

/// A store whose writers take turns.
pub(crate) trait LockingStore: Store {
    fn lock(&self, name: &ImageName, wait: &mut LockWait) -> Result<Box<dyn Lock>>;
}

/// The right to change one image. The defaults are for a lock that cannot be lost.
pub(crate) trait Lock: Send + Sync {
    /// A folder with room for large nameless files.
    fn scratch(&self) -> &Path;

    fn start_pack(&self) -> Result<PackWriter>;

    /// Fails unless the lock will hold for long enough to make one change.
    fn confirm(&self) -> Result<()> {
        Ok(())
    }

    /// See [`crate::ImageWriter::reserve`].
    fn reserve(&self, _version: u64, _release: Digest) -> Result<bool> {
        Ok(true)
    }

    /// Gives up the lock of an image that holds nothing, and leaves no trace of it.
    fn remove(self: Box<Self>) {}
}
