//! Unpacks a tar archive that may be hostile.
//!
//! Every name is made relative to the descriptor of its folder, and no file is ever opened that was
//! there before. So nothing is written outside the destination, whatever links the archive makes.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType, Header};

use crate::context::about;
use crate::pack::MAX_DEPTH;
use crate::protocol::CHUNK_BYTES;

/// The most that may come before an entry's content. The `tar` crate holds it all in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    /// Without it, a name that exists is an error, unless both are folders.
    pub replaces: bool,
    /// Keeps set-ID bits, and follows links to folders, such as `/lib`. Never for a guest's archive.
    pub is_trusted: bool,
    pub keeps_owners: bool,
}

/// With a `top`, the archive holds only that file or folder. It goes into `destination` if that is a
/// folder, and otherwise takes its name. Without one, all that the archive holds goes into the folder
/// `destination`, which is made if need be.
pub fn unpack(
    from: impl Read,
    destination: &Path,
    top: Option<&OsStr>,
    rules: Rules,
) -> io::Result<()> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Limited { from, allowance: &allowance });
    let mut entries = archive.entries()?;
    let mut unpacker = None;
    while let Some(mut entry) = entries.next().transpose()? {
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            continue;
        }
        // Not before, so that a source which is missing leaves nothing behind.
        let unpacker = match &mut unpacker {
            Some(unpacker) => unpacker,
            None => unpacker.insert(
                Unpacker::open(destination, top, kind.is_dir(), rules)
                    .map_err(about(format!("cannot copy to {destination:?}")))?,
            ),
        };
        let names = unpacker.names(&entry.path_bytes())?;
        allowance.set(u64::MAX);
        let added = unpacker.add(&names, &mut entry);
        added.map_err(|why| about(format!("cannot write {:?}", names.join("/".as_ref())))(why))?;
        allowance.set(MAX_HEADER_BYTES);
    }
    match unpacker {
        Some(mut unpacker) => unpacker.leave(0),
        None if top.is_some() => Err(io::Error::other("the archive is empty")),
        None => Ok(()),
    }
}

struct Limited<'a, R> {
    from: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.from.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is longer than 1 MiB"))?);
        Ok(count)
    }
}

#[derive(Clone, Copy)]
struct Attributes {
    mode: Mode,
    owner: Option<(Uid, Gid)>,
    modified: Timespec,
}

impl Attributes {
    fn of(header: &Header, rules: Rules) -> io::Result<Self> {
        let id = |id: u64| u32::try_from(id).ok().filter(|id| *id != u32::MAX).ok_or(Errno::RANGE);
        let owner = match rules.keeps_owners {
            true => Some((Uid::from_raw(id(header.uid()?)?), Gid::from_raw(id(header.gid()?)?))),
            false => None,
        };
        let allowed = if rules.is_trusted { 0o7777 } else { 0o1777 };
        let tv_sec = header.mtime()?.try_into().unwrap_or(0);
        let modified = Timespec { tv_sec, tv_nsec: 0 };
        Ok(Self { mode: Mode::from_raw_mode(header.mode()? & allowed), owner, modified })
    }

    fn apply(self, file: impl AsFd) -> io::Result<()> {
        if let Some((uid, gid)) = self.owner {
            fs::fchown(&file, Some(uid), Some(gid))?;
        }
        fs::fchmod(&file, self.mode)?;
        let times = Timestamps { last_access: self.modified, last_modification: self.modified };
        Ok(fs::futimens(&file, &times)?)
    }
}

struct OpenFolder {
    name: OsString,
    fd: OwnedFd,
    /// If it is new. They are applied once it is filled.
    attributes: Option<Attributes>,
}

struct Unpacker {
    root: OwnedFd,
    /// What the only top entry is called in the archive, and here.
    top: Option<(OsString, OsString)>,
    rules: Rules,
    /// From the root to the last entry.
    path: Vec<OpenFolder>,
    buffer: Vec<u8>,
}

impl Unpacker {
    fn open(
        destination: &Path,
        top: Option<&OsStr>,
        is_folder: bool,
        rules: Rules,
    ) -> io::Result<Self> {
        let open = |path: &Path| fs::open(path, FOLDER | OFlags::PATH, Mode::empty());
        let must_be_folder = destination.as_os_str().as_bytes().ends_with(b"/") && !is_folder;
        let (root, name) = match (open(destination), top) {
            (Ok(folder), _) => (folder, top),
            (Err(Errno::NOENT), None) => {
                std::fs::create_dir(destination)?;
                (open(destination)?, None)
            }
            (Err(Errno::NOENT | Errno::NOTDIR), Some(_)) if !must_be_folder => {
                let name = destination.file_name().ok_or(Errno::NOENT)?;
                (open(&Path::new(".").join(destination.with_file_name("")))?, Some(name))
            }
            (Err(why), _) => return Err(why.into()),
        };
        let top = top.zip(name).map(|(there, here)| (there.to_owned(), here.to_owned()));
        Ok(Self { root, top, rules, path: Vec::new(), buffer: vec![0; CHUNK_BYTES] })
    }

    /// From the root on.
    fn names(&self, path: &[u8]) -> io::Result<Vec<OsString>> {
        let path = Path::new(OsStr::from_bytes(path));
        let refuse = |why| Err(io::Error::other(format!("the archive holds {path:?}, {why}")));
        let mut names = Vec::new();
        for part in path.components() {
            match part {
                Component::Normal(_) if names.len() > MAX_DEPTH => {
                    return refuse("which is too deep");
                }
                Component::Normal(name) => names.push(name.to_owned()),
                Component::ParentDir => return refuse("which may lie outside the destination"),
                _ => {}
            }
        }
        match (&self.top, names.first_mut()) {
            (None, _) => {}
            (Some((there, here)), Some(first)) if first == there => first.clone_from(here),
            _ => return refuse("which was not asked for"),
        }
        Ok(names)
    }

