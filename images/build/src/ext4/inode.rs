//! The bytes of one inode.

use super::extents::ROOT_SIZE;
use super::{Attributes, BLOCK_BYTES, Kind, PutLe, Time};

pub(super) const SIZE: usize = 256;
/// The fields beyond the first 128 bytes. Extended attributes may follow them.
pub(super) const EXTRA_SIZE: u16 = 32;
pub(super) const TYPE_FILE: u16 = 0o100_000;
pub(super) const FLAG_INDEXED: u32 = 0x1000;
pub(super) const FLAG_EXTENTS: u32 = 0x8_0000;

/// What an inode says about its content.
pub(super) struct InodeData {
    pub size: u64,
    pub blocks: u64,
    pub flags: u32,
    /// The root of an extent tree, a short link's target, or a device number.
    pub map: [u8; ROOT_SIZE],
}

impl InodeData {
    pub fn inline(size: usize, bytes: &[u8]) -> Self {
        let mut map = [0; ROOT_SIZE];
        map.put(0, bytes);
        Self { size: size as u64, blocks: 0, flags: 0, map }
    }

    pub fn device(major: u32, minor: u32) -> Self {
        let words = match major < 256 && minor < 256 {
            true => [major << 8 | minor, 0],
            false => [0, minor & 0xff | major << 8 | (minor & !0xff) << 12],
        };
        Self::inline(0, words.map(u32::to_le_bytes).as_flattened())
    }
}

/// The type as an inode's mode has it, and as a folder's entry has it.
pub(super) fn types(kind: &Kind) -> (u16, u8) {
    match kind {
        Kind::File(_) => (TYPE_FILE, 1),
        Kind::Folder => (0o040_000, 2),
        Kind::CharDevice { .. } => (0o020_000, 3),
        Kind::BlockDevice { .. } => (0o060_000, 4),
        Kind::Fifo => (0o010_000, 5),
        Kind::Socket => (0o140_000, 6),
        Kind::Symlink(_) => (0o120_000, 7),
    }
}

/// `store` writes a block, and returns its number.
pub(super) fn encode<E>(
    file_type: u16,
    attributes: &Attributes,
    links: u16,
    body: &InodeData,
    store: impl FnOnce(&[u8]) -> Result<u32, E>,
) -> Result<[u8; SIZE], E> {
    let mut inode = [0; SIZE];
    let mut blocks = body.blocks;
    if !attributes.xattrs.put_in_inode(&mut inode[128 + usize::from(EXTRA_SIZE)..]) {
        inode.put32(0x68, store(&attributes.xattrs.block())?);
        blocks += 1;
    }
    inode.put16(0x0, file_type | (attributes.mode & 0o7777) as u16);
    for (id, low, high) in [(attributes.uid, 0x2, 0x78), (attributes.gid, 0x18, 0x7a)] {
        inode.put16(low, id as u16);
        inode.put16(high, (id >> 16) as u16);
    }
    inode.put32(0x4, body.size as u32);
    inode.put32(0x6c, (body.size >> 32) as u32);
    // Access, change, modification and creation.
    let (seconds, extra) = time(attributes.modified);
    for (seconds_at, extra_at) in [(0x8, 0x8c), (0xc, 0x84), (0x10, 0x88), (0x90, 0x94)] {
        inode.put32(seconds_at, seconds);
        inode.put32(extra_at, extra);
    }
    inode.put16(0x1a, links);
    inode.put32(0x1c, (blocks * (BLOCK_BYTES / 512)) as u32);
    inode.put32(0x20, body.flags);
    inode.put(0x28, &body.map);
    inode.put16(0x80, EXTRA_SIZE);
    Ok(inode)
}

/// Signed seconds; then nanoseconds, above two bits that add multiples of 2^32 seconds.
fn time(time: Time) -> (u32, u32) {
    // e2fsck takes the last stretch, from the year 2310, for an old kernel's mistake.
    let seconds = time.seconds.clamp(i32::MIN.into(), (2 << 32) + i64::from(i32::MAX));
    let epoch = (seconds - i64::from(seconds as i32)) >> 32;
    (seconds as u32, time.nanoseconds.min(999_999_999) << 2 | epoch as u32)
}
