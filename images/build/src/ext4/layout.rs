//! Where things go on the disk, and the structures that say so: superblock, groups and bitmaps.
//!
//! Blocks are handed out in order from the start, around the copies of the superblock. So all
//! bitmaps and inode tables lie together at the front, and nearly all free space at the end.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::extents::MAX_LENGTH;
use super::inode::{self, InodeData};
use super::{BLOCK_BYTES, BLOCK_SIZE, Error, MAX_BYTES, PutLe};

pub(super) const ROOT_INODE: u32 = 2;
pub(super) const JOURNAL_INODE: u32 = 8;
pub(super) const FIRST_INODE: u32 = 11;
/// The bits of one bitmap block: the blocks of a group, and the most inodes that it can have.
const GROUP: u32 = 8 * BLOCK_SIZE as u32;
const DESCRIPTOR_SIZE: usize = 32;
const INODES_PER_BLOCK: u32 = (BLOCK_SIZE / inode::SIZE) as u32;
const BLOCKS_PER_INODE: u32 = 4;
/// A last group with fewer blocks is left out. This many hold any copy of the descriptors.
const SMALLEST_GROUP: u32 = 128;

/// has_journal, ext_attr, dir_index.
const COMPAT: u32 = 0x4 | 0x8 | 0x20;
/// filetype, extent, flex_bg.
const INCOMPAT: u32 = 0x2 | 0x40 | 0x200;
/// sparse_super, large_file, huge_file, dir_nlink, extra_isize. Not metadata_csum: the release's
/// hash tree covers every block, and checksums would make equal blocks differ between images.
const RO_COMPAT: u32 = 0x1 | 0x2 | 0x8 | 0x20 | 0x40;

struct Group {
    block_bitmap: u32,
    inode_bitmap: u32,
    inode_table: u32,
    folders: u16,
}

pub(super) struct Layout {
    blocks: u32,
    inodes_per_group: u32,
    /// Counted from zero.
    used_inodes: Vec<Range<u32>>,
    groups: Vec<Group>,
    /// The superblock with its descriptors, and each copy of them.
    headers: Vec<Range<u32>>,
    /// What has been handed out, in order.
    taken: Vec<Range<u32>>,
    /// No block before this is handed out any more.
    next: u32,
}

impl Layout {
    /// The smallest size that has room for this many inodes, and some to spare.
    pub fn size_for_inodes(used_inodes: u32) -> u64 {
        let full_groups = ample_inodes(used_inodes) / GROUP;
        u64::from(full_groups * GROUP + SMALLEST_GROUP) * BLOCK_BYTES
    }

    pub fn new(size: u64, used_inodes: Vec<Range<u32>>) -> Result<Self, Error> {
        let last_inode = used_inodes.last().map_or(0, |run| run.end);
        if size > MAX_BYTES {
            return Err(Error::Unfit("the disk would be larger than 1 TiB"));
        }
        let mut blocks = (size / BLOCK_BYTES) as u32;
        if blocks % GROUP < SMALLEST_GROUP {
            blocks -= blocks % GROUP;
        }
        let count = blocks.div_ceil(GROUP);
        let inodes = ample_inodes(last_inode).max(blocks / BLOCKS_PER_INODE);
        let inodes_per_group =
            inodes.div_ceil(count.max(1)).next_multiple_of(INODES_PER_BLOCK).min(GROUP);
        if inodes_per_group * count < last_inode {
            return Err(Error::NoRoom);
        }
        let header_blocks = 1 + (count as usize * DESCRIPTOR_SIZE).div_ceil(BLOCK_SIZE) as u32;
        let starts = (0..count).filter(|&group| has_header(group)).map(|group| group * GROUP);
        let headers = starts.map(|start| start..start + header_blocks).collect();
        let groups = Vec::new();
        let taken = Vec::new();
        let mut layout =
            Self { blocks, inodes_per_group, used_inodes, groups, headers, taken, next: 0 };

        let bitmaps = layout.take_whole(2 * count)?;
        for group in 0..count {
            let inode_table = layout.take_whole(inodes_per_group / INODES_PER_BLOCK)?;
            let block_bitmap = bitmaps + group;
            let inode_bitmap = bitmaps + count + group;
            layout.groups.push(Group { block_bitmap, inode_bitmap, inode_table, folders: 0 });
        }
        Ok(layout)
    }

    pub fn journal_blocks(&self) -> u32 {
        (self.blocks / 64).clamp(1024, 32768)
    }

    /// Takes from one to `most` blocks, no more than an extent holds.
    pub fn take(&mut self, most: u32) -> Result<Range<u32>, Error> {
        let free = self.free_runs().next().ok_or(Error::NoRoom)?;
        Ok(self.mark(free.start..free.end.min(free.start + most.min(MAX_LENGTH))))
    }

    /// Takes blocks that follow one another, and returns the first.
    pub fn take_whole(&mut self, count: u32) -> Result<u32, Error> {
        let free = self.free_runs().find(|run| run.len() >= count as usize).ok_or(Error::NoRoom)?;
        Ok(self.mark(free.start..free.start + count).start)
    }

    pub fn next_block(&self) -> u32 {
        self.next
    }

    /// Returns how many blocks that leaves free.
    pub fn skip_to_multiple_of(&mut self, blocks: u32) -> u32 {
        let skipped = self.next.next_multiple_of(blocks) - self.next;
        self.next += skipped;
        skipped
    }

    fn free_runs(&self) -> impl Iterator<Item = Range<u32>> {
        let next = self.next;
        let ends = self.headers.iter().skip(1).map(|header| header.start).chain([self.blocks]);
        let runs =
            self.headers.iter().zip(ends).map(move |(header, end)| header.end.max(next)..end);
        runs.filter(|run| !run.is_empty())
    }

