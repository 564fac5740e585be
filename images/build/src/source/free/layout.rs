//! Where an ext4 file system keeps its bitmaps, and what its superblock says of its state. ext2 and
//! ext3 are read alike.
//!
//! Offsets and flags are those of the kernel's `Documentation/filesystems/ext4`.

use std::io;
use std::ops::Range;

use byteorder::{ByteOrder as _, LE};

use super::Disk;
use super::checksums::Checksums;

const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u64 = 0xef53;
const MAX_BLOCK_SHIFT: u64 = 6;
const STATE_CLEAN: u64 = 1;
const BLOCK_UNINIT: u64 = 0x2;

const COMPAT_SPARSE_SUPER2: u64 = 0x200;

const INCOMPAT_RECOVER: u64 = 0x4;
const INCOMPAT_JOURNAL_DEV: u64 = 0x8;
const INCOMPAT_META_BG: u64 = 0x10;
const INCOMPAT_64BIT: u64 = 0x80;
/// filetype, recover, meta_bg, extents, 64bit, mmp, flex_bg, ea_inode, csum_seed, largedir,
/// inline_data, encrypt and casefold.
const INCOMPAT_KNOWN: u64 = 0x3_e7d6;

const RO_SPARSE_SUPER: u64 = 0x1;
const RO_BIGALLOC: u64 = 0x200;
const RO_ORPHAN_PRESENT: u64 = 0x1_0000;
/// sparse_super, large_file, btree_dir, huge_file, gdt_csum, dir_nlink, extra_isize, quota,
/// bigalloc, metadata_csum, read-only, project, shared_blocks and verity.
const RO_KNOWN: u64 = 0xf77f;

