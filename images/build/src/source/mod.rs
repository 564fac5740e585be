//! What can be published. Every kind of source becomes a [`Disk`], and none is ever changed.

mod disk;
mod ext4;
mod folder;
mod foreign;

use std::ops::Range;
use std::path::Path;

use rekindle_format::SecretKey;

pub(crate) use self::disk::Disk;
use self::folder::Folder;
use crate::{BuildError, Progress, PublishOptions};

pub(crate) enum Source {
    Disk(Box<Disk>),
    Folder(Folder),
}

impl Source {
    /// Refuses what it can at once, before a repository is touched.
    pub fn open(options: &PublishOptions, key: &SecretKey) -> Result<Self, BuildError> {
        let path = &options.source;
        let refuse = |why| BuildError::bad_source(path, why);
        if path.is_dir() {
            // A new file system has only zeros in its free blocks, so `zero_free` holds anyway.
            return Folder::survey(options, key).map(Self::Folder).map_err(refuse);
        }
        let disk = open_disk(path, options.zero_free)?;
        if options.size.is_some() {
            return Err(refuse("a disk image keeps its size; --size is for folders".to_owned()));
        }
        Ok(Self::Disk(Box::new(disk)))
    }

    /// May leave a file in `scratch`.
    pub fn into_disk(
        self,
        scratch: &Path,
        progress: &mut impl FnMut(Progress),
    ) -> Result<Disk, BuildError> {
        match self {
            Self::Disk(disk) => Ok(*disk),
            Self::Folder(folder) => {
                progress(Progress::MakingFileSystem);
                folder.make_disk(&scratch.join("disk.ext4"))
            }
        }
    }
}

/// The runs of blocks that publishing the raw disk at `path` reads. All others count as zeros.
pub fn data_blocks(path: &Path, zero_free: bool) -> Result<Vec<Range<u64>>, BuildError> {
    Ok(open_disk(path, zero_free)?.data_blocks().collect())
}

fn open_disk(path: &Path, zero_free: bool) -> Result<Disk, BuildError> {
    let mut disk = Disk::open(path)?;
    foreign::refuse(&disk).map_err(|why| BuildError::bad_source(path, why))?;
    if zero_free {
        let usage = ext4::Usage::read(&disk).map_err(|why| BuildError::bad_source(path, why))?;
        disk.restrict(|extent| usage.used_within(extent));
    }
    Ok(disk)
}
