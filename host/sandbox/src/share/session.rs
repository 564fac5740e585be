//! One guest's requests to one share.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::Arc;

use bytes::BufMut;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, SeekFrom, Timespec, Timestamps};
use rustix::io::Errno;
use rustix::process::{Resource, getegid, geteuid, getrlimit};

use super::node::{Node, is_for_writing};
use super::wire::{Fields, MAX_DATA_BYTES, MAX_MESSAGE_BYTES, Name, Qid, Reply, kind};

const MAX_FIDS: u64 = 65_536;
const MAX_WALK: u16 = 16;
const VERSION: &[u8] = b"9P2000.L";
const CHANGING: [u8; 9] = [
    kind::CREATE,
    kind::SYMLINK,
    kind::MKNOD,
    kind::SETATTR,
    kind::LINK,
    kind::MKDIR,
    kind::RENAMEAT,
    kind::UNLINKAT,
    kind::WRITE,
];
/// The protocol's flags for opening, and the host's.
const OPEN_FLAGS: [(u32, OFlags); 6] = [
    (0o1, OFlags::WRONLY),
    (0o2, OFlags::RDWR),
    (0o1000, OFlags::TRUNC),
    (0o2000, OFlags::APPEND),
    (0o10000, OFlags::DSYNC),
    (0o4000000, OFlags::SYNC),
];
const OPEN_EXCLUSIVE: u32 = 0o200;
const REMOVE_FOLDER: u32 = 0x200;
/// All that `stat` gives.
const BASIC_ATTRIBUTES: u64 = 0x7ff;
const UNLOCKED: u8 = 2;
/// A folder entry's size, but for its name.
const ENTRY_BYTES: usize = 24;

/// Which attributes to set.
mod set {
    pub const MODE: u32 = 0x1;
    pub const UID: u32 = 0x2;
    pub const GID: u32 = 0x4;
    pub const SIZE: u32 = 0x8;
    /// Each is a bit for "set it", and one for "to this time, and not to now".
    pub const ACCESSED: (u32, u32) = (0x10, 0x80);
    pub const MODIFIED: (u32, u32) = (0x20, 0x100);
}

/// The guest's handle for a file.
#[derive(Clone)]
struct Fid {
    node: Arc<Node>,
    /// Who in the guest uses it.
    uid: u32,
}

pub struct Session {
    root: Arc<Node>,
    read_only: bool,
    /// If there is one, the guest cannot change owners.
    shown_owner: Option<(u32, u32)>,
    fids: HashMap<u32, Fid>,
    max_fids: usize,
}

impl Session {
    pub fn new(root: Arc<Node>, read_only: bool, shown_owner: Option<(u32, u32)>) -> Self {
        // Each takes a descriptor, and the rest of the process needs some too.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_fids = (descriptors / 4).min(MAX_FIDS) as usize;
        Self { root, read_only, shown_owner, fids: HashMap::new(), max_fids }
    }

    /// `request` starts after its size.
    pub fn answer(&mut self, request: &[u8], reply: &mut Reply) {
        let mut fields = Fields(request);
        let kind = fields.u8().unwrap_or_default();
        let tag = fields.u16().unwrap_or_default();
        reply.begin(kind, tag);
        if let Err(why) = self.dispatch(kind, &mut fields, reply) {
            reply.begin(kind::ERROR, tag);
            reply.0.put_u32_le(why.raw_os_error() as u32);
        }
    }

