//! ext2, ext3 and ext4, through `ext4-view`.

use alloc::boxed::Box;
use alloc::string::{String, ToString};
use alloc::vec;
use alloc::vec::Vec;

use byteorder::{ByteOrder as _, LE};
use ext4_view::{Ext4Error, Ext4Read, PathBuf};

use super::reader::{
    ALLOWANCE_PER_FILE_BYTE, CUT_SHORT, FileSystem, FileType, MAX_FOLDER_ENTRIES,
    METADATA_ALLOWANCE, Metadata, Reader,
};
use crate::Error;
use crate::superblock::MAX_LOG_BLOCK_KIB;

/// Each is looked up from the root again.
const ALLOWANCE_PER_ENTRY: u64 = 16 << 20;
/// The largest disk has an eighth of these, at 1 KiB a block.
const MAX_GROUPS: u64 = 1 << 20;
const SUPERBLOCK: u64 = 1024;

/// Takes the contents of one file after another.
pub trait FileVisitor {
    fn part(&mut self, bytes: &[u8]);

    fn end_of_file(&mut self);
}

pub(super) struct Ext4(ext4_view::Ext4);

impl Ext4 {
    pub fn open(reader: Reader) -> Result<Self, String> {
        check_geometry(&reader)?;
        ext4_view::Ext4::load(Box::new(reader)).map(Self).map_err(text)
    }

    pub fn walk(
        &self,
        reader: &Reader,
        limit: usize,
        visitor: &mut impl FileVisitor,
    ) -> Result<(), Error> {
        let mut folders = vec![PathBuf::new("/")];
        let mut entries = 0;
        let mut buffer = vec![0; 1 << 16];
        let mut visit_folder = |folder: &PathBuf, folders: &mut Vec<PathBuf>| {
            for entry in self.0.read_dir(folder)? {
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
                reader.allowance.set(more.saturating_add(ALLOWANCE_PER_ENTRY));
                if found.is_dir() {
                    folders.push(entry.path());
                } else if found.file_type().is_regular_file() {
                    let mut file = self.0.open(&entry.path())?;
                    while let count @ 1.. = file.read_bytes(&mut buffer)? {
                        visitor.part(&buffer[..count]);
                    }
                    visitor.end_of_file();
                }
                reader.allowance.set(METADATA_ALLOWANCE);
            }
            Ok(())
        };
        while let Some(folder) = folders.pop() {
            visit_folder(&folder, &mut folders).map_err(|why| Error::File {
                path: folder.display().to_string(),
                why: reader.explain(text(why)),
            })?;
        }
        Ok(())
    }
}

impl FileSystem for Ext4 {
    fn metadata(&mut self, path: &[u8]) -> Result<Option<Metadata>, String> {
        let found = match self.0.symlink_metadata(path) {
            Err(Ext4Error::NotFound) => return Ok(None),
            found => found.map_err(text)?,
        };
        let kind = match found.file_type() {
            ext4_view::FileType::Regular => FileType::File,
            ext4_view::FileType::Directory => FileType::Folder,
            ext4_view::FileType::Symlink => FileType::Symlink,
            _ => FileType::Other,
        };
        Ok(Some(Metadata { kind, size: found.len() }))
    }

    fn read_link(&mut self, path: &[u8]) -> Result<Vec<u8>, String> {
        let target = self.0.read_link(path).map_err(text)?;
        Ok(Vec::from(target.as_ref()))
    }

    fn read(&mut self, path: &[u8], mut room: &mut [u8]) -> Result<(), String> {
        let mut file = self.0.open(path).map_err(text)?;
        while !room.is_empty() {
            match file.read_bytes(room).map_err(text)? {
                0 => return Err(CUT_SHORT.into()),
                count => room = &mut room[count..],
            }
        }
        Ok(())
    }

    fn names_in(&mut self, folder: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let entries = self.0.read_dir(folder).map_err(text)?.take(MAX_FOLDER_ENTRIES);
        entries.map(|entry| Ok(Vec::from(entry.map_err(text)?.file_name().as_ref()))).collect()
    }
}

/// `ext4-view` allocates by the size of a block and the number of groups, whatever they are.
fn check_geometry(reader: &Reader) -> Result<(), String> {
    let mut superblock = [0; 0x154];
    reader.read(SUPERBLOCK, &mut superblock).map_err(|()| String::new())?;
    let word = |at: usize| LE::read_uint(&superblock[at..], 4);
    let blocks = word(0x150) << 32 | word(4);
    let log_block_kib = word(24);
    let per_group = word(32);
    match log_block_kib <= MAX_LOG_BLOCK_KIB && blocks / per_group.max(1) <= MAX_GROUPS {
        true => Ok(()),
        false => Err("its blocks are too large, or its groups too many".into()),
    }
}

fn text(why: Ext4Error) -> String {
    why.to_string()
}

impl Ext4Read for Reader {
    fn read(
        &mut self,
        start: u64,
        bytes: &mut [u8],
    ) -> Result<(), Box<dyn core::error::Error + Send + Sync>> {
        Reader::read(self, start, bytes).map_err(|()| "a read failed".into())
    }
}
