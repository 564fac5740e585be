//! A file of a share, held by its descriptor.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Stat, Timestamps, Uid};
use rustix::io::Errno;

use super::wire::Name;

const HOLD: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

pub struct Node {
    pub fd: OwnedFd,
    pub kind: FileType,
    pub device: u64,
    pub inode: u64,
}

impl Node {
    fn new(fd: OwnedFd) -> Result<Self, Errno> {
        let stat = fs::fstat(&fd)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        Ok(Self { fd, kind, device: stat.st_dev, inode: stat.st_ino })
    }

    /// The operator's own path may hold links.
    pub fn open_root(path: &Path) -> io::Result<Self> {
        let root = Self::new(fs::open(path, HOLD, Mode::empty())?)?;
        match root.kind {
            FileType::Directory | FileType::RegularFile => Ok(root),
            _ => Err(io::Error::other("it is neither a folder nor a plain file")),
        }
    }

    pub fn is_folder(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn stat(&self) -> Result<Stat, Errno> {
        fs::fstat(&self.fd)
    }

    /// Leads to this very file, even if that is a link, for calls that take no such descriptor.
    fn own_path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    pub fn child(&self, name: Name) -> Result<Self, Errno> {
        Self::new(fs::openat(&self.fd, name.as_bytes(), HOLD | OFlags::NOFOLLOW, Mode::empty())?)
    }

    /// A device would be the host's, and a FIFO would block.
    pub fn open(&self, flags: OFlags) -> Result<Self, Errno> {
        if !matches!(self.kind, FileType::Directory | FileType::RegularFile) {
            return Err(Errno::ACCESS);
        }
        let fd = fs::open(self.own_path(), flags | OFlags::CLOEXEC, Mode::empty())?;
        // The kernel would let root's writes keep them, and the guest would have a program that is root's.
        let mode = Mode::from_raw_mode(self.stat()?.st_mode);
        if is_for_writing(flags) && mode.intersects(SET_ID) && rustix::process::geteuid().is_root()
        {
            fs::fchmod(&fd, mode - SET_ID)?;
        }
        Ok(Self { fd, ..*self })
    }

    /// Only a new file, since what is there may be anything.
    pub fn create(&self, name: Name, flags: OFlags) -> Result<Self, Errno> {
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Self::new(fs::openat(&self.fd, name.as_bytes(), flags, Mode::RUSR | Mode::WUSR)?)
    }

    pub fn set_mode(&self, mode: u32) -> Result<(), Errno> {
        let barred = match self.kind {
            FileType::Directory => Mode::SUID,
            FileType::RegularFile | FileType::Fifo | FileType::Socket => SET_ID,
            _ => return Err(Errno::OPNOTSUPP),
        };
        fs::chmod(self.own_path(), Mode::from_raw_mode(mode) - barred)
    }

    /// The highest ID means "as it is".
    pub fn set_owner(&self, uid: u32, gid: u32) -> Result<(), Errno> {
        if matches!(self.kind, FileType::BlockDevice | FileType::CharacterDevice) {
            return Err(Errno::PERM);
        }
        let uid = (uid != u32::MAX).then(|| Uid::from_raw(uid));
        let gid = (gid != u32::MAX).then(|| Gid::from_raw(gid));
        fs::chownat(&self.fd, "", uid, gid, AtFlags::EMPTY_PATH)
    }

    pub fn set_times(&self, times: &Timestamps) -> Result<(), Errno> {
        fs::utimensat(CWD, self.own_path(), times, AtFlags::empty())
    }

    pub fn link_into(&self, folder: &Self, name: Name) -> Result<(), Errno> {
        fs::linkat(CWD, self.own_path(), &folder.fd, name.as_bytes(), AtFlags::SYMLINK_FOLLOW)
    }
}

pub fn is_for_writing(flags: OFlags) -> bool {
    flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
}