    fn dispatch(&mut self, kind: u8, fields: &mut Fields, reply: &mut Reply) -> Result<(), Errno> {
        match kind {
            kind::VERSION => return self.version(fields, reply),
            // Each request has been answered before the next is read.
            kind::FLUSH => return Ok(()),
            _ if self.read_only && CHANGING.contains(&kind) => return Err(Errno::ROFS),
            _ => {}
        }
        let number = fields.u32()?;
        if kind == kind::ATTACH {
            let _unused = (fields.u32()?, fields.text()?, fields.text()?);
            reply.qid(self.qid(&self.root));
            return self.keep(number, Fid { node: self.root.clone(), uid: fields.u32()? });
        }
        let fid = self.fid(number)?;
        let node = &*fid.node;
        match kind {
            kind::WALK => self.walk(fid, fields, reply),
            kind::CLUNK => self.fids.remove(&number).map(drop).ok_or(Errno::BADF),
            kind::OPEN | kind::CREATE => {
                let node = match kind {
                    kind::OPEN => self.open(node, fields.u32()?)?,
                    _ => self.create(&fid, fields)?,
                };
                reply.qid(self.qid(&node));
                reply.0.put_u32_le(0);
                self.keep(number, Fid { node: node.into(), ..fid })
            }
            kind::MKDIR | kind::SYMLINK | kind::MKNOD => {
                self.make(kind, &fid, fields).map(|node| reply.qid(self.qid(&node)))
            }
            kind::READ => read(node, fields.u64()?, fields.u32()?, reply),
            kind::WRITE => {
                let offset = fields.u64()?;
                let count = fields.u32()?;
                let written = rustix::io::pwrite(&node.fd, fields.bytes(count as usize)?, offset);
                written.map(|count| reply.0.put_u32_le(count as u32))
            }
            kind::READDIR => self.read_folder(node, fields.u64()?, fields.u32()?, reply),
            kind::READLINK => {
                fs::readlinkat(&node.fd, "", Vec::new()).map(|it| reply.text(it.as_bytes()))
            }
            kind::GETATTR => self.attributes(node, reply),
            kind::SETATTR => self.set_attributes(node, fields),
            kind::STATFS => space(node, reply),
            kind::FSYNC => fs::fsync(&node.fd),
            kind::LINK => self.fid(fields.u32()?)?.node.link_into(node, fields.name()?),
            kind::RENAMEAT => {
                let old = fields.name()?.as_bytes();
                let folder = self.fid(fields.u32()?)?.node;
                fs::renameat(&node.fd, old, &folder.fd, fields.name()?.as_bytes())
            }
            kind::UNLINKAT => {
                let name = fields.name()?.as_bytes();
                let is_folder = fields.u32()? & REMOVE_FOLDER != 0;
                let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                fs::unlinkat(&node.fd, name, flags)
            }
            // The guest's kernel keeps locks among its own processes. It gets none on the host.
            kind::LOCK => {
                reply.0.put_u8(0);
                Ok(())
            }
            kind::GETLOCK => {
                fields.u8()?;
                reply.0.put_u8(UNLOCKED);
                reply.0.put_slice(fields.0);
                Ok(())
            }
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    fn version(&mut self, fields: &mut Fields, reply: &mut Reply) -> Result<(), Errno> {
        self.fids.clear();
        reply.0.put_u32_le(fields.u32()?.min(MAX_MESSAGE_BYTES));
        reply.text(if fields.text()? == VERSION { VERSION } else { b"unknown" });
        Ok(())
    }

    fn fid(&self, number: u32) -> Result<Fid, Errno> {
        self.fids.get(&number).cloned().ok_or(Errno::BADF)
    }

    fn keep(&mut self, number: u32, fid: Fid) -> Result<(), Errno> {
        if self.fids.len() >= self.max_fids && !self.fids.contains_key(&number) {
            return Err(Errno::NFILE);
        }
        self.fids.insert(number, fid);
        Ok(())
    }

    fn qid(&self, node: &Node) -> Qid {
        self.qid_of(node.kind, node.device, node.inode)
    }

    fn qid_of(&self, kind: FileType, device: u64, inode: u64) -> Qid {
        let kind = match kind {
            FileType::Directory => 0x80,
            FileType::Symlink => 0x02,
            _ => 0,
        };
        // A file system that is mounted within the share has inode numbers of its own.
        Qid { kind, path: inode ^ (device ^ self.root.device).reverse_bits() }
    }

    fn walk(&mut self, mut fid: Fid, fields: &mut Fields, reply: &mut Reply) -> Result<(), Errno> {
        let number = fields.u32()?;
        let steps = Some(fields.u16()?).filter(|steps| *steps <= MAX_WALK).ok_or(Errno::INVAL)?;
        reply.0.put_u16_le(steps);
        for _ in 0..steps {
            fid.node = fid.node.child(fields.name()?)?.into();
            reply.qid(self.qid(&fid.node));
        }
        self.keep(number, fid)
    }

    fn open(&self, node: &Node, flags: u32) -> Result<Node, Errno> {
        match open_flags(flags) {
            flags if self.read_only && is_for_writing(flags) => Err(Errno::ROFS),
            flags => node.open(flags),
        }
    }

    fn create(&self, folder: &Fid, fields: &mut Fields) -> Result<Node, Errno> {
        let name = fields.name()?;
        let flags = fields.u32()?;
        let mode = fields.u32()?;
        let gid = fields.u32()?;
        match folder.node.create(name, open_flags(flags)) {
            Err(Errno::EXIST) if flags & OPEN_EXCLUSIVE == 0 => {
                self.open(&folder.node.child(name)?, flags)
            }
            created => self.adopt(created?, Some(mode), folder.uid, gid),
        }
    }

    fn make(&self, kind: u8, folder: &Fid, fields: &mut Fields) -> Result<Node, Errno> {
        let name: Name = fields.name()?;
        let at = &folder.node.fd;
        let mode = match kind {
            kind::SYMLINK => fs::symlinkat(fields.text()?, at, name.as_bytes()).map(|()| None)?,
            kind::MKDIR => {
                let mode = fields.u32()?;
                fs::mkdirat(at, name.as_bytes(), Mode::RWXU).map(|()| Some(mode))?
            }
            _ => {
                let mode = fields.u32()?;
                let _device = fields.u64()?;
                let kind = FileType::from_raw_mode(mode);
                if !matches!(kind, FileType::Fifo | FileType::Socket | FileType::RegularFile) {
                    return Err(Errno::PERM);
                }
                fs::mknodat(at, name.as_bytes(), kind, Mode::RUSR, 0).map(|()| Some(mode))?
            }
        };
        self.adopt(folder.node.child(name)?, mode, folder.uid, fields.u32()?)
    }

    /// Gives a new file its owner and its mode, which the host's umask has no say in. Some file
    /// systems have neither, and the file is there all the same.
    fn adopt(&self, node: Node, mode: Option<u32>, uid: u32, gid: u32) -> Result<Node, Errno> {
        if self.shown_owner.is_none() {
            let _ = node.set_owner(uid, gid);
        }
        mode.map(|mode| node.set_mode(mode));
        Ok(node)
    }

    fn read_folder(
        &self,
        node: &Node,
        from: u64,
        most: u32,
        reply: &mut Reply,
    ) -> Result<(), Errno> {
        fs::seek(&node.fd, SeekFrom::Start(from))?;
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut entries = RawDir::new(&node.fd, &mut buffer);
        let mut room = most.min(MAX_DATA_BYTES) as usize;
        reply.counted(|reply| {
            while let Some(entry) = entries.next().transpose()? {
                let name = entry.file_name().to_bytes();
                let Some(left) = room.checked_sub(ENTRY_BYTES + name.len()) else { break };
                room = left;
                let kind = entry.file_type();
                reply.qid(self.qid_of(kind, node.device, entry.ino()));
                reply.0.put_u64_le(entry.next_entry_cookie());
                reply.0.put_u8(if kind == FileType::Unknown {
                    0
                } else {
                    (kind.as_raw_mode() >> 12) as u8
                });
                reply.text(name);
            }
            Ok(())
        })
    }

    fn attributes(&self, node: &Node, reply: &mut Reply) -> Result<(), Errno> {
        let stat = node.stat()?;
        let (uid, gid) = self.shown_owner.unzip();
        reply.0.put_u64_le(BASIC_ATTRIBUTES);
        reply.qid(self.qid(node));
        reply.0.put_u32_le(stat.st_mode);
        reply
            .0
            .put_u32_le(uid.filter(|_| stat.st_uid == geteuid().as_raw()).unwrap_or(stat.st_uid));
        reply
            .0
            .put_u32_le(gid.filter(|_| stat.st_gid == getegid().as_raw()).unwrap_or(stat.st_gid));
        let sizes = [stat.st_size, stat.st_blksize, stat.st_blocks].map(|it| it as u64);
        let times = [
            (stat.st_atime, stat.st_atime_nsec),
            (stat.st_mtime, stat.st_mtime_nsec),
            (stat.st_ctime, stat.st_ctime_nsec),
        ];
        let times =
            times.into_iter().flat_map(|(seconds, nanoseconds)| [seconds as u64, nanoseconds]);
        let numbers = [stat.st_nlink, stat.st_rdev].into_iter().chain(sizes).chain(times);
        // The time of birth, a generation and a version follow, and are not valid.
        numbers.chain([0; 4]).for_each(|number| reply.0.put_u64_le(number));
        Ok(())
    }

    fn set_attributes(&self, node: &Node, fields: &mut Fields) -> Result<(), Errno> {
        let valid = fields.u32()?;
        let has = |bit| valid & bit != 0;
        let mode = fields.u32()?;
        let mut id = |bit| fields.u32().map(|id| if has(bit) { id } else { u32::MAX });
        let uid = id(set::UID)?;
        let gid = id(set::GID)?;
        let size = fields.u64()?;
        let mut time = |(is_set, is_given)| {
            let tv_sec = fields.u64()? as i64;
            let tv_nsec = match (has(is_set), has(is_given), fields.u64()?) {
                (false, ..) => fs::UTIME_OMIT,
                (true, false, _) => fs::UTIME_NOW,
                (true, true, nanoseconds) => nanoseconds as i64,
            };
            Ok::<_, Errno>(Timespec { tv_sec, tv_nsec })
        };
        let times = Timestamps {
            last_access: time(set::ACCESSED)?,
            last_modification: time(set::MODIFIED)?,
        };

        if has(set::SIZE) {
            // A file that is open for writing can be cut, whatever its mode is by now.
            let reopened = |_| fs::ftruncate(node.open(OFlags::WRONLY)?.fd, size);
            fs::ftruncate(&node.fd, size).or_else(reopened)?;
        }
        if has(set::UID | set::GID) && self.shown_owner.is_none() {
            node.set_owner(uid, gid)?;
        }
        if has(set::MODE) {
            node.set_mode(mode)?;
        }
        // Cutting a file has set its time, and may be allowed where this is not.
        if has(set::ACCESSED.0 | set::MODIFIED.1) || has(set::MODIFIED.0) && !has(set::SIZE) {
            node.set_times(&times)?;
        }
        Ok(())
    }
}

fn open_flags(flags: u32) -> OFlags {
    OPEN_FLAGS.into_iter().filter(|(bit, _)| flags & bit != 0).map(|(_, flag)| flag).collect()
}

fn read(node: &Node, offset: u64, most: u32, reply: &mut Reply) -> Result<(), Errno> {
    reply.counted(|Reply(bytes)| {
        let at = bytes.len();
        bytes.resize(at + most.min(MAX_DATA_BYTES) as usize, 0);
        rustix::io::pread(&node.fd, &mut bytes[at..], offset)
            .map(|count| bytes.truncate(at + count))
    })
}

fn space(node: &Node, reply: &mut Reply) -> Result<(), Errno> {
    const V9FS_MAGIC: u32 = 0x0102_1997;
    let it = fs::fstatvfs(&node.fd)?;
    reply.0.put_u32_le(V9FS_MAGIC);
    reply.0.put_u32_le(it.f_frsize as u32);
    let counts = [it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree, 0];
    counts.into_iter().for_each(|count| reply.0.put_u64_le(count));
    reply.0.put_u32_le(it.f_namemax as u32);
    Ok(())
}
