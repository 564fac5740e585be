//! btrfs, through `lambutter`. Paths start at the default subvolume, as they do for a plain mount.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use lambutter::{BlockRead, Error, Path};

use super::reader::{CUT_SHORT, FileSystem, MAX_FOLDER_ENTRIES, Metadata, NOT_FOUND, Reader};

pub(super) struct Btrfs(lambutter::Btrfs<Reader>);

impl Btrfs {
    pub fn open(reader: Reader, size: u64) -> Result<Self, String> {
        lambutter::Btrfs::open(reader, size).map(Self).map_err(text)
    }
}

impl FileSystem for Btrfs {
    fn metadata(&mut self, path: &[u8]) -> Result<Option<Metadata>, String> {
        let inode = match self.0.resolve(absolute(path)?) {
            Err(Error::NotFound) => return Ok(None),
            inode => inode.map_err(text)?,
        };
        let found = self.0.metadata(&inode).map_err(text)?;
        Ok(Some(Metadata::of_mode(found.mode, found.size)))
    }

    fn read_link(&mut self, path: &[u8]) -> Result<Vec<u8>, String> {
        self.0.read_link(absolute(path)?).map_err(text)
    }

    fn read(&mut self, path: &[u8], room: &mut [u8]) -> Result<(), String> {
        let inode = self.0.resolve(absolute(path)?).map_err(text)?;
        let count = self.0.read_file_at(&inode, 0, room).map_err(text)?;
        if count == room.len() { Ok(()) } else { Err(CUT_SHORT.into()) }
    }

    fn names_in(&mut self, folder: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let entries = self.0.read_dir(absolute(folder)?).map_err(text)?;
        Ok(entries.into_iter().take(MAX_FOLDER_ENTRIES).map(|entry| entry.name).collect())
    }
}

fn absolute(path: &[u8]) -> Result<Path<'_>, &'static str> {
    Path::new(path).ok_or(NOT_FOUND)
}

fn text(why: Error) -> String {
    format!("btrfs: {why}")
}

impl BlockRead for Reader {
    type Error = ();

    fn read_at(&mut self, start: u64, bytes: &mut [u8]) -> Result<(), ()> {
        self.read(start, bytes)
    }
}
