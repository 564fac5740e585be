//! The files of an image that a tool has saved, in a folder or in a tar archive.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::invalid;
use super::layer::clean;
use super::tar::{Archive, Contents, SparseMap, Type};

/// An archive with more is a root file system.
const MAX_MEMBERS: usize = 20_000;
const MAX_EXTENTS: usize = 1 << 20;
const MAX_LINKS: usize = 8;

pub(super) enum Files {
    Folder(PathBuf),
    Archive(File, HashMap<Vec<u8>, FileLocation>),
}

pub(super) enum FileLocation {
    Data {
        offset: u64,
        map: SparseMap,
    },
    /// Docker stores a repeated layer as a link.
    Link(Vec<u8>),
}

impl Files {
    pub fn of_archive(mut file: File) -> io::Result<Option<Self>> {
        file.rewind()?;
        let mut places = HashMap::new();
        let mut extents = 0;
        let mut archive = Archive::new(BufReader::new(&file));
        while let Some(member) = archive.next()? {
            let place = match member.kind {
                Type::File => FileLocation::Data { offset: archive.skip()?, map: member.map },
                Type::HardLink => FileLocation::Link(key(&member.link)),
                Type::Symlink => {
                    FileLocation::Link(key(&[&member.path[..], b"/../", &member.link].concat()))
                }
                _ => continue,
            };
            if let FileLocation::Data { map, .. } = &place {
                extents += map.extents.len();
            }
            places.insert(key(&member.path), place);
            if places.len() > MAX_MEMBERS || extents > MAX_EXTENTS {
                return Ok(None);
            }
        }
        Ok(Some(Self::Archive(file, places)))
    }

    /// The names at the top. Of a folder that has very many, only some.
    pub fn top_names(&self) -> io::Result<BTreeSet<String>> {
        match self {
            Self::Folder(folder) => {
                let entries = folder.read_dir()?.take(MAX_MEMBERS);
                entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
            }
            Self::Archive(_, places) => {
                let first = places.keys().filter_map(|path| path.split(|&it| it == b'/').next());
                Ok(first.map(|name| String::from_utf8_lossy(name).into_owned()).collect())
            }
        }
    }

    pub fn has(&self, path: &str) -> bool {
        self.open(path).is_ok()
    }

    /// Whether a symbolic link leads from `path` to a file that is not part of the image.
    pub fn leads_outside(&self, path: &str) -> bool {
        let Self::Folder(folder) = self else { return false };
        let real = folder.join(OsStr::from_bytes(&key(path.as_bytes()))).canonicalize();
        real.is_ok_and(|real| !folder.canonicalize().is_ok_and(|folder| real.starts_with(folder)))
    }

    /// An archive's files share one position, so read one at a time.
    pub fn open(&self, path: &str) -> io::Result<Box<dyn Read + '_>> {
        let mut path = &key(path.as_bytes());
        match self {
            Self::Folder(folder) => {
                let path = folder.join(OsStr::from_bytes(path));
                // Opening a FIFO would wait for ever.
                if path.is_file() {
                    return Ok(Box::new(File::open(path)?));
                }
            }
            Self::Archive(file, places) => {
                for _ in 0..MAX_LINKS {
                    match places.get(path) {
                        Some(FileLocation::Link(target)) => path = target,
                        Some(FileLocation::Data { offset, map }) => {
                            let mut file = file;
                            file.seek(SeekFrom::Start(*offset))?;
                            return Ok(Box::new(Contents::new(map, file)));
                        }
                        None => break,
                    }
                }
            }
        }
        Err(invalid("it is missing; fetch or save the image again"))
    }
}

/// Relative, and with no `..`.
fn key(path: &[u8]) -> Vec<u8> {
    clean(path).join(&b'/')
}
