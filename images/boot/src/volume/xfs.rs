//! XFS, through `lamxfs`.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use lamxfs::{BlockRead, Error, Path};

use super::reader::{CUT_SHORT, FileSystem, MAX_FOLDER_ENTRIES, Metadata, Reader};

pub(super) struct Xfs(lamxfs::Xfs<Reader>);

impl Xfs {
    pub fn open(reader: Reader, size: u64) -> Result<Self, String> {
        lamxfs::Xfs::open(reader, size).map(Self).map_err(text)
    }
}

impl FileSystem for Xfs {
    fn metadata(&mut self, path: &[u8]) -> Result<Option<Metadata>, String> {
        let inode = match self.0.resolve(Path::new(path)) {
            Err(Error::NotFound { .. }) => return Ok(None),
            inode => inode.map_err(text)?,
        };
        let found = self.0.metadata(&inode).map_err(text)?;
        Ok(Some(Metadata::of_mode(found.mode(), found.size())))
    }

    fn read_link(&mut self, path: &[u8]) -> Result<Vec<u8>, String> {
        self.0.read_link(Path::new(path)).map_err(text)
    }

    fn read(&mut self, path: &[u8], room: &mut [u8]) -> Result<(), String> {
        let inode = self.0.resolve(Path::new(path)).map_err(text)?;
        let count = self.0.read_file_at(&inode, 0, room).map_err(text)?;
        if count == room.len() { Ok(()) } else { Err(CUT_SHORT.into()) }
    }

    fn names_in(&mut self, folder: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let entries = self.0.read_dir(Path::new(folder)).map_err(text)?;
        Ok(entries.into_iter().take(MAX_FOLDER_ENTRIES).map(|entry| entry.name).collect())
    }
}

fn text(why: Error) -> String {
    format!("XFS: {}", why.token())
}

impl BlockRead for Reader {
    type Error = ();

    fn read_at(&mut self, start: u64, bytes: &mut [u8]) -> Result<(), ()> {
        self.read(start, bytes)
    }
}