    fn current(&self) -> BorrowedFd<'_> {
        self.path.last().map_or(&self.root, |folder| &folder.fd).as_fd()
    }

    fn open_folder(&self, parent: BorrowedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
        let links = if self.rules.is_trusted { OFlags::empty() } else { OFlags::NOFOLLOW };
        fs::openat(parent, name, FOLDER | links, Mode::empty())
    }

    fn leave(&mut self, depth: usize) -> io::Result<()> {
        let mut left = self.path.drain(depth..).rev();
        left.try_for_each(|folder| folder.attributes.map_or(Ok(()), |it| it.apply(folder.fd)))
    }

    /// Makes the folders that are missing. Says whether the last one was.
    fn enter(&mut self, names: &[OsString]) -> io::Result<bool> {
        let shared = self.path.iter().zip(names).take_while(|(open, name)| open.name == **name);
        let shared = shared.count();
        self.leave(shared)?;
        let mut is_new = false;
        for name in &names[shared..] {
            is_new = match fs::mkdirat(self.current(), name, Mode::from_raw_mode(0o755)) {
                Ok(()) => true,
                Err(Errno::EXIST) => false,
                Err(why) => return Err(why.into()),
            };
            let fd = self.open_folder(self.current(), name)?;
            self.path.push(OpenFolder { name: name.clone(), fd, attributes: None });
        }
        Ok(is_new)
    }

    fn add(&mut self, names: &[OsString], entry: &mut Entry<impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        let attributes = Attributes::of(entry.header(), self.rules)?;
        if kind.is_dir() {
            if let (true, Some(folder)) = (self.enter(names)?, self.path.last_mut()) {
                // Until it is filled, it is open to no one whom it will keep out.
                fs::fchmod(&folder.fd, attributes.mode | Mode::RWXU)?;
                folder.attributes = Some(attributes);
            }
            return Ok(());
        }
        let (name, parents) = names.split_last().ok_or(Errno::ISDIR)?;
        self.enter(parents)?;
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let mut buffer = std::mem::take(&mut self.buffer);
        let folder = self.current();
        let own = |name: &OsStr, ()| match attributes.owner {
            Some((uid, gid)) => {
                Ok(fs::chownat(folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?)
            }
            None => Ok(()),
        };
        match kind {
            EntryType::Regular | EntryType::Continuous => {
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
                let create =
                    |name: &OsStr| fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR);
                self.place(name, create, |_, file| {
                    let file = File::from(file);
                    fill(&file, entry, &mut buffer).and_then(|()| attributes.apply(file))
                })
            }
            EntryType::Symlink => self.place(name, |it| fs::symlinkat(&target, folder, it), own),
            EntryType::Fifo => {
                let mode = attributes.mode;
                self.place(name, |it| fs::mknodat(folder, it, FileType::Fifo, mode, 0), own)
            }
            EntryType::Link => {
                let first = self.names(&target)?;
                let (first, parents) = first.split_last().ok_or(Errno::ISDIR)?;
                let descend = |at: OwnedFd, name: &OsString| self.open_folder(at.as_fd(), name);
                let there = parents.iter().try_fold(self.root.try_clone()?, descend)?;
                let link = |it: &OsStr| fs::linkat(&there, first, folder, it, AtFlags::empty());
                self.place(name, link, |_, ()| Ok(()))
            }
            _ => Err(io::Error::other("devices and sparse entries are not copied")),
        }?;
        self.buffer = buffer;
        Ok(())
    }

    /// A name that exists is replaced only by what is complete, and nothing incomplete stays.
    fn place<T>(
        &self,
        name: &OsStr,
        create: impl Fn(&OsStr) -> Result<T, Errno>,
        complete: impl FnOnce(&OsStr, T) -> io::Result<()>,
    ) -> io::Result<()> {
        let folder = self.current();
        let temporary;
        let (made, node) = match create(name) {
            Err(Errno::EXIST) if self.rules.replaces => {
                let thread = rustix::thread::gettid().as_raw_pid();
                temporary = OsString::from(format!(".rekindle-copy-{thread}"));
                (&*temporary, create(&temporary)?)
            }
            Err(Errno::EXIST) => {
                return Err(io::Error::new(ErrorKind::AlreadyExists, "it exists already"));
            }
            node => (name, node?),
        };
        let placed = complete(made, node).and_then(|()| match made == name {
            true => Ok(()),
            false => Ok(fs::renameat(folder, made, folder, name)?),
        });
        // A rename between two names of one file leaves both.
        if placed.is_err() || made != name {
            let _ = fs::unlinkat(folder, made, AtFlags::empty());
        }
        placed
    }
}

/// In large writes, whatever pieces the content comes in.
fn fill(mut file: &File, entry: &mut Entry<impl Read>, buffer: &mut [u8]) -> io::Result<()> {
    let mut left = entry.size();
    while left > 0 {
        let length = left.min(buffer.len() as u64);
        let part = &mut buffer[..length as usize];
        entry.read_exact(part).map_err(|why| match why.kind() {
            ErrorKind::UnexpectedEof => io::Error::other("the archive is cut short"),
            _ => why,
        })?;
        file.write_all(part)?;
        left -= length;
    }
    Ok(())
}
