//! Tells which file system starts at a place on a disk, and how large it claims to be.

use byteorder::{BE, ByteOrder as _, LE};

use crate::Disk;

/// Linux's largest ext4 block is 64 KiB.
pub(crate) const MAX_LOG_BLOCK_KIB: u64 = 6;
const EXT4_64BIT: u64 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystemType {
    /// Or ext2, or ext3.
    Ext4,
    Xfs,
    Btrfs,
    Fat,
    Squashfs,
    Erofs,
    Iso9660,
}

impl FileSystemType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "XFS",
            Self::Btrfs => "btrfs",
            Self::Fat => "FAT",
            Self::Squashfs => "squashfs",
            Self::Erofs => "EROFS",
            Self::Iso9660 => "ISO 9660",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Superblock {
    pub kind: FileSystemType,
    /// In bytes. `None` if only the magic fits, as it does in one disk of noise in 65,536 for ext4.
    pub size: Option<u64>,
}

impl Superblock {
    /// What cannot be read counts as no file system.
    pub fn read(disk: &dyn Disk, offset: u64) -> Option<Self> {
        let sector = |at: u64| {
            let mut bytes = [0; 512];
            disk.read(offset.saturating_add(at), &mut bytes).ok().map(|()| bytes)
        };
        let first = sector(0)?;
        let third = sector(1024)?;
        xfs(&first)
            .or_else(|| squashfs(&first))
            .or_else(|| erofs(&third))
            .or_else(|| ext4(&third).filter(|found| found.size.is_some()))
            .or_else(|| fat(&first))
            .or_else(|| btrfs(&sector(64 << 10)?))
            .or_else(|| iso9660(&sector(32 << 10)?))
            .or_else(|| ext4(&third))
    }

    fn of(kind: FileSystemType, blocks: u64, block_size: u64) -> Self {
        Self { kind, size: Some(blocks.saturating_mul(block_size)) }
    }
}

fn ext4(bytes: &[u8]) -> Option<Superblock> {
    let word = |at: usize| LE::read_uint(&bytes[at..], 4);
    let high = if word(0x60) & EXT4_64BIT != 0 { word(0x150) << 32 } else { 0 };
    let block_size = (word(0x18) <= MAX_LOG_BLOCK_KIB).then(|| 1024 << word(0x18));
    let size = block_size.map(|block_size| (high | word(4)).saturating_mul(block_size));
    (bytes[0x38..0x3a] == [0x53, 0xef]).then_some(Superblock { kind: FileSystemType::Ext4, size })
}

fn xfs(bytes: &[u8]) -> Option<Superblock> {
    let block_size = BE::read_uint(&bytes[4..], 4);
    (bytes.starts_with(b"XFSB") && block_size.is_power_of_two())
        .then(|| Superblock::of(FileSystemType::Xfs, BE::read_u64(&bytes[8..]), block_size))
}

/// The size is this device's, since the file system may have others.
fn btrfs(bytes: &[u8]) -> Option<Superblock> {
    bytes[0x40..]
        .starts_with(b"_BHRfS_M")
        .then(|| Superblock::of(FileSystemType::Btrfs, LE::read_u64(&bytes[0xd1..]), 1))
}

/// It has no magic, so each field of its parameter block must be sensible.
fn fat(bytes: &[u8]) -> Option<Superblock> {
    let short = |at: usize| LE::read_uint(&bytes[at..], 2);
    let sector_size = short(11);
    let is_fat = matches!(bytes[0], 0xeb | 0xe9)
        && matches!(sector_size, 512 | 1024 | 2048 | 4096)
        && bytes[13].is_power_of_two()
        && short(14) > 0
        && matches!(bytes[16], 1 | 2)
        && matches!(bytes[21], 0xf0 | 0xf8..);
    let sectors = if short(19) > 0 { short(19) } else { LE::read_uint(&bytes[32..], 4) };
    is_fat.then(|| Superblock::of(FileSystemType::Fat, sectors, sector_size))
}

fn squashfs(bytes: &[u8]) -> Option<Superblock> {
    (bytes.starts_with(b"hsqs") && LE::read_u16(&bytes[28..]) == 4)
        .then(|| Superblock::of(FileSystemType::Squashfs, LE::read_u64(&bytes[40..]), 1))
}

fn erofs(bytes: &[u8]) -> Option<Superblock> {
    let blocks = LE::read_uint(&bytes[36..], 4);
    (bytes.starts_with(&[0xe2, 0xe1, 0xf5, 0xe0]) && (9..=16).contains(&bytes[12]))
        .then(|| Superblock::of(FileSystemType::Erofs, blocks, 1 << bytes[12]))
}

fn iso9660(bytes: &[u8]) -> Option<Superblock> {
    let blocks = LE::read_uint(&bytes[80..], 4);
    let block_size = LE::read_uint(&bytes[128..], 2);
    bytes
        .starts_with(b"\x01CD001")
        .then(|| Superblock::of(FileSystemType::Iso9660, blocks, block_size))
}
