//! Finds which blocks of an ext4 file system are in use, from its bitmaps.
//!
//! Calling a used block free would destroy data, so any doubt is a refusal: a feature that is not
//! known here, a file system that is not clean, or a group whose bitmap disagrees with its count.
//! Offsets and flags are those of the kernel's `Documentation/filesystems/ext4`.

use std::io;
use std::ops::Range;

use super::Disk;

const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u64 = 0xef53;
const STATE_CLEAN: u64 = 1;
const BLOCK_UNINIT: u64 = 0x2;

const COMPAT_SPARSE_SUPER2: u64 = 0x200;

const INCOMPAT_RECOVER: u64 = 0x4;
const INCOMPAT_META_BG: u64 = 0x10;
const INCOMPAT_64BIT: u64 = 0x80;
/// Those that ext2 and ext3 may have: filetype, recover and meta_bg.
const INCOMPAT_EXT3: u64 = 0x16;
/// Also extents, 64bit, mmp, flex_bg, ea_inode, csum_seed, largedir, inline_data, encrypt, casefold.
const INCOMPAT_KNOWN: u64 = INCOMPAT_EXT3 | 0x3_e7c0;

const RO_SPARSE_SUPER: u64 = 0x1;
/// gdt_csum and metadata_csum. Without one, a group's flags mean nothing.
const RO_GROUP_CHECKSUMS: u64 = 0x410;
const RO_BIGALLOC: u64 = 0x200;
const RO_ORPHAN_PRESENT: u64 = 0x1_0000;
/// sparse_super, large_file and btree_dir.
const RO_EXT3: u64 = 0x7;
/// Also huge_file, gdt_csum, dir_nlink, extra_isize, quota, bigalloc, metadata_csum, read-only,
/// project, shared_blocks and verity.
const RO_KNOWN: u64 = RO_EXT3 | 0xf778;