#[derive(Debug, thiserror::Error)]
pub(super) enum Ext4Error {
    /// So badly that its bitmaps cannot be found.
    #[error("{0}")]
    Damaged(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// `None` if no such file system starts at `start`.
pub(super) fn read_superblock(disk: &Disk, start: u64) -> io::Result<Option<[u8; 1024]>> {
    let mut bytes = [0; 1024];
    disk.read_bytes(start + SUPERBLOCK_OFFSET, &mut bytes)?;
    // One disk of other data in 65,536 has the magic. It has no sensible block size or revision.
    let is_ext = LE::read_uint(&bytes[0x38..], 2) == MAGIC
        && (LE::read_uint(&bytes[0x18..], 4) <= MAX_BLOCK_SHIFT
            || LE::read_uint(&bytes[0x4c..], 4) <= 1);
    let is_journal = LE::read_uint(&bytes[0x60..], 4) == INCOMPAT_JOURNAL_DEV;
    Ok((is_ext && !is_journal).then_some(bytes))
}

fn doubt_of(superblock: &[u8; 1024], checksums: &Checksums) -> Option<Hazard> {
    let incompat = LE::read_uint(&superblock[0x60..], 4);
    let ro = LE::read_uint(&superblock[0x64..], 4);
    Some(if incompat & INCOMPAT_RECOVER != 0 {
        Hazard::NotClean("it is mounted, or its journal needs recovery")
    } else if LE::read_uint(&superblock[0x3a..], 2) != STATE_CLEAN {
        Hazard::NotClean("it is mounted, was not unmounted, or has errors")
    } else if LE::read_uint(&superblock[0xe8..], 4) != 0 || ro & RO_ORPHAN_PRESENT != 0 {
        Hazard::NotClean("it has orphaned files")
    } else if incompat & !INCOMPAT_KNOWN != 0 || ro & !RO_KNOWN != 0 {
        Hazard::UnknownFeature
    } else if !checksums.match_superblock(superblock) {
        Hazard::NotClean("its superblock has a wrong checksum")
    } else {
        return None;
    })
}

/// Why blocks that a file system calls free may be needed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Hazard {
    #[error("it is not clean ({0}). Unmount it and run e2fsck -f on it")]
    NotClean(&'static str),
    #[error("it has features that Rekindle does not know. Zero them with its own tools")]
    UnknownFeature,
    #[error("a verity hash tree covers it. Zero them before the tree is made")]
    Verity,
    #[error("it overlaps another partition or file system. Remove the stale one with wipefs")]
    Overlap,
}

/// A superblock whose numbers fit each other and its volume. Sizes are in the file system's blocks.
pub(super) struct Layout {
    /// On the disk, in bytes.
    start: u64,
    block_bytes: u64,
    pub blocks: u64,
    /// Where group 0 starts.
    pub first_block: u64,
    /// A bit of a bitmap stands for a cluster, which is one block except under bigalloc.
    pub cluster: u64,
    pub group: u64,
    inode_table: u64,
    descriptor_bytes: u64,
    reserved_descriptor_blocks: u64,
    /// Blocks of descriptors from this one on lie in the groups that they describe.
    first_meta_group: Option<u64>,
    backups: Backups,
    pub checksums: Checksums,
    pub hazard: Option<Hazard>,
}

/// Which groups hold a copy of the superblock.
enum Backups {
    All,
    Sparse,
    Listed([u64; 2]),
}

impl Layout {
    pub fn read(disk: &Disk, volume: &Range<u64>) -> Result<Option<Self>, Ext4Error> {
        let Some(bytes) = read_superblock(disk, volume.start)? else { return Ok(None) };
        let short = |at| LE::read_uint(&bytes[at..], 2);
        let long = |at| LE::read_uint(&bytes[at..], 4);
        let compat = long(0x5c);
        let incompat = long(0x60);
        let ro = long(0x64);

        let impossible = Ext4Error::Damaged("its superblock is damaged");
        let block_shift = long(0x18);
        let cluster_shift = if ro & RO_BIGALLOC != 0 { long(0x1c) } else { block_shift };
        if block_shift > MAX_BLOCK_SHIFT || !(block_shift..=20).contains(&cluster_shift) {
            return Err(impossible);
        }
        let wide = incompat & INCOMPAT_64BIT != 0;
        let block_bytes = 1024 << block_shift;
        let inode_bytes = if long(0x4c) == 0 { 128 } else { short(0x58) };
        let checksums = Checksums::of(&bytes);
        let layout = Self {
            start: volume.start,
            block_bytes,
            blocks: long(0x4) | if wide { long(0x150) << 32 } else { 0 },
            first_block: long(0x14),
            cluster: 1 << (cluster_shift - block_shift),
            group: long(0x20),
            inode_table: (long(0x28) * inode_bytes).div_ceil(block_bytes),
            descriptor_bytes: if wide { short(0xfe) } else { 32 },
            reserved_descriptor_blocks: short(0xce),
            first_meta_group: (incompat & INCOMPAT_META_BG != 0).then(|| long(0x104)),
            backups: match (compat & COMPAT_SPARSE_SUPER2, ro & RO_SPARSE_SUPER) {
                (0, 0) => Backups::All,
                (0, _) => Backups::Sparse,
                _ => Backups::Listed([long(0x24c), long(0x250)]),
            },
            hazard: doubt_of(&bytes, &checksums),
            checksums,
        };
        if layout.blocks > (volume.end - volume.start) / block_bytes {
            return Err(Ext4Error::Damaged("it is larger than the disk or its partition"));
        }
        let fits = layout.first_block == u64::from(block_bytes * layout.cluster == 1024)
            && layout.first_block < layout.blocks
            && layout.group.is_multiple_of(8 * layout.cluster)
            && (256..=8 * block_bytes * layout.cluster).contains(&layout.group)
            && (1..=layout.group).contains(&layout.inode_table)
            && layout.descriptor_bytes.is_power_of_two()
            && (if wide { 64 } else { 32 }..=1024).contains(&layout.descriptor_bytes);
        if fits { Ok(Some(layout)) } else { Err(impossible) }
    }

    /// On the disk, in bytes.
    pub fn offset_of(&self, block: u64) -> u64 {
        self.start + block * self.block_bytes
    }

    pub fn groups(&self) -> u64 {
        (self.blocks - self.first_block).div_ceil(self.group)
    }

    pub fn blocks_of(&self, group: u64) -> Range<u64> {
        let start = self.first_block + group * self.group;
        start..self.blocks.min(start + self.group)
    }

    /// The clusters that `blocks` touch, which must lie in the groups.
    pub fn clusters(&self, blocks: Range<u64>) -> Range<u64> {
        (blocks.start - self.first_block) / self.cluster
            ..(blocks.end - self.first_block).div_ceil(self.cluster)
    }

    fn has_superblock(&self, group: u64) -> bool {
        let is_power = |base: u64| base.pow(group.ilog(base)) == group;
        group == 0
            || match self.backups {
                Backups::All => true,
                Backups::Sparse => [3, 5, 7].into_iter().any(is_power),
                Backups::Listed(groups) => groups.contains(&group),
            }
    }

    /// The first block of `group` after its superblock, if it has one.
    fn after_superblock(&self, group: u64) -> u64 {
        match group {
            0 => SUPERBLOCK_OFFSET / self.block_bytes + 1,
            _ => self.blocks_of(group).start + u64::from(self.has_superblock(group)),
        }
    }

    fn descriptors_per_block(&self) -> u64 {
        self.block_bytes / self.descriptor_bytes
    }

    fn is_in_meta_group(&self, group: u64) -> bool {
        self.first_meta_group.is_some_and(|first| group / self.descriptors_per_block() >= first)
    }

    /// The copies of the superblock and of descriptors that `group` starts with.
    pub fn head(&self, group: u64) -> Range<u64> {
        let per_block = self.descriptors_per_block();
        let descriptors = if self.is_in_meta_group(group) {
            [0, 1, per_block - 1].contains(&(group % per_block)).into()
        } else if self.has_superblock(group) {
            let all = self.groups().div_ceil(per_block) + self.reserved_descriptor_blocks;
            self.first_meta_group.unwrap_or(all)
        } else {
            0
        };
        let blocks = self.blocks_of(group);
        blocks.start..blocks.end.min(self.after_superblock(group) + descriptors)
    }

    pub fn descriptor(&self, disk: &Disk, group: u64) -> Result<Descriptor, Ext4Error> {
        let index = group / self.descriptors_per_block();
        let slot = group % self.descriptors_per_block();
        let block = match self.is_in_meta_group(group) {
            true => self.after_superblock(group - slot),
            false => self.after_superblock(0) + index,
        };
        // The upper halves stay zero where descriptors are short.
        let mut bytes = [0; 1024];
        let stored = ..self.descriptor_bytes as usize;
        disk.read_bytes(self.offset_of(block) + slot * self.descriptor_bytes, &mut bytes[stored])?;
        let blocks = |at: usize, length: u64| {
            let start =
                LE::read_uint(&bytes[at..], 4) | LE::read_uint(&bytes[at + 0x20..], 4) << 32;
            let inside = start > self.first_block && start.saturating_add(length) <= self.blocks;
            inside
                .then(|| start..start + length)
                .ok_or(Ext4Error::Damaged("a group's descriptor is damaged"))
        };
        Ok(Descriptor {
            block_bitmap: blocks(0x0, 1)?,
            inode_bitmap: blocks(0x4, 1)?,
            inode_table: blocks(0x8, self.inode_table)?,
            free_clusters: LE::read_uint(&bytes[0xc..], 2) | LE::read_uint(&bytes[0x2c..], 2) << 16,
            // Without checksums, a group's flags mean nothing.
            has_bitmap: matches!(self.checksums, Checksums::None)
                || LE::read_uint(&bytes[0x12..], 2) & BLOCK_UNINIT == 0,
            bytes: bytes[stored].to_vec(),
        })
    }
}

pub(super) struct Descriptor {
    pub block_bitmap: Range<u64>,
    pub inode_bitmap: Range<u64>,
    pub inode_table: Range<u64>,
    pub free_clusters: u64,
    /// If not, the bitmap's block holds anything, and only metadata lies in the group.
    pub has_bitmap: bool,
    /// As it is stored.
    pub bytes: Vec<u8>,
}
