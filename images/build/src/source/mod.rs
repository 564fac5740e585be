//! What can be published. Every kind of source becomes a [`Disk`], and none is ever changed.
//!
//! A source's kind is told from its content, never from its name.

mod changes;
mod compressed;
mod disk;
mod extents;
mod folder;
mod foreign;
mod free;
mod registry;

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};

use rekindle_format::{Geometry, Process};

pub(crate) use self::changes::ChangeDetector;
pub(crate) use self::disk::Disk;
use self::folder::Folder;
use crate::compression::{Compression, decompress};
use crate::container::{Image, add_root, is_tar};
use crate::ext4::Tree;
use crate::files::{head, temporary};
use crate::signing::KeyFinder;
use crate::{BuildError, FreeBlocks, Progress, PublishOptions};

/// Enough to recognize any format by.
const HEAD_BYTES: u64 = 512;

pub(crate) struct DiskSource<'a> {
    options: &'a PublishOptions,
    kind: Kind,
}

enum Kind {
    Disk(Box<Disk>),
    CompressedDisk(File),
    /// With the tag that was asked for.
    CompressedTar(File, Option<String>),
    Files(Files),
}

/// What becomes an ext4 file system.
enum Files {
    Folder(Folder),
    Tar(File),
    Container(Image),
}

impl<'a> DiskSource<'a> {
    /// Refuses what it can at once, before a repository is touched.
    pub fn open(
        options: &'a PublishOptions,
        changes: &mut ChangeDetector,
    ) -> Result<Self, BuildError> {
        let refuse = |why: io::Error| BuildError::bad_source(&options.source, why);
        let kind = match recognize(options, changes).map_err(refuse)? {
            Some(kind) => kind,
            None => {
                Kind::Disk(Box::new(prepare(Disk::open(&options.source)?, options.free_blocks)?))
            }
        };
        match (&kind, options.size) {
            (Kind::Disk(_) | Kind::CompressedDisk(_), Some(_)) => Err(refuse(io::Error::other(
                "a disk image keeps its size; --size is for folders, tars and container images",
            ))),
            (_, Some(size)) => {
                Geometry::new(size).map_err(|why| refuse(io::Error::other(why)))?;
                Ok(Self { options, kind })
            }
            _ => Ok(Self { options, kind }),
        }
    }

    /// Also returns what a container image says to run. Its files in `scratch` have no name.
    pub fn into_disk(
        self,
        scratch: &Path,
        key: &KeyFinder,
        progress: &mut impl FnMut(Progress),
    ) -> Result<(Disk, Option<Process>), BuildError> {
        let Self { options, kind } = self;
        let refuse = |why: io::Error| BuildError::bad_source(&options.source, why);
        let files = match kind {
            Kind::Disk(disk) => return Ok((*disk, None)),
            Kind::CompressedDisk(file) => {
                progress(Progress::Unpacking);
                let raw = temporary(scratch).map_err(refuse)?;
                compressed::unpack(file, &raw).map_err(refuse)?;
                let disk = Disk::of_file(raw, &options.source)?;
                return Ok((prepare(disk, options.free_blocks)?, None));
            }
            Kind::CompressedTar(file, tag) => {
                progress(Progress::Unpacking);
                let tar = temporary(scratch).map_err(refuse)?;
                compressed::unpack(file, &tar).map_err(refuse)?;
                Files::in_tar(tar, tag.as_deref()).map_err(refuse)?
            }
            Kind::Files(files) => files,
        };
        // A new file system has only zeros in its free blocks.
        progress(Progress::MakingFileSystem);
        let mut tree = Tree::new(temporary(scratch).map_err(refuse)?);
        let process = files.add_to(&mut tree, key).map_err(refuse)?;
        let made = temporary(scratch).map_err(refuse)?;
        write_ext4(tree, &made, options.size).map_err(refuse)?;
        Ok((Disk::of_file(made, &options.source)?, process))
    }
}

impl Files {
    fn in_tar(tar: File, tag: Option<&str>) -> io::Result<Self> {
        match Image::in_archive(tar.try_clone()?, tag)? {
            Some(image) => Ok(Self::Container(image)),
            None => untagged(tag).map(|()| Self::Tar(tar)),
        }
    }

    fn add_to(self, tree: &mut Tree, key: &KeyFinder) -> io::Result<Option<Process>> {
        match self {
            Self::Folder(folder) => folder.add_to(tree, key).map(|()| None),
            Self::Tar(mut tar) => {
                tar.rewind()?;
                add_root(tree, BufReader::new(tar)).map(|()| None)
            }
            Self::Container(image) => image.unpack(tree).map(|()| Some(image.process().clone())),
        }
    }
}

/// `None` is anything that can only be a raw disk.
fn recognize(options: &PublishOptions, changes: &mut ChangeDetector) -> io::Result<Option<Kind>> {
    if let Some(image) = registry::open(options)? {
        return Ok(Some(Kind::Files(Files::Container(image))));
    }
    let (path, tag) = split_tag(&options.source);
    if path.is_dir() {
        return Ok(Some(Kind::Files(match Image::in_folder(&path, tag)? {
            Some(image) => Files::Container(image),
            None => Files::Folder(untagged(tag).and_then(|()| Folder::open(options, changes))?),
        })));
    }
    if !path.exists() && path.to_string_lossy().contains(':') {
        let why = "there is no such file; an image in a registry is docker://HOST/NAME:TAG";
        return Err(io::Error::other(why));
    }
    changes.add_file(&path);
    if !path.is_file() {
        return Ok(None);
    }
    let mut file = File::open(&path)?;
    let compression = Compression::of(&head(&file, HEAD_BYTES)?);
    file.rewind()?;
    let content = decompress(&file).and_then(|data| head(data, HEAD_BYTES));
    let content = content.map_err(compressed::damaged)?;
    file.rewind()?;
    Ok(match (compression, is_tar(&content)) {
        (None, true) => Some(Kind::Files(Files::in_tar(file, tag)?)),
        (Some(_), true) => Some(Kind::CompressedTar(file, tag.map(str::to_owned))),
        (_, false) => {
            untagged(tag)?;
            foreign::refuse(&content, &path, compression)?;
            compression.map(|_| Kind::CompressedDisk(file))
        }
    })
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

/// For a source that is a raw disk, or has been unpacked to one.
fn prepare(mut disk: Disk, free_blocks: FreeBlocks) -> Result<Disk, BuildError> {
    // A block device may hold a qcow2 file too.
    let mut head = [0; HEAD_BYTES as usize];
    disk.read_bytes(0, &mut head)
        .and_then(|()| foreign::refuse(&head, disk.path(), None))
        .and_then(|()| free::apply(free_blocks, &mut disk))
        .map_err(|why| BuildError::bad_source(disk.path(), why))?;
    Ok(disk)
}
