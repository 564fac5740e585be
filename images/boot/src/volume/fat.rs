//! FAT, as in an EFI system partition, through `lamfat`.

use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;

use lamfat::{
    DefaultTimeProvider, Error, FsOptions, IoBase, LossyOemCpConverter, Read, Seek, SeekFrom, Write,
};

use super::reader::{
    CUT_SHORT, FileSystem, FileType, MAX_FOLDER_ENTRIES, Metadata, NOT_FOUND, Reader,
};

const SECTOR: usize = 512;

type Dir<'a> = lamfat::Dir<'a, Cursor, DefaultTimeProvider, LossyOemCpConverter>;
type DirEntry<'a> = lamfat::DirEntry<'a, Cursor, DefaultTimeProvider, LossyOemCpConverter>;

pub(super) struct Fat(lamfat::FileSystem<Cursor>);

impl Fat {
    pub fn open(reader: Reader) -> Result<Self, String> {
        let cursor = Cursor { reader, position: 0, cached: None, sector: vec![0; SECTOR] };
        lamfat::FileSystem::new(cursor, FsOptions::new()).map(Self).map_err(text)
    }

    fn entry(&self, path: &[u8]) -> Result<Option<DirEntry<'_>>, String> {
        let (parent, name) = path.split_at(path.iter().rposition(|&it| it == b'/').unwrap_or(0));
        let Some(folder) = self.folder(parent)? else { return Ok(None) };
        child(&folder, name.get(1..).unwrap_or_default())
    }

    fn folder(&self, path: &[u8]) -> Result<Option<Dir<'_>>, String> {
        let mut folder = self.0.root_dir();
        for name in path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            let Some(entry) = child(&folder, name)?.filter(DirEntry::is_dir) else {
                return Ok(None);
            };
            folder = entry.to_dir();
        }
        Ok(Some(folder))
    }
}

impl FileSystem for Fat {
    fn metadata(&mut self, path: &[u8]) -> Result<Option<Metadata>, String> {
        Ok(self.entry(path)?.map(|entry| {
            let kind = if entry.is_dir() { FileType::Folder } else { FileType::File };
            Metadata { kind, size: entry.len() }
        }))
    }

    fn read_link(&mut self, _: &[u8]) -> Result<Vec<u8>, String> {
        Err("FAT has no links".into())
    }

    fn read(&mut self, path: &[u8], room: &mut [u8]) -> Result<(), String> {
        let entry = self.entry(path)?.filter(DirEntry::is_file).ok_or(NOT_FOUND)?;
        entry.to_file().read_exact(room).map_err(text)
    }

    fn names_in(&mut self, folder: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let folder = self.folder(folder)?.ok_or(NOT_FOUND)?;
        let entries = folder.iter().take(MAX_FOLDER_ENTRIES);
        entries.map(|entry| Ok(entry.map_err(text)?.file_name().into_bytes())).collect()
    }
}

fn child<'a>(folder: &Dir<'a>, name: &[u8]) -> Result<Option<DirEntry<'a>>, String> {
    let is_other = |entry: &DirEntry| !entry.file_name().as_bytes().eq_ignore_ascii_case(name);
    let mut entries = folder.iter().take(MAX_FOLDER_ENTRIES);
    entries.find(|entry| !entry.as_ref().is_ok_and(is_other)).transpose().map_err(text)
}

fn text(why: Error<()>) -> String {
    match why {
        Error::UnexpectedEof => CUT_SHORT.into(),
        _ => "its FAT is damaged".into(),
    }
}

/// The library reads its tables a few bytes at a time. One sector is kept for those, or the disk
/// would be read in two places by turns.
struct Cursor {
    reader: Reader,
    position: u64,
    /// The offset of `sector`.
    cached: Option<u64>,
    sector: Vec<u8>,
}

impl IoBase for Cursor {
    type Error = ();
}

impl Read for Cursor {
    fn read(&mut self, bytes: &mut [u8]) -> Result<usize, ()> {
        let within = self.position as usize % SECTOR;
        let start = self.position - within as u64;
        let mut count = bytes.len();
        if count >= SECTOR {
            self.reader.read(self.position, bytes)?;
        } else {
            count = count.min(SECTOR - within);
            self.reader.charge(count)?;
            if self.cached.take() != Some(start) {
                self.reader.read(start, &mut self.sector)?;
            }
            self.cached = Some(start);
            bytes[..count].copy_from_slice(&self.sector[within..][..count]);
        }
        self.position = self.position.saturating_add(count as u64);
        Ok(count)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> Result<u64, ()> {
        self.position = match to {
            SeekFrom::Start(offset) => offset,
            SeekFrom::Current(step) => self.position.checked_add_signed(step).ok_or(())?,
            SeekFrom::End(_) => return Err(()),
        };
        Ok(self.position)
    }
}

impl Write for Cursor {
    fn write(&mut self, _: &[u8]) -> Result<usize, ()> {
        Err(())
    }

    fn flush(&mut self) -> Result<(), ()> {
        Ok(())
    }
}
