//! Writes a file or a folder as a tar archive.
//!
//! It goes from folder to folder by descriptor, so a link that appears meanwhile leads nowhere else.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, openat, readlinkat, statat};
use tar::{Builder, EntryType, Header};

use crate::context::about;
use crate::protocol::CHUNK_BYTES;

/// Each level holds a descriptor.
pub const MAX_DEPTH: usize = 256;
const BLOCK_BYTES: u64 = 512;

/// The name that an archive gives `source`. `None` for a folder's content alone, as `folder/.` asks.
pub fn top_name(source: &Path) -> Option<&OsStr> {
    source.file_name().filter(|_| !source.as_os_str().as_bytes().ends_with(b"/."))
}

/// A source that has been found.
pub struct Source {
    path: PathBuf,
    name: PathBuf,
}

impl Source {
    /// `follows_link` is about the last part of `path` alone.
    pub fn find(path: &Path, follows_link: bool) -> io::Result<Self> {
        let found = match follows_link {
            true => path.canonicalize(),
            false => path.symlink_metadata().map(|_| path.to_owned()),
        };
        Ok(Self {
            path: found.map_err(about(format!("cannot read {path:?}")))?,
            name: top_name(path).unwrap_or(".".as_ref()).into(),
        })
    }

    /// Devices and sockets are left out.
    pub fn pack(mut self, to: impl Write) -> io::Result<()> {
        let mut to = BufWriter::with_capacity(CHUNK_BYTES, to);
        // Dropped, it would put an end mark on an archive that has failed.
        let builder = ManuallyDrop::new(Builder::new(&mut to));
        let mut packer = Packer { builder, first_names: HashMap::new() };
        let added = packer.add(CWD, &self.path, &mut self.name, 0);
        added.map_err(about(format!("cannot copy {:?}", self.name)))?;
        packer.builder.finish()?;
        drop(packer);
        to.flush()
    }
}

struct Packer<'a, W: Write> {
    builder: ManuallyDrop<Builder<&'a mut BufWriter<W>>>,
    /// Of the files that have several, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<'_, W> {
    /// After a failure, `name` is that of the culprit.
    fn add(
        &mut self,
        folder: BorrowedFd,
        path: &Path,
        name: &mut PathBuf,
        depth: usize,
    ) -> io::Result<()> {
        let stat = statat(folder, path, AtFlags::SYMLINK_NOFOLLOW)?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = |more| openat(folder, path, flags | more, Mode::empty());
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => self.add_file(open(OFlags::RDONLY)?.into(), &stat, name),
            FileType::Symlink => {
                let target = readlinkat(folder, path, Vec::new())?;
                let mut header = header(EntryType::Symlink, &stat);
                // The builder would tidy the target, and so change what a link such as `a//b` says.
                match header.set_link_name_literal(target.as_bytes()) {
                    Ok(()) => self.builder.append_data(&mut header, name, io::empty()),
                    Err(_) => self.builder.append_link(
                        &mut header,
                        name,
                        OsStr::from_bytes(target.as_bytes()),
                    ),
                }
            }
            FileType::Fifo => {
                self.builder.append_data(&mut header(EntryType::Fifo, &stat), name, io::empty())
            }
            FileType::Directory if depth >= MAX_DEPTH => {
                Err(io::Error::other(format!("it lies more than {MAX_DEPTH} folders deep")))
            }
            FileType::Directory => {
                let mut entries = Dir::new(open(OFlags::DIRECTORY)?)?;
                let mut header = header(EntryType::Directory, &stat);
                self.builder.append_data(&mut header, &name, io::empty())?;
                while let Some(entry) = entries.read().transpose()? {
                    let child = OsStr::from_bytes(entry.file_name().to_bytes());
                    if child != "." && child != ".." {
                        name.push(child);
                        self.add(entries.fd()?, child.as_ref(), name, depth + 1)?;
                        name.pop();
                    }
                }
                Ok(())
            }
            _ if depth == 0 => Err(io::Error::other("it is a device or a socket")),
            _ => Ok(()),
        }
    }

    fn add_file(&mut self, file: File, stat: &Stat, name: &Path) -> io::Result<()> {
        if stat.st_nlink > 1 {
            let inode = (stat.st_dev, stat.st_ino);
            if let Some(first) = self.first_names.get(&inode) {
                return self.builder.append_link(&mut header(EntryType::Link, stat), name, first);
            }
            self.first_names.insert(inode, name.to_owned());
        }
        let size = stat.st_size as u64;
        let mut header = header(EntryType::Regular, stat);
        header.set_size(size);
        self.builder.append_data(&mut header, name, io::empty())?;
        // Past the builder, the file is read straight into the buffer.
        let to = &mut **self.builder.get_mut();
        if io::copy(&mut file.take(size), to)? < size {
            return Err(io::Error::other("it shrank while it was read"));
        }
        let padding = size.next_multiple_of(BLOCK_BYTES) - size;
        to.write_all(&[0; BLOCK_BYTES as usize][..padding as usize])
    }
}

fn header(kind: EntryType, stat: &Stat) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(stat.st_mode & 0o7777);
    header.set_uid(stat.st_uid.into());
    header.set_gid(stat.st_gid.into());
    header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
    header
}
