//! A raw disk's partitions, and whether it is long enough for them and for their file systems.

use std::io;

use rekindle_boot::{Partition, Superblock, read_gpt, read_mbr};

use super::disk::Disk;

const GPT_SECTOR_SIZES: [u64; 2] = [512, 4096];

/// What any table claims, stale or not. The backup GPT counts only if the MBR says that there
/// should be one.
pub(super) fn partitions(disk: &Disk) -> io::Result<Vec<Partition>> {
    let mbr = read_mbr(disk).map_err(io::Error::other)?;
    let primary = GPT_SECTOR_SIZES.map(|size| (size, 1));
    let backup = GPT_SECTOR_SIZES.map(|size| (size, (disk.geometry().size() / size).max(1) - 1));
    let backup = backup.into_iter().filter(|_| mbr.is_protective);
    let mut partitions = Vec::new();
    for (size, sector) in primary.into_iter().chain(backup) {
        if partitions.is_empty() {
            partitions = read_gpt(disk, size, sector).map_err(io::Error::other)?;
        }
    }
    partitions.extend(mbr.partitions);
    Ok(partitions)
}

/// A partition may reach past the end if its file system does not, as in routers' images.
pub(super) fn refuse_if_cut_short(disk: &Disk) -> io::Result<()> {
    let size = disk.geometry().size();
    let file_system = |offset: u64| {
        let found = Superblock::read(disk, offset)?;
        Some((found.kind.name(), offset.saturating_add(found.size?)))
    };
    let whole = file_system(0).map(|(name, end)| (format!("its {name} file system"), end));
    let parts =
        partitions(disk)?.into_iter().map(
            |Partition { number, offset, end, .. }| match file_system(offset) {
                Some((name, end)) => {
                    (format!("the {name} file system in its partition {number}"), end)
                }
                None => (format!("its partition {number}"), end),
            },
        );
    match whole.into_iter().chain(parts).find(|(_, end)| *end > size) {
        Some((what, end)) => Err(io::Error::other(format!(
            "it is cut short: it has {size} bytes, and {what} ends at {end}; copy or make it again"
        ))),
        None => Ok(()),
    }
}
