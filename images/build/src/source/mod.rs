//! What can be published. Every kind of source becomes a [`Disk`], and none is ever changed.

mod disk;
mod ext4;
mod folder;
mod foreign;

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
        let mut disk = Disk::open(path)?;
        if options.size.is_some() {
            return Err(refuse("a disk image keeps its size; --size is for folders".to_owned()));
        }
        foreign::refuse(&disk).map_err(refuse)?;
        if options.zero_free {
            let usage = ext4::Usage::read(&disk).map_err(|why| refuse(why.to_string()))?;
            disk.restrict(|extent| usage.used_within(extent));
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
