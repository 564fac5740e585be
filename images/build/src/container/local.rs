//! The files of an OCI layout or of `docker save`, in a folder or in a tar archive.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::invalid;
use super::layer::clean;
use super::tar::{Archive, Type};

/// An archive with more is a root file system.
const MAX_MEMBERS: usize = 20_000;
const MAX_LINKS: usize = 8;

pub(super) enum Files {
    Folder(PathBuf),
    Archive(File, HashMap<Vec<u8>, FileLocation>),
}

pub(super) enum FileLocation {
    Data {
        offset: u64,
        size: u64,
    },
    /// Docker stores a repeated layer as a link.
    Link(Vec<u8>),
}

impl Files {
    pub fn of_archive(mut file: File) -> io::Result<Option<Self>> {
        file.rewind()?;
        let mut places = HashMap::new();
        let mut archive = Archive::new(BufReader::new(&file));
        while let Some(member) = archive.next()? {
            let place = match member.kind {
                Type::File => FileLocation::Data { offset: archive.skip()?, size: member.size },
                Type::HardLink => FileLocation::Link(key(&member.link)),
                Type::Symlink => {
                    FileLocation::Link(key(&[&member.path[..], b"/../", &member.link].concat()))
                }
                _ => continue,
            };
            places.insert(key(&member.path), place);
            if places.len() > MAX_MEMBERS {
                return Ok(None);
            }
        }
        Ok(Some(Self::Archive(file, places)))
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
                        Some(&FileLocation::Data { offset, size }) => {
                            let mut file = file;
                            file.seek(SeekFrom::Start(offset))?;
                            return Ok(Box::new(file.take(size)));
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
