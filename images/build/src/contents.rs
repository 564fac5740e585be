//! What a release is to hold, for each kind of release.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rekindle_format::snapshot;
use rekindle_format::{Base, Boot, DISK_STREAM, PATCH_STREAM, Process};
use rekindle_repo::Repository;

use crate::key_finder::KeyFinder;
use crate::source::{Disk, FreeBlocks, Source};
use crate::watch::Watch;
use crate::{BuildError, Progress, PublishOptions, boot};

pub const PATCH_MAGIC: &[u8] = b"rekindle-patch";

#[derive(Default)]
pub(crate) struct Contents {
    /// The main one first.
    pub streams: Vec<(String, Arc<Disk>)>,
    pub base: Option<Base>,
    pub process: Option<Process>,
    pub boot: Option<Boot>,
    pub warnings: Vec<String>,
}

/// A source that has passed the checks that are quick.
pub(crate) enum Opened<'a> {
    Disk(Source<'a>, &'a PublishOptions),
    Ready(Box<Contents>),
}

impl<'a> Opened<'a> {
    /// Changes nothing in `repository`. Adds all that it will read to `watch`.
    pub fn new(
        options: &'a PublishOptions,
        repository: &Repository,
        watch: &mut Watch,
    ) -> Result<Self, BuildError> {
        let (path, head) = (&options.source, head(&options.source));
        let is_snapshot = options.memory.is_some()
            || head.starts_with(snapshot::MAGIC.as_bytes())
            || snapshot::is_firecrackers(&head);
        if !is_snapshot && !head.starts_with(PATCH_MAGIC) {
            options.boot.files().for_each(|file| watch.add_file(file));
            return Ok(Self::Disk(Source::open(options, watch)?, options));
        }
        let must_zero = options.free_blocks == FreeBlocks::MustZero;
        if options.boot.names_any() || must_zero || options.size.is_some() {
            let why =
                "--kernel, --initrd, --cmdline, --attestable, --size and --zero-free are for disks";
            return Err(BuildError::bad_source(path, why));
        }
        watch.add_file(path);
        Ok(Self::Ready(Box::new(match is_snapshot {
            true => crate::snapshot::open(options, repository, watch)?,
            false => Contents {
                streams: vec![(PATCH_STREAM.to_owned(), Disk::open(path)?.into())],
                ..Contents::default()
            },
        })))
    }

    /// Its files in `scratch` have no name.
    pub fn into_contents(
        self,
        scratch: &Path,
        key: &KeyFinder,
        progress: &mut impl FnMut(Progress),
    ) -> Result<Contents, BuildError> {
        let (source, options) = match self {
            Self::Disk(source, options) => (source, options),
            Self::Ready(contents) => return Ok(*contents),
        };
        let (disk, process) = source.into_disk(scratch, key, progress)?;
        let disk = Arc::new(disk);
        let boot::Planned { boot, streams: others, warnings } =
            boot::plan(&options.boot, &disk, scratch)?;
        let mut streams = vec![(DISK_STREAM.to_owned(), disk)];
        streams.extend(others.into_iter().map(|(name, stream)| (name.to_owned(), stream.into())));
        Ok(Contents { streams, base: None, process, boot, warnings })
    }
}

/// Empty for anything but a file that can be read. Opening the source as a disk says why not.
fn head(path: &Path) -> Vec<u8> {
    let mut head = Vec::new();
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(32).read_to_end(&mut head));
    }
    head
}
