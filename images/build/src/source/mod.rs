//! What can be published. Every kind of source becomes a [`Disk`], and none is ever changed.
//!
//! A source's kind is told from its content, never from its own name.

mod bundle;
mod changes;
mod disk;
mod extents;
mod folder;
mod foreign;
mod format;
mod free;
mod layered;
mod partitions;
mod pipe;
mod registry;
mod sparse_file;
mod stored;
mod unwrap;
mod virtual_disk;

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};

use rekindle_format::{Geometry, Process};

pub(crate) use self::changes::ChangeDetector;
pub(crate) use self::disk::Disk;
use self::folder::Folder;
use self::format::Format;
pub use self::layered::Changes;
pub(crate) use self::layered::Layered;
pub(crate) use self::stored::{Frames, StoredStream};
use self::unwrap::{Content, Unwrapper};
use crate::container::tar::cut_short;
use crate::container::{Image, add_root};
use crate::ext4::Tree;
use crate::files::temporary;
use crate::signing::KeyFinder;
use crate::{BuildError, FreeBlocks, Progress, PublishOptions};

/// Where a write that fails leaves a file: at the end of a page, or of one of tar's records.
const WRITE_UNITS: [u64; 2] = [4096, 10240];

pub(crate) struct DiskSource<'a> {
    options: &'a PublishOptions,
    kind: Kind,
    /// What follows the path's colon.
    tag: Option<String>,
}

enum Kind {
    Disk(Box<Disk>),
    /// An archive, a compressed file or a hypervisor's image.
    Wrapped(File),
    Pipe(File),
    Files(Files),
}

/// What becomes an ext4 file system.
enum Files {
    Folder(Folder),
    Tar { file: File, is_from_pipe: bool },
    Container(Box<Image>),
}

/// A source as a disk.
pub(crate) struct Unpacked {
    pub disk: Disk,
    /// What a container image says to run.
    pub process: Option<Process>,
    pub warnings: Vec<String>,
}

impl<'a> DiskSource<'a> {
    /// Refuses what it can at once, before a repository is touched.
    pub fn open(
        options: &'a PublishOptions,
        changes: &mut ChangeDetector,
    ) -> Result<Self, BuildError> {
        let refuse = |why: io::Error| BuildError::bad_source(&options.source, why);
        if let Some(size) = options.size {
            Geometry::new(size).map_err(|why| refuse(io::Error::other(why)))?;
        }
        let (path, tag) = split_tag(&options.source);
        let kind = match open_unless_file(options, &path, tag, changes).map_err(refuse)? {
            Some(kind) => kind,
            None => {
                changes.add_file(&path);
                let file = Disk::open_file(&path)?;
                match Format::of_file(&file).map_err(refuse)? {
                    Format::Raw => {
                        untagged(tag).map_err(refuse)?;
                        Kind::Disk(raw_disk(file, options)?.into())
                    }
                    Format::Foreign(foreign) => return Err(refuse(foreign.refusal(Some(&path)))),
                    _ => Kind::Wrapped(file),
                }
            }
        };
        Ok(Self { options, kind, tag: tag.map(str::to_owned) })
    }

    /// Its files in `scratch` have no name.
    pub fn into_disk(
        self,
        scratch: &Path,
        key: &KeyFinder,
        progress: &mut impl FnMut(Progress),
    ) -> Result<Unpacked, BuildError> {
        let Self { options, kind, tag } = self;
        let refuse = |why: io::Error| BuildError::bad_source(&options.source, why);
        let mut warnings = Vec::new();
        let is_from_pipe = matches!(kind, Kind::Pipe(_));
        let files = match kind {
            Kind::Disk(disk) => return Ok(Unpacked { disk: *disk, process: None, warnings }),
            Kind::Files(files) => files,
            Kind::Wrapped(file) | Kind::Pipe(file) => {
                progress(Progress::Unpacking);
                let mut unwrapper = Unwrapper { scratch, tag, warnings: &mut warnings };
                let file = if is_from_pipe { unwrapper.spool(file) } else { Ok(file) };
                let content = file.and_then(|file| unwrapper.unwrap(file)).map_err(refuse)?;
                untagged(unwrapper.tag.as_deref()).map_err(refuse)?;
                match content {
                    Content::Raw(file) => {
                        let disk = raw_disk(file, options)?;
                        return Ok(Unpacked { disk, process: None, warnings });
                    }
                    Content::RootTar(file) => Files::Tar { file, is_from_pipe },
                    Content::Container(image) => Files::Container(image),
                }
            }
        };
        // A new file system has only zeros in its free blocks.
        progress(Progress::MakingFileSystem);
        let mut tree = Tree::new(temporary(scratch).map_err(refuse)?);
        let process = files.add_to(&mut tree, key, &mut warnings).map_err(refuse)?;
        let made = temporary(scratch).map_err(refuse)?;
        write_ext4(tree, &made, options.size).map_err(refuse)?;
        Ok(Unpacked { disk: Disk::of_file(made, &options.source)?, process, warnings })
    }
}

