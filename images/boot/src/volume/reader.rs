//! What the readers of all file systems have in common: their view of the disk, and their answers.

use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;

use crate::Disk;

/// Enough for the group descriptors of the largest disk, and for a full journal.
pub(super) const METADATA_ALLOWANCE: u64 = 256 << 20;
/// A scattered file is read with its neighbours.
pub(super) const ALLOWANCE_PER_FILE_BYTE: u64 = 8;
/// What a read counts for at least, so that a loop of tiny ones ends soon too.
const SMALLEST_READ: u64 = 16;
pub(super) const MAX_FOLDER_ENTRIES: usize = 4096;
pub(super) const LOOPS: &str = "the file system loops: there is no end to reading it";
pub(super) const NOT_FOUND: &str = "file not found";
pub(super) const CUT_SHORT: &str = "it is shorter than its size says";

/// Paths are absolute, and lead through no link.
pub(super) trait FileSystem {
    /// `None` if there is no such file.
    fn metadata(&mut self, path: &[u8]) -> Result<Option<Metadata>, String>;

    fn read_link(&mut self, path: &[u8]) -> Result<Vec<u8>, String>;

    /// Fills `room` from the file's start.
    fn read(&mut self, path: &[u8], room: &mut [u8]) -> Result<(), String>;

    /// At most [`MAX_FOLDER_ENTRIES`].
    fn names_in(&mut self, folder: &[u8]) -> Result<Vec<Vec<u8>>, String>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FileType {
    File,
    Folder,
    Symlink,
    Other,
}

#[derive(Clone, Copy)]
pub(super) struct Metadata {
    pub kind: FileType,
    pub size: u64,
}

impl Metadata {
    pub fn of_mode(mode: u32, size: u64) -> Self {
        let kind = match mode & 0o170_000 {
            0o100_000 => FileType::File,
            0o040_000 => FileType::Folder,
            0o120_000 => FileType::Symlink,
            _ => FileType::Other,
        };
        Self { kind, size }
    }
}

/// The disk from `offset` on. The bytes that are read are counted, so a file system that loops fails.
#[derive(Clone)]
pub(super) struct Reader {
    disk: Rc<dyn Disk>,
    offset: u64,
    pub allowance: Rc<Cell<u64>>,
    /// Why the last read failed. Most libraries do not pass that on.
    failure: Rc<Cell<Option<String>>>,
}

impl Reader {
    pub fn new(disk: Rc<dyn Disk>, offset: u64) -> Self {
        let allowance = Rc::new(Cell::new(METADATA_ALLOWANCE));
        Self { disk, offset, allowance, failure: Rc::default() }
    }

    pub fn read(&self, start: u64, bytes: &mut [u8]) -> Result<(), ()> {
        self.charge(bytes.len())?;
        let outcome = self.disk.read(self.offset.saturating_add(start), bytes);
        self.failure.set(outcome.clone().err());
        outcome.map_err(drop)
    }

    pub fn charge(&self, bytes: usize) -> Result<(), ()> {
        let left = self.allowance.get().checked_sub(SMALLEST_READ.max(bytes as u64));
        self.allowance.set(left.ok_or_else(|| self.failure.set(Some(LOOPS.into())))?);
        Ok(())
    }

    /// The cause of what a library has reported as `why`.
    pub fn explain(&self, why: String) -> String {
        self.failure.take().unwrap_or(why)
    }
}
