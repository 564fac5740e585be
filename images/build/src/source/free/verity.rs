//! Finds the dm-verity hash trees on a disk, and the file systems that they cover.
//!
//! A tree in a partition does not say which data it is for. So it counts for every file system,
//! unless its first digest shows that it belongs to one.

use std::io;
use std::ops::Range;

use byteorder::{ByteOrder as _, LE};
use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Digest, is_zero};

use super::Disk;
use super::volumes::Volume;

const MAGIC: &[u8] = b"verity\0\0";
const SUPERBLOCK_SIZE: usize = 512;
const BLOCK_SIZES: Range<u64> = 512..(512 << 10) + 1;
/// The room that a digest takes: SHA-1's and SHA-256's, or SHA-512's.
const DIGEST_SIZES: [u64; 2] = [32, 64];
/// How much of a tree's lowest level is searched for a repeated digest.
const SAMPLE_SIZE: usize = 1 << 20;
/// The Discoverable Partitions Specification's, for `/` and `/usr` on x86-64, x86, AArch64 and Arm.
const PARTITION_TYPES: [&str; 8] = [
    "2c7357ed-ebd2-46d9-aec1-23d437ec2bf5",
    "77ff5f63-e7b6-4633-acf4-1565b864c0e6",
    "d13c5d3b-b5d1-422a-b29f-9454fdc89d76",
    "8f461b0d-14ee-4e81-9aa9-049b6fb97abd",
    "df3300ce-d69f-4c92-978c-9bfb0f38d820",
    "6e11a4e7-fbca-4ded-b9e9-e1a512bb664e",
    "7386cdf2-203c-47a9-a498-f2ecce45a2d6",
    "c215d751-7bcd-4649-be90-6627490a4c05",
];

/// What the partitions hold.
#[derive(Default)]
pub(super) struct VerityTrees {
    /// The starts of the volumes that a tree is known to be for.
    covered: Vec<u64>,
    has_unclaimed_tree: bool,
    /// The starts of partitions that may hold a tree with no superblock.
    others: Vec<u64>,
}

impl VerityTrees {
    pub fn find(disk: &Disk, volumes: &[Volume]) -> io::Result<Self> {
        let mut trees = Self::default();
        for volume in volumes {
            let mut superblock = [0; SUPERBLOCK_SIZE];
            disk.read_bytes(volume.bytes.start, &mut superblock)?;
            let has_type =
                volume.type_uuid.as_deref().is_some_and(|it| PARTITION_TYPES.contains(&it));
            if superblock.starts_with(MAGIC) || has_type {
                let owners = owners(disk, volume.bytes.start, &superblock, volumes)?;
                trees.has_unclaimed_tree |= owners.is_empty();
                trees.covered.extend(owners);
            } else {
                trees.others.push(volume.bytes.start);
            }
        }
        Ok(trees)
    }

    /// Whether a partition's tree, or one that is appended to it, covers the file system that
    /// starts with `volume` and ends at `end`.
    pub fn cover(&self, disk: &Disk, volume: &Volume, end: u64) -> io::Result<bool> {
        let start = volume.bytes.start;
        if self.has_unclaimed_tree || self.covered.contains(&start) {
            return Ok(true);
        }
        let tail = end..volume.bytes.end;
        let is_superblock = |sector: &[u8]| sector.starts_with(MAGIC);
        if disk.find_sector(tail.clone(), is_superblock)?.is_some() {
            return Ok(true);
        }
        let appended = disk.find_sector(tail, |sector| !is_zero(sector))?;
        // The data may be padded, up to the tree or to the end of its partition.
        let data_ends = [end, appended.unwrap_or(volume.bytes.end)];
        for &place in appended.iter().chain(self.others.iter().filter(|it| **it != start)) {
            for data_end in data_ends {
                if has_shape_of_tree(disk, place, (data_end - start) / BLOCK_BYTES)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

/// The starts of the volumes whose first block has the first digest of the tree at `offset`.
fn owners(disk: &Disk, offset: u64, superblock: &[u8], volumes: &[Volume]) -> io::Result<Vec<u64>> {
    let data_block = LE::read_uint(&superblock[64..], 4);
    let hash_block = LE::read_uint(&superblock[68..], 4);
    let data_blocks = LE::read_uint(&superblock[72..], 8);
    let salt = superblock.get(88..88 + LE::read_uint(&superblock[80..], 2) as usize);
    let is_known = superblock[32..].starts_with(b"sha256\0")
        && [data_block, hash_block].iter().all(|size| BLOCK_SIZES.contains(size))
        && data_blocks <= disk.geometry().size() / data_block;
    let Some(salt) = salt.filter(|_| is_known) else { return Ok(Vec::new()) };

    let upper_blocks: u64 = levels(data_blocks, hash_block / 32).iter().skip(1).sum();
    let mut first = Digest::ZERO_BLOCK;
    disk.read_bytes(offset + (1 + upper_blocks) * hash_block, &mut first.0)?;
    let mut owners = Vec::new();
    let mut block = vec![0; data_block as usize];
    for volume in volumes {
        disk.read_bytes(volume.bytes.start, &mut block)?;
        if Digest::of_parts(&[salt, &block]) == first {
            owners.push(volume.bytes.start);
        }
    }
    Ok(owners)
}

/// Without a superblock the salt is unknown, and a tree shows only by its shape: its top block has
/// as many digests as the data's size calls for, and zeros after them.
fn has_shape_of_tree(disk: &Disk, offset: u64, data_blocks: u64) -> io::Result<bool> {
    let mut top = [0; BLOCK_SIZE];
    disk.read_bytes(offset, &mut top)?;
    for digest_size in DIGEST_SIZES {
        let levels = levels(data_blocks, BLOCK_BYTES / digest_size);
        let count = levels.iter().rev().nth(1).copied().unwrap_or(data_blocks);
        let (digests, padding) = top.split_at((count * digest_size) as usize);
        let digests = Vec::from_iter(digests.chunks(digest_size as usize));
        let is_distinct = matches!(digests[..], [first, second, ..] if first != second);
        if !is_distinct || digests.into_iter().any(is_zero) || !is_zero(padding) {
            continue;
        }
        if !padding.is_empty() {
            return Ok(true);
        }
        // Any noise looks like a full block. But a file system has equal blocks side by side.
        let upper_blocks: u64 = levels.iter().skip(1).sum();
        let mut sample = vec![0; SAMPLE_SIZE.min((data_blocks * digest_size) as usize)];
        disk.read_bytes(offset + upper_blocks * BLOCK_BYTES, &mut sample)?;
        let digests = sample.chunks(digest_size as usize);
        if digests.clone().zip(digests.skip(1)).any(|(one, next)| one == next && !is_zero(one)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The blocks in each level of a tree, the lowest first. They are stored the other way round.
fn levels(data_blocks: u64, fanout: u64) -> Vec<u64> {
    let above = |&blocks: &u64| (blocks > 1).then(|| blocks.div_ceil(fanout));
    std::iter::successors(above(&data_blocks), above).collect()
}
