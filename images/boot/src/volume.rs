//! One ext4 file system on a disk. The bytes that it may read are counted, so one that loops fails.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::string::{String, ToString};
use alloc::vec;
use alloc::vec::Vec;
use core::cell::Cell;

use byteorder::{ByteOrder as _, LE};
use ext4_view::{Ext4, Ext4Error, Ext4Read, File, PathBuf};

use crate::{Disk, Error, Partition, partitions};

/// Enough for the group descriptors of the largest disk, and for a full journal.
const METADATA_ALLOWANCE: u64 = 256 << 20;
/// A scattered file is read with its neighbours.
const ALLOWANCE_PER_FILE_BYTE: u64 = 8;
/// Each is looked up from the root again.
const ALLOWANCE_PER_ENTRY: u64 = 16 << 20;
const MAX_FOLDER_ENTRIES: usize = 4096;
/// Linux's limits on links.
const MAX_LINKS: usize = 40;
const MAX_LINK_BYTES: u64 = 4096;
/// Names looked up for one path, with those in its links.
const MAX_STEPS: usize = 256;
const LOOPS: &str = "the file system loops: there is no end to reading it";
/// Linux's largest block is 64 KiB. The largest disk has an eighth of these groups, at 1 KiB a block.
const MAX_LOG_BLOCK_KIB: u64 = 6;
const MAX_GROUPS: u64 = 1 << 20;
const SUPERBLOCK: u64 = 1024;
const MAGIC: (u64, [u8; 2]) = (1080, [0x53, 0xef]);

/// Takes the contents of one file after another.
pub trait FileVisitor {
    fn part(&mut self, bytes: &[u8]);

    fn end_of_file(&mut self);
}

pub struct Volume {
    files: Ext4,
    allowance: Rc<Cell<u64>>,
}

impl Volume {
    /// Without a `partition`, the file system starts where the disk does.
    pub fn open(disk: Rc<dyn Disk>, partition: Option<u32>) -> Result<Self, Error> {
        let Some(number) = partition else { return Self::at(disk, 0) };
        let found = partitions::list(&*disk)?.into_iter().find(|found| found.number == number);
        Self::at(disk, found.ok_or(Error::NoPartition(number))?.offset)
    }

    /// Where each file system starts, and its partition unless it fills the disk.
    pub(crate) fn locate_all(disk: &dyn Disk) -> Result<Vec<(Option<Partition>, u64)>, Error> {
        if Self::starts_at(disk, 0) {
            return Ok(vec![(None, 0)]);
        }
        let found =
            partitions::list(disk)?.into_iter().filter(|it| Self::starts_at(disk, it.offset));
        Ok(found.map(|it @ Partition { offset, .. }| (Some(it), offset)).collect())
    }

    fn starts_at(disk: &dyn Disk, offset: u64) -> bool {
        let mut magic = [0; 2];
        disk.read(offset.saturating_add(MAGIC.0), &mut magic).is_ok() && magic == MAGIC.1
    }

    pub(crate) fn at(disk: Rc<dyn Disk>, offset: u64) -> Result<Self, Error> {
        check_geometry(&*disk, offset)?;
        let allowance = Rc::new(Cell::new(METADATA_ALLOWANCE));
        let reader = Reader { disk, offset, allowance: allowance.clone() };
        let files = Ext4::load(Box::new(reader));
        Ok(Self { files: files.map_err(|why| Error::FileSystem(why.to_string()))?, allowance })
    }

    /// Refuses a file of more than `limit` bytes.
    pub fn read(&self, path: &str, limit: usize) -> Result<Vec<u8>, Error> {
        let (file, size) = self.open_file(path, limit)?;
        let mut bytes = vec![0; size];
        fill(file, &mut bytes).map_err(|why| about(path, why))?;
        Ok(bytes)
    }

    /// Returns the file's size.
    pub fn read_into(&self, path: &str, room: &mut [u8]) -> Result<usize, Error> {
        let (file, size) = self.open_file(path, room.len())?;
        fill(file, &mut room[..size]).map_err(|why| about(path, why))?;
        Ok(size)
    }

    fn open_file(&self, path: &str, limit: usize) -> Result<(File, usize), Error> {
        let file = self.follow_links(path).and_then(|real| self.files.open(&real));
        let file = file.map_err(|why| about(path, why))?;
        let size = file.metadata().len();
        if size > limit as u64 {
            return Err(about(path, format_args!("it has {size} bytes, and may have {limit}")));
        }
        self.allowance.update(|left| left + size * ALLOWANCE_PER_FILE_BYTE);
        Ok((file, size as usize))
    }

    /// The path without links, if it leads to a regular file.
    pub(crate) fn resolve(&self, path: &str) -> Result<Option<String>, Error> {
        let resolve = || {
            let real = self.follow_links(path)?;
            let is_file = self.files.metadata(&real)?.file_type().is_regular_file();
            Ok(real.to_str().ok().filter(|_| is_file).map(String::from))
        };
        or_nothing(resolve()).map_err(|why| about(path, why))
    }