    fn mark(&mut self, run: Range<u32>) -> Range<u32> {
        self.next = run.end;
        match self.taken.last_mut() {
            Some(last) if last.end == run.start => last.end = run.end,
            _ => self.taken.push(run.clone()),
        }
        run
    }

    /// Counts an inode in its group, and returns its offset on the disk.
    pub fn place_inode(&mut self, number: u32, is_folder: bool) -> u64 {
        let group = &mut self.groups[((number - 1) / self.inodes_per_group) as usize];
        group.folders += u16::from(is_folder);
        let slot = (number - 1) % self.inodes_per_group;
        offset(group.inode_table) + u64::from(slot) * inode::SIZE as u64
    }

    /// Writes the bitmaps, and each copy of the superblock and the descriptors.
    pub fn finish(&self, disk: &File, uuid: [u8; 16], journal: &InodeData) -> Result<(), Error> {
        let mut descriptors = vec![0; self.groups.len() * DESCRIPTOR_SIZE];
        let mut free_blocks = 0;
        for ((number, group), descriptor) in
            (0..).zip(&self.groups).zip(descriptors.chunks_mut(DESCRIPTOR_SIZE))
        {
            // Bits for blocks and inodes that do not exist are set.
            let beyond = self.blocks..u32::MAX;
            let used = self.headers.iter().chain(&self.taken).chain([&beyond]);
            let blocks = write_bitmap(disk, group.block_bitmap, number * GROUP, used)?;
            let first = number * self.inodes_per_group;
            let beyond = first + self.inodes_per_group..u32::MAX;
            let used = self.used_inodes.iter().chain([&beyond]);
            let inodes = write_bitmap(disk, group.inode_bitmap, first, used)?;
            free_blocks += blocks;

            descriptor.put32(0x0, group.block_bitmap);
            descriptor.put32(0x4, group.inode_bitmap);
            descriptor.put32(0x8, group.inode_table);
            descriptor.put16(0xc, blocks as u16);
            descriptor.put16(0xe, inodes as u16);
            descriptor.put16(0x10, group.folders);
        }
        let mut superblock = self.superblock(free_blocks, uuid, journal);
        for header in &self.headers {
            superblock.put16(0x5a, (header.start / GROUP) as u16);
            // The first one leaves room for a boot sector.
            disk.write_all_at(&superblock, offset(header.start).max(1024))?;
            disk.write_all_at(&descriptors, offset(header.start + 1))?;
        }
        Ok(())
    }

    fn superblock(&self, free_blocks: u32, uuid: [u8; 16], journal: &InodeData) -> [u8; 1024] {
        let mut block = [0; 1024];
        let inodes = self.inodes_per_group * self.groups.len() as u32;
        block.put32(0x0, inodes);
        block.put32(0x4, self.blocks);
        block.put32(0xc, free_blocks);
        block
            .put32(0x10, inodes - self.used_inodes.iter().map(|run| run.len() as u32).sum::<u32>());
        // Blocks and clusters are 1024 << 2 bytes.
        block.put32(0x18, 2);
        block.put32(0x1c, 2);
        block.put32(0x20, GROUP);
        block.put32(0x24, GROUP);
        block.put32(0x28, self.inodes_per_group);
        block.put16(0x36, u16::MAX); // No number of mounts forces a check.
        block.put16(0x38, 0xef53);
        block.put16(0x3a, 1); // Clean.
        block.put16(0x3c, 2); // On an error, turn read-only.
        block.put32(0x4c, 1); // The revision that has features.
        block.put32(0x54, FIRST_INODE);
        block.put16(0x58, inode::SIZE as u16);
        block.put32(0x5c, COMPAT);
        block.put32(0x60, INCOMPAT);
        block.put32(0x64, RO_COMPAT);
        block.put(0x68, &uuid);
        block.put32(0xe0, JOURNAL_INODE);
        block[0xfc] = 1; // Folders that the guest makes are hashed with half MD4.
        block[0xfd] = 1; // A copy of the journal's map and size follows.
        block.put(0x10c, &journal.map);
        block.put32(0x14c, journal.size as u32);
        block.put32(0x100, 0x4 | 0x8); // Mount with user_xattr and acl.
        block.put16(0x15c, inode::EXTRA_SIZE);
        block.put16(0x15e, inode::EXTRA_SIZE);
        block.put32(0x160, 0x2); // Names are hashed as unsigned bytes.
        block[0x174] = 4; // The guest allocates in sets of 1 << 4 groups.
        block
    }
}

pub(super) fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK_BYTES
}

fn ample_inodes(used: u32) -> u32 {
    used + used / 4
}

fn has_header(group: u32) -> bool {
    group == 0 || [3_u32, 5, 7].iter().any(|base| base.pow(group.ilog(*base)) == group)
}

/// Writes the bitmap of the things from `first` on, and returns how many of them are free.
fn write_bitmap<'a>(
    disk: &File,
    block: u32,
    first: u32,
    used: impl Iterator<Item = &'a Range<u32>>,
) -> Result<u32, Error> {
    let mut bitmap = [0_u8; BLOCK_SIZE];
    for run in used {
        for bit in run.start.saturating_sub(first)..run.end.saturating_sub(first).min(GROUP) {
            bitmap[bit as usize / 8] |= 1 << (bit % 8);
        }
    }
    disk.write_all_at(&bitmap, offset(block))?;
    Ok(bitmap.iter().map(|byte| byte.count_zeros()).sum())
}
