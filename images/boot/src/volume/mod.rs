//! One file system on a disk: ext4, XFS, btrfs or FAT.
//!
//! Links are followed here, within limits, so each reader is given only paths without any.

mod btrfs;
mod ext4;
mod fat;
mod reader;
mod xfs;

use alloc::boxed::Box;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::cell::RefCell;

use self::btrfs::Btrfs;
use self::ext4::Ext4;
pub use self::ext4::FileVisitor;
use self::fat::Fat;
use self::reader::{
    ALLOWANCE_PER_FILE_BYTE, FileSystem, FileType, LOOPS, Metadata, NOT_FOUND, Reader,
};
use self::xfs::Xfs;
use crate::{Disk, Error, FileSystemType, Partition, Superblock, partitions};

/// Linux's limits on links.
const MAX_LINKS: usize = 40;
const MAX_LINK_BYTES: u64 = 4096;
/// Names looked up for one path, with those in its links.
const MAX_STEPS: usize = 256;

/// Where a file system is.
pub(crate) struct Place {
    /// `None` if it fills the disk.
    pub partition: Option<Partition>,
    pub kind: FileSystemType,
}

impl Place {
    /// Any but ext4 may share the first sector with a partition table, which then counts.
    pub fn all(disk: &dyn Disk) -> Result<Vec<Self>, Error> {
        let at = |partition: Option<Partition>| {
            let found = Superblock::read(disk, partition.as_ref().map_or(0, |it| it.offset))?;
            Some(Self { partition, kind: found.kind })
        };
        let whole = at(None);
        let mut places = Vec::new();
        if whole.as_ref().is_none_or(|whole| whole.kind != FileSystemType::Ext4) {
            places.extend(partitions::list(disk)?.into_iter().filter_map(|found| at(Some(found))));
        }
        Ok(if places.is_empty() { Vec::from_iter(whole) } else { places })
    }

    pub fn open(&self, disk: &Rc<dyn Disk>) -> Result<Volume, Error> {
        Volume::at(disk.clone(), self.offset())
    }

    fn offset(&self) -> u64 {
        self.partition.as_ref().map_or(0, |partition| partition.offset)
    }
}

pub struct Volume {
    files: RefCell<Box<dyn FileSystem>>,
    reader: Reader,
}

impl Volume {
    /// Without a `partition`, the file system starts where the disk does.
    pub fn open(disk: Rc<dyn Disk>, partition: Option<u32>) -> Result<Self, Error> {
        let offset = offset_of(&*disk, partition)?;
        Self::at(disk, offset)
    }

    /// The same for the recovery VM, which has no room for the other readers.
    pub fn open_ext4(disk: Rc<dyn Disk>, partition: Option<u32>) -> Result<Self, Error> {
        let offset = offset_of(&*disk, partition)?;
        Self::new(Reader::new(disk, offset), Ext4::open)
    }

    fn at(disk: Rc<dyn Disk>, offset: u64) -> Result<Self, Error> {
        let found = Superblock::read(&*disk, offset);
        let size = found.and_then(|found| found.size).unwrap_or_default();
        let reader = Reader::new(disk, offset);
        match found.map(|found| found.kind) {
            // Its reader says what is wrong with the disk, or with the superblock.
            Some(FileSystemType::Ext4) | None => Self::new(reader, Ext4::open),
            Some(FileSystemType::Xfs) => Self::new(reader, |reader| Xfs::open(reader, size)),
            Some(FileSystemType::Btrfs) => Self::new(reader, |reader| Btrfs::open(reader, size)),
            Some(FileSystemType::Fat) => Self::new(reader, Fat::open),
            Some(other) => Err(Error::FileSystem(format!("{} is not supported", other.name()))),
        }
    }