#[derive(Debug, thiserror::Error)]
pub(super) enum Ext4Error {
    #[error("it is not an ext4 file system; leave out --zero-free")]
    NotExt4,
    #[error("its file system has features that --zero-free does not know; leave that out")]
    UnknownFeature,
    #[error(
        "its file system is not clean ({0}); unmount it and run e2fsck -f, or leave out --zero-free"
    )]
    NotClean(&'static str),
    #[error("cannot read its file system: {0}")]
    Io(#[from] io::Error),
}

/// A little-endian number.
fn number(bytes: &[u8], offset: usize, width: usize) -> u64 {
    bytes[offset..offset + width].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn superblock(disk: &Disk) -> Result<[u8; 1024], Ext4Error> {
    let mut bytes = [0; 1024];
    disk.read_bytes(SUPERBLOCK_OFFSET, &mut bytes)?;
    if number(&bytes, 0x38, 2) == MAGIC { Ok(bytes) } else { Err(Ext4Error::NotExt4) }
}

/// A superblock whose numbers fit each other and the disk. Sizes are in the file system's blocks.
struct Layout {
    block_bytes: u64,
    blocks: u64,
    /// Where group 0 starts.
    first_block: u64,
    /// A bit of a bitmap stands for a cluster, which is one block except under bigalloc.
    cluster: u64,
    group: u64,
    inode_table: u64,
    descriptor_bytes: u64,
    reserved_descriptor_blocks: u64,
    /// Blocks of descriptors from this one on lie in the groups that they describe.
    first_meta_group: Option<u64>,
    backups: Backups,
    flags_are_valid: bool,
}

/// Which groups hold a copy of the superblock.
enum Backups {
    All,
    Sparse,
    Listed([u64; 2]),
}

impl Layout {
    fn read(disk: &Disk) -> Result<Self, Ext4Error> {
        let bytes = superblock(disk)?;
        let (short, long) = (|at| number(&bytes, at, 2), |at| number(&bytes, at, 4));
        let (compat, incompat, ro) = (long(0x5c), long(0x60), long(0x64));
        if incompat & !INCOMPAT_EXT3 == 0 && ro & !RO_EXT3 == 0 {
            return Err(Ext4Error::NotExt4);
        }
        if short(0x3a) != STATE_CLEAN || incompat & INCOMPAT_RECOVER != 0 {
            return Err(Ext4Error::NotClean("it is mounted, was not unmounted, or has errors"));
        }
        if long(0xe8) != 0 || ro & RO_ORPHAN_PRESENT != 0 {
            return Err(Ext4Error::NotClean("it has orphaned files"));
        }
        if incompat & !INCOMPAT_KNOWN != 0 || ro & !RO_KNOWN != 0 {
            return Err(Ext4Error::UnknownFeature);
        }

        let impossible = Ext4Error::NotClean("its superblock is damaged");
        let block_shift = long(0x18);
        let cluster_shift = if ro & RO_BIGALLOC != 0 { long(0x1c) } else { block_shift };
        if block_shift > 6 || !(block_shift..=20).contains(&cluster_shift) {
            return Err(impossible);
        }
        let wide = incompat & INCOMPAT_64BIT != 0;
        let block_bytes = 1024 << block_shift;
        let layout = Self {
            block_bytes,
            blocks: long(0x4) | if wide { long(0x150) << 32 } else { 0 },
            first_block: long(0x14),
            cluster: 1 << (cluster_shift - block_shift),
            group: long(0x20),
            inode_table: (long(0x28) * short(0x58)).div_ceil(block_bytes),
            descriptor_bytes: if wide { short(0xfe) } else { 32 },
            reserved_descriptor_blocks: short(0xce),
            first_meta_group: (incompat & INCOMPAT_META_BG != 0).then(|| long(0x104)),
            backups: match (compat & COMPAT_SPARSE_SUPER2, ro & RO_SPARSE_SUPER) {
                (0, 0) => Backups::All,
                (0, _) => Backups::Sparse,
                _ => Backups::Listed([long(0x24c), long(0x250)]),
            },
            flags_are_valid: ro & RO_GROUP_CHECKSUMS != 0,
        };
        if layout.blocks > disk.geometry().size() / block_bytes {
            return Err(Ext4Error::NotClean("it is larger than the disk"));
        }
        let fits = layout.first_block == u64::from(block_bytes * layout.cluster == 1024)
            && layout.first_block < layout.blocks
            && layout.group.is_multiple_of(8 * layout.cluster)
            && (256..=8 * block_bytes * layout.cluster).contains(&layout.group)
            && (1..=layout.group).contains(&layout.inode_table)
            && layout.descriptor_bytes.is_power_of_two()
            && (if wide { 64 } else { 32 }..=1024).contains(&layout.descriptor_bytes);
        if fits { Ok(layout) } else { Err(impossible) }
    }

    fn groups(&self) -> u64 {
        (self.blocks - self.first_block).div_ceil(self.group)
    }

    fn blocks_of(&self, group: u64) -> Range<u64> {
        let start = self.first_block + group * self.group;
        start..self.blocks.min(start + self.group)
    }

    /// The clusters that `blocks` touch, which must lie in the groups.
    fn clusters(&self, blocks: Range<u64>) -> Range<u64> {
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
    fn head(&self, group: u64) -> Range<u64> {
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

    fn descriptor(&self, disk: &Disk, group: u64) -> Result<Descriptor, Ext4Error> {
        let (index, slot) =
            (group / self.descriptors_per_block(), group % self.descriptors_per_block());
        let block = match self.is_in_meta_group(group) {
            true => self.after_superblock(group - slot),
            false => self.after_superblock(0) + index,
        };
        // The upper halves stay zero where descriptors are short.
        let mut bytes = [0; 64];
        let offset = block * self.block_bytes + slot * self.descriptor_bytes;
        disk.read_bytes(offset, &mut bytes[..self.descriptor_bytes.min(64) as usize])?;
        let blocks = |at: usize, length: u64| {
            let start = number(&bytes, at, 4) | number(&bytes, at + 0x20, 4) << 32;
            let inside = start > self.first_block && start.saturating_add(length) <= self.blocks;
            inside
                .then(|| start..start + length)
                .ok_or(Ext4Error::NotClean("a group's descriptor is damaged"))
        };
        Ok(Descriptor {
            block_bitmap: blocks(0x0, 1)?,
            inode_bitmap: blocks(0x4, 1)?,
            inode_table: blocks(0x8, self.inode_table)?,
            free_clusters: number(&bytes, 0xc, 2) | number(&bytes, 0x2c, 2) << 16,
            has_bitmap: !self.flags_are_valid || number(&bytes, 0x12, 2) & BLOCK_UNINIT == 0,
        })
    }
}

struct Descriptor {
    block_bitmap: Range<u64>,
    inode_bitmap: Range<u64>,
    inode_table: Range<u64>,
    free_clusters: u64,
    /// If not, the bitmap's block holds anything, and only metadata lies in the group.
    has_bitmap: bool,
}

pub(super) struct Usage {
    layout: Layout,
    /// A bit for each cluster: 128 MiB at the very most.
    used: Vec<u8>,
}

impl Usage {
    pub fn read(disk: &Disk) -> Result<Self, Ext4Error> {
        let layout = Layout::read(disk)?;
        let clusters = layout.clusters(layout.first_block..layout.blocks).end;
        let mut used = vec![0; clusters.div_ceil(8) as usize];
        let bytes_of = |bits: &Range<u64>| (bits.start / 8) as usize..bits.end.div_ceil(8) as usize;

        let mut bitmap = Vec::new();
        let mut free_counts = Vec::new();
        for group in 0..layout.groups() {
            let descriptor = layout.descriptor(disk, group)?;
            if descriptor.has_bitmap {
                let part = &mut used[bytes_of(&layout.clusters(layout.blocks_of(group)))];
                bitmap.resize(part.len(), 0);
                disk.read_bytes(descriptor.block_bitmap.start * layout.block_bytes, &mut bitmap)?;
                part.iter_mut().zip(&bitmap).for_each(|(used, bits)| *used |= bits);
            }
            // These may lie in another group, which may have no bitmap.
            let Descriptor { block_bitmap, inode_bitmap, inode_table, .. } = descriptor;
            let metadata = [layout.head(group), block_bitmap, inode_bitmap, inode_table];
            for cluster in metadata.into_iter().flat_map(|blocks| layout.clusters(blocks)) {
                used[(cluster / 8) as usize] |= 1 << (cluster % 8);
            }
            free_counts.push(descriptor.free_clusters);
        }

        // The bits after the last cluster are not free ones.
        if let (Some(last), spare @ 1..) = (used.last_mut(), clusters % 8) {
            *last |= u8::MAX << spare;
        }
        for (group, expected) in (0..).zip(free_counts) {
            let part = &used[bytes_of(&layout.clusters(layout.blocks_of(group)))];
            if part.iter().map(|bits| u64::from(bits.count_zeros())).sum::<u64>() != expected {
                return Err(Ext4Error::NotClean(
                    "a bitmap disagrees with its count of free blocks",
                ));
            }
        }
        Ok(Self { layout, used })
    }

    /// The parts of `bytes` that are not free, in order. What lies before or after the file
    /// system's groups is not its to free.
    pub fn used_within(&self, bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Layout { block_bytes, first_block, blocks, cluster, .. } = self.layout;
        let is_used = move |block: &u64| {
            !(first_block..blocks).contains(block) || {
                let bit = (block - first_block) / cluster;
                self.used[(bit / 8) as usize] >> (bit % 8) & 1 == 1
            }
        };
        (bytes.start / block_bytes..bytes.end.div_ceil(block_bytes)).filter(is_used).map(
            move |block| {
                bytes.start.max(block * block_bytes)..bytes.end.min((block + 1) * block_bytes)
            },
        )
    }
}
