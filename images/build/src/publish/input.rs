//! Tells a disk from a snapshot and a patch, and gathers the contents of each.

use std::path::Path;
use std::sync::Arc;

use rekindle_format::snapshot;
use rekindle_format::{DISK_STREAM, PATCH_STREAM};
use rekindle_repo::Repository;

use super::contents::Contents;
use super::derived::Overlaid;
use crate::files::read_head;
use crate::signing::KeyFinder;
use crate::source::{ChangeDetector, Disk, DiskSource, Unpacked};
use crate::{BuildError, FreeBlocks, Progress, PublishOptions, boot};

pub const PATCH_MAGIC: &[u8] = b"rekindle-patch";

/// A source that has passed the checks that are quick.
pub(super) enum Input<'a> {
    Disk(DiskSource<'a>, &'a PublishOptions),
    Overlay(Box<Overlaid>, &'a PublishOptions),
    Ready(Box<Contents>),
}

impl<'a> Input<'a> {
    /// Changes nothing in `repository`. Adds all that it will read to `changes`.
    pub fn new(
        options: &'a PublishOptions,
        repository: &Repository,
        changes: &mut ChangeDetector,
    ) -> Result<Self, BuildError> {
        let path = &options.source;
        // If it cannot be read, opening it as a disk says why not.
        let head = path.is_file().then(|| read_head(path, 32).ok()).flatten().unwrap_or_default();
        let is_snapshot = options.memory.is_some()
            || head.starts_with(snapshot::MAGIC.as_bytes())
            || snapshot::is_firecrackers(&head);
        super::secrecy::check_source(options, options.memory.as_ref().map(|_| "a snapshot"))?;
        if !is_snapshot && !head.starts_with(PATCH_MAGIC) {
            options.boot.files().for_each(|file| changes.add_file(file));
            return Ok(Self::Disk(DiskSource::open(options, changes)?, options));
        }
        let must_zero = options.free_blocks == FreeBlocks::MustZero;
        if options.boot.names_any() || must_zero || options.size.is_some() {
            let why =
                "--kernel, --initrd, --cmdline, --attestable, --size and --zero-free are for disks";
            return Err(BuildError::bad_source(path, why));
        }
        changes.add_file(path);
        Ok(Self::Ready(Box::new(match is_snapshot {
            true => super::snapshot::open(options, repository, changes)?,
            false => Contents {
                streams: vec![(PATCH_STREAM.to_owned(), Disk::open(path)?.into())],
                ..Contents::default()
            },
        })))
    }

    /// Its files in `scratch` have no name.
    pub fn into_contents(
        self,
        repository: &Repository,
        scratch: &Path,
        key: &KeyFinder,
        progress: &mut impl FnMut(Progress),
    ) -> Result<Contents, BuildError> {
        let (source, options) = match self {
            Self::Disk(source, options) => (source, options),
            Self::Overlay(it, options) => return it.into_contents(options, repository, scratch),
            Self::Ready(contents) => return Ok(*contents),
        };
        let Unpacked { disk, process, mut warnings } = source.into_disk(scratch, key, progress)?;
        let disk = Arc::new(disk);
        let boot::BootPlan { boot, streams: others, warnings: of_boot } =
            boot::plan(&options.boot, &disk, scratch)?;
        warnings.extend(of_boot);
        let mut streams = vec![(DISK_STREAM.to_owned(), disk)];
        streams.extend(others.into_iter().map(|(name, stream)| (name.to_owned(), stream.into())));
        Ok(Contents { streams, process, boot, warnings, ..Contents::default() })
    }
}