    /// `ext4-view` would follow them itself, but it allocates whatever size a link claims to have.
    fn follow_links(&self, path: &str) -> Result<PathBuf, Ext4Error> {
        let backwards =
            |path: &[u8]| Vec::from_iter(path.rsplit(|&byte| byte == b'/').map(Vec::from));
        let mut left = backwards(path.as_bytes());
        let mut links = 0;
        let mut names = Vec::new();
        let join = |names: &[Vec<u8>]| {
            PathBuf::try_from([&b"/"[..], &names.join(&b'/')].concat())
                .map_err(|_| Ext4Error::MalformedPath)
        };
        for _ in 0..MAX_STEPS {
            let Some(name) = left.pop() else { return join(&names) };
            match &name[..] {
                b"" | b"." => continue,
                b".." => drop(names.pop()),
                _ => names.push(name),
            }
            let real = join(&names)?;
            let found = self.files.symlink_metadata(&real)?;
            if !found.is_symlink() {
                continue;
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(Ext4Error::TooManySymlinks);
            }
            if found.len() > MAX_LINK_BYTES {
                return Err(Ext4Error::PathTooLong);
            }
            let target = self.files.read_link(&real)?;
            names.truncate(if target.is_absolute() { 0 } else { names.len().saturating_sub(1) });
            left.extend(backwards(target.as_ref()));
        }
        Err(Ext4Error::Io(LOOPS.into()))
    }

    fn walk(&self, limit: usize, visitor: &mut impl FileVisitor) -> Result<(), Error> {
        let mut folders = vec![PathBuf::new("/")];
        let mut entries = 0;
        let mut buffer = vec![0; 1 << 16];
        let mut visit_folder = |folder: &PathBuf, folders: &mut Vec<PathBuf>| {
            for entry in self.files.read_dir(folder)? {
                let entry = entry?;
                if entry.file_name() == "." || entry.file_name() == ".." {
                    continue;
                }
                entries += 1;
                if entries > limit {
                    return Err(Ext4Error::Io("the file system has too many entries".into()));
                }
                let found = entry.metadata()?;
                let more = found.len().saturating_mul(ALLOWANCE_PER_FILE_BYTE);
                self.allowance.set(more.saturating_add(ALLOWANCE_PER_ENTRY));
                if found.is_dir() {
                    folders.push(entry.path());
                } else if found.file_type().is_regular_file() {
                    let mut file = self.files.open(&entry.path())?;
                    while let count @ 1.. = file.read_bytes(&mut buffer)? {
                        visitor.part(&buffer[..count]);
                    }
                    visitor.end_of_file();
                }
                self.allowance.set(METADATA_ALLOWANCE);
            }
            Ok(())
        };
        while let Some(folder) = folders.pop() {
            let visited = visit_folder(&folder, &mut folders);
            visited.map_err(|why| about(&folder.display().to_string(), why))?;
        }
        Ok(())
    }

    /// Empty if there is no such folder.
    pub(crate) fn names_in(&self, folder: &str) -> Result<Vec<String>, Error> {
        let list = || {
            let mut names = Vec::new();
            for entry in self.files.read_dir(&self.follow_links(folder)?)?.take(MAX_FOLDER_ENTRIES)
            {
                names.extend(entry?.file_name().as_str().ok().map(String::from));
            }
            Ok(names)
        };
        or_nothing(list()).map_err(|why| about(folder, why))
    }
}

/// Visits the regular files of each ext4 file system, bare or in a GPT partition. Returns how many
/// file systems it found. One with more than `limit` entries is refused, as one that loops is.
pub fn walk(
    disk: &Rc<dyn Disk>,
    limit: usize,
    visitor: &mut impl FileVisitor,
) -> Result<usize, Error> {
    let places = Volume::locate_all(&**disk)?;
    for &(_, offset) in &places {
        Volume::at(disk.clone(), offset)?.walk(limit, visitor)?;
    }
    Ok(places.len())
}

/// `ext4-view` allocates by the size of a block and the number of groups, whatever they are.
fn check_geometry(disk: &dyn Disk, offset: u64) -> Result<(), Error> {
    let mut superblock = [0; 0x154];
    disk.read(offset.saturating_add(SUPERBLOCK), &mut superblock).map_err(Error::Disk)?;
    let word = |at: usize| LE::read_uint(&superblock[at..], 4);
    let blocks = word(0x150) << 32 | word(4);
    let log_block_kib = word(24);
    let per_group = word(32);
    match log_block_kib <= MAX_LOG_BLOCK_KIB && blocks / per_group.max(1) <= MAX_GROUPS {
        true => Ok(()),
        false => Err(Error::FileSystem("its blocks are too large, or its groups too many".into())),
    }
}

fn or_nothing<T: Default>(outcome: Result<T, Ext4Error>) -> Result<T, Ext4Error> {
    match outcome {
        Err(Ext4Error::NotFound | Ext4Error::NotADirectory) => Ok(T::default()),
        outcome => outcome,
    }
}

fn fill(mut file: File, mut room: &mut [u8]) -> Result<(), String> {
    while !room.is_empty() {
        match file.read_bytes(room).map_err(|why| why.to_string())? {
            0 => return Err("it is shorter than its size says".into()),
            count => room = &mut room[count..],
        }
    }
    Ok(())
}

fn about(path: &str, why: impl ToString) -> Error {
    Error::File { path: path.into(), why: why.to_string() }
}

struct Reader {
    disk: Rc<dyn Disk>,
    offset: u64,
    allowance: Rc<Cell<u64>>,
}

impl Ext4Read for Reader {
    fn read(
        &mut self,
        start: u64,
        bytes: &mut [u8],
    ) -> Result<(), Box<dyn core::error::Error + Send + Sync>> {
        let left = self.allowance.get().checked_sub(bytes.len() as u64);
        self.allowance.set(left.ok_or(LOOPS)?);
        Ok(self.disk.read(self.offset.saturating_add(start), bytes)?)
    }
}