impl Files {
    fn add_to(
        self,
        tree: &mut Tree,
        key: &KeyFinder,
        warnings: &mut Vec<String>,
    ) -> io::Result<Option<Process>> {
        match self {
            Self::Folder(folder) => folder.add_to(tree, key).map(|()| None),
            Self::Container(image) => image.unpack(tree).map(|()| Some(image.process().clone())),
            Self::Tar { mut file, is_from_pipe } => {
                file.rewind()?;
                if !add_root(tree, BufReader::new(&file))? {
                    // Some writers leave the mark out, so its lack counts only where a cut is likely.
                    let length = file.stream_position()?;
                    let is_at_a_write = WRITE_UNITS.iter().any(|unit| length.is_multiple_of(*unit));
                    if is_from_pipe || is_at_a_write || !length.is_multiple_of(512) {
                        return Err(cut_short());
                    }
                    warnings.push("the archive has no end mark; check that it is whole".into());
                }
                Ok(None)
            }
        }
    }
}

/// An image in a registry, a folder or a pipe.
fn open_unless_file(
    options: &PublishOptions,
    path: &Path,
    tag: Option<&str>,
    changes: &mut ChangeDetector,
) -> io::Result<Option<Kind>> {
    if let Some(image) = registry::open(options)? {
        return Ok(Some(Kind::Files(Files::Container(image.into()))));
    }
    if let Some(pipe) = pipe::open(path, changes)? {
        return Ok(Some(Kind::Pipe(pipe)));
    }
    if path.is_dir() {
        return Ok(Some(Kind::Files(match Image::in_folder(path, tag)? {
            Some(image) => Files::Container(image.into()),
            None => Files::Folder(untagged(tag).and_then(|()| Folder::open(options, changes))?),
        })));
    }
    if !path.exists() && path.to_string_lossy().contains(':') {
        let why = "there is no such file; an image in a registry is docker://HOST/NAME:TAG";
        return Err(io::Error::other(why));
    }
    Ok(None)
}

/// `PATH:TAG`, unless a file has that whole name. Both may hold colons.
fn split_tag(source: &Path) -> (PathBuf, Option<&str>) {
    let text = source.to_str().filter(|_| !source.exists()).unwrap_or_default();
    let mut splits =
        text.rmatch_indices(':').map(|(at, _)| (Path::new(&text[..at]), &text[at + 1..]));
    match splits.find(|(path, _)| path.exists()) {
        Some((path, tag)) => (path.to_owned(), Some(tag)),
        None => (source.to_owned(), None),
    }
}

fn untagged(tag: Option<&str>) -> io::Result<()> {
    tag.map_or(Ok(()), |tag| {
        Err(io::Error::other(format!("it is not a container image, so leave out the tag {tag:?}")))
    })
}

fn write_ext4(tree: Tree, disk: &File, size: Option<u64>) -> io::Result<()> {
    let ample = tree.ample_size();
    tree.write(disk, size.unwrap_or(ample)).map_err(|why| match why {
        crate::ext4::Error::NoRoom => {
            io::Error::other(format!("{why}; --size {}M has room", ample >> 20))
        }
        _ => io::Error::other(why),
    })
}

/// The runs of blocks that publishing the raw disk at `path` reads. All others count as zeros.
pub fn data_blocks(path: &Path, free_blocks: FreeBlocks) -> Result<Vec<Range<u64>>, BuildError> {
    Ok(prepare(Disk::open(path)?, free_blocks)?.data_blocks().collect())
}

/// The raw disk that `file` is or holds, if any, as a nameless file in `scratch`.
pub fn unpack_disk(file: File, scratch: &Path) -> io::Result<Option<File>> {
    match (Unwrapper { scratch, tag: None, warnings: &mut Vec::new() }).unwrap(file)? {
        Content::Raw(disk) => Ok(Some(disk)),
        Content::RootTar(_) | Content::Container(_) => Ok(None),
    }
}

/// For a source that is a raw disk, or has been unpacked to one.
fn raw_disk(file: File, options: &PublishOptions) -> Result<Disk, BuildError> {
    if options.size.is_some() {
        let why = "a disk image keeps its size; --size is for folders, tars and container images";
        return Err(BuildError::bad_source(&options.source, why));
    }
    prepare(Disk::of_file(file, &options.source)?, options.free_blocks)
}

pub(crate) fn prepare(mut disk: Disk, free_blocks: FreeBlocks) -> Result<Disk, BuildError> {
    partitions::refuse_if_cut_short(&disk)
        .and_then(|()| free::apply(free_blocks, &mut disk))
        .map_err(|why| BuildError::bad_source(disk.path(), why))?;
    Ok(disk)
}
