//! The encoding of 9P2000.L: little-endian numbers, and texts behind their lengths.

use bytes::BufMut;
use rustix::io::Errno;

pub const MAX_MESSAGE_BYTES: u32 = 512 << 10;
/// A size, a type and a tag.
const HEADER_BYTES: usize = 7;
/// The most that a read returns, behind its count.
pub const MAX_DATA_BYTES: u32 = MAX_MESSAGE_BYTES - HEADER_BYTES as u32 - 4;

/// The types of requests. That of a reply is one more.
pub mod kind {
    pub const ERROR: u8 = 6;
    pub const STATFS: u8 = 8;
    pub const OPEN: u8 = 12;
    pub const CREATE: u8 = 14;
    pub const SYMLINK: u8 = 16;
    pub const MKNOD: u8 = 18;
    pub const READLINK: u8 = 22;
    pub const GETATTR: u8 = 24;
    pub const SETATTR: u8 = 26;
    pub const READDIR: u8 = 40;
    pub const FSYNC: u8 = 50;
    pub const LOCK: u8 = 52;
    pub const GETLOCK: u8 = 54;
    pub const LINK: u8 = 70;
    pub const MKDIR: u8 = 72;
    pub const RENAMEAT: u8 = 74;
    pub const UNLINKAT: u8 = 76;
    pub const VERSION: u8 = 100;
    pub const ATTACH: u8 = 104;
    pub const FLUSH: u8 = 108;
    pub const WALK: u8 = 110;
    pub const READ: u8 = 116;
    pub const WRITE: u8 = 118;
    pub const CLUNK: u8 = 120;
}

/// One step within a folder, which cannot lead out of it.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }
}

/// What is left of a request.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Errno> {
        self.0.split_off(..count).ok_or(Errno::PROTO)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Errno> {
        self.bytes(N)?.try_into().map_err(|_| Errno::PROTO)
    }

    pub fn u8(&mut self) -> Result<u8, Errno> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Errno> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Errno> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Errno> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn text(&mut self) -> Result<&'a [u8], Errno> {
        let length = self.u16()?;
        self.bytes(length.into())
    }

    pub fn name(&mut self) -> Result<Name<'a>, Errno> {
        match self.text()? {
            b"" | b"." | b".." => Err(Errno::INVAL),
            name if name.contains(&b'/') => Err(Errno::INVAL),
            name => Ok(Name(name)),
        }
    }
}

/// How the guest tells files apart.
#[derive(Clone, Copy)]
pub struct Qid {
    pub kind: u8,
    pub path: u64,
}

#[derive(Default)]
pub struct Reply(pub Vec<u8>);

impl Reply {
    pub fn begin(&mut self, request_kind: u8, tag: u16) {
        self.0.clear();
        self.0.put_u32_le(0);
        self.0.put_u8(request_kind.wrapping_add(1));
        self.0.put_u16_le(tag);
    }

    pub fn text(&mut self, text: &[u8]) {
        self.0.put_u16_le(text.len() as u16);
        self.0.put_slice(text);
    }

    /// Version 0 tells Linux not to cache the file's content.
    pub fn qid(&mut self, qid: Qid) {
        self.0.put_u8(qid.kind);
        self.0.put_u32_le(0);
        self.0.put_u64_le(qid.path);
    }

    /// Puts the length of what `fill` adds before it.
    pub fn counted(
        &mut self,
        fill: impl FnOnce(&mut Self) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let at = self.0.len();
        self.0.put_u32_le(0);
        fill(self)?;
        let count = (self.0.len() - at - 4) as u32;
        self.0[at..at + 4].copy_from_slice(&count.to_le_bytes());
        Ok(())
    }

    pub fn finish(&mut self) -> &[u8] {
        let size = self.0.len() as u32;
        self.0[..4].copy_from_slice(&size.to_le_bytes());
        &self.0
    }
}