    fn new<F: FileSystem + 'static>(
        reader: Reader,
        open: impl FnOnce(Reader) -> Result<F, String>,
    ) -> Result<Self, Error> {
        let files = open(reader.clone()).map_err(|why| Error::FileSystem(reader.explain(why)))?;
        Ok(Self { files: RefCell::new(Box::new(files)), reader })
    }

    fn ask<T>(
        &self,
        question: impl FnOnce(&mut dyn FileSystem) -> Result<T, String>,
    ) -> Result<T, String> {
        question(&mut **self.files.borrow_mut()).map_err(|why| self.reader.explain(why))
    }

    /// Refuses a file of more than `limit` bytes.
    pub fn read(&self, path: &str, limit: usize) -> Result<Vec<u8>, Error> {
        let (real, size) = self.find_file(path, limit).map_err(about(path))?;
        let mut bytes = vec![0; size];
        self.fill(&real, &mut bytes).map_err(about(path))?;
        Ok(bytes)
    }

    /// Returns the file's size.
    pub fn read_into(&self, path: &str, room: &mut [u8]) -> Result<usize, Error> {
        let (real, size) = self.find_file(path, room.len()).map_err(about(path))?;
        self.fill(&real, &mut room[..size]).map_err(about(path))?;
        Ok(size)
    }

    /// The path without links, if it leads to a regular file.
    pub(crate) fn resolve(&self, path: &str) -> Result<Option<String>, Error> {
        let found = self.follow_links(path).map_err(about(path))?;
        let file = found.filter(|(_, found)| found.kind == FileType::File);
        Ok(file.and_then(|(real, _)| String::from_utf8(real).ok()))
    }

    /// Empty if there is no such folder.
    pub(crate) fn names_in(&self, folder: &str) -> Result<Vec<String>, Error> {
        let found = self.follow_links(folder).map_err(about(folder))?;
        let Some((real, Metadata { kind: FileType::Folder, .. })) = found else {
            return Ok(Vec::new());
        };
        let names = self.ask(|files| files.names_in(&real)).map_err(about(folder))?;
        Ok(names.into_iter().filter_map(|name| String::from_utf8(name).ok()).collect())
    }

    fn find_file(&self, path: &str, limit: usize) -> Result<(Vec<u8>, usize), String> {
        match self.follow_links(path)?.ok_or(NOT_FOUND)? {
            (_, found) if found.kind != FileType::File => Err("it is not a regular file".into()),
            (_, Metadata { size, .. }) if size > limit as u64 => {
                Err(format!("it has {size} bytes, and may have {limit}"))
            }
            (real, found) => Ok((real, found.size as usize)),
        }
    }

    fn fill(&self, real: &[u8], room: &mut [u8]) -> Result<(), String> {
        self.reader.allowance.update(|left| left + room.len() as u64 * ALLOWANCE_PER_FILE_BYTE);
        self.ask(|files| files.read(real, room))
    }

    /// The path without links, and what is there. A link is read only if its size is sensible,
    /// since the libraries allocate whatever it claims.
    fn follow_links(&self, path: &str) -> Result<Option<(Vec<u8>, Metadata)>, String> {
        let backwards =
            |path: &[u8]| Vec::from_iter(path.rsplit(|&byte| byte == b'/').map(Vec::from));
        let join = |names: &[Vec<u8>]| [&b"/"[..], &names.join(&b'/')].concat();
        let folder = Metadata { kind: FileType::Folder, size: 0 };
        let mut left = backwards(path.as_bytes());
        let mut links = 0;
        let mut names = Vec::new();
        let mut here = folder;
        for _ in 0..MAX_STEPS {
            let Some(name) = left.pop() else { return Ok(Some((join(&names), here))) };
            match &name[..] {
                _ if here.kind != FileType::Folder => return Ok(None),
                b"" | b"." => continue,
                b".." => {
                    names.pop();
                    continue;
                }
                _ => names.push(name),
            }
            let real = join(&names);
            let Some(found) = self.ask(|files| files.metadata(&real))? else { return Ok(None) };
            if found.kind != FileType::Symlink {
                here = found;
                continue;
            }
            links += 1;
            if links > MAX_LINKS {
                return Err("too many levels of symbolic links".into());
            }
            if found.size > MAX_LINK_BYTES {
                return Err("a symbolic link is too long".into());
            }
            let target = self.ask(|files| files.read_link(&real))?;
            names.truncate(if target.starts_with(b"/") { 0 } else { names.len() - 1 });
            left.extend(backwards(&target));
        }
        Err(LOOPS.into())
    }
}

/// Visits the regular files of each ext4 file system, bare or in a partition. Returns how many
/// file systems it found. One with more than `limit` entries is refused, as one that loops is.
pub fn walk(
    disk: &Rc<dyn Disk>,
    limit: usize,
    visitor: &mut impl FileVisitor,
) -> Result<usize, Error> {
    let mut places = Place::all(&**disk)?;
    places.retain(|place| place.kind == FileSystemType::Ext4);
    for place in &places {
        let reader = Reader::new(disk.clone(), place.offset());
        let files = Ext4::open(reader.clone());
        files
            .map_err(|why| Error::FileSystem(reader.explain(why)))?
            .walk(&reader, limit, visitor)?;
    }
    Ok(places.len())
}

fn offset_of(disk: &dyn Disk, partition: Option<u32>) -> Result<u64, Error> {
    let Some(number) = partition else { return Ok(0) };
    let found = partitions::list(disk)?.into_iter().find(|found| found.number == number);
    Ok(found.ok_or(Error::NoPartition(number))?.offset)
}

fn about(path: &str) -> impl FnOnce(String) -> Error {
    move |why| Error::File { path: path.into(), why }
}
