//! Reads every file on a disk, for the publisher's list of what a guest may run.

use alloc::rc::Rc;

use crate::{Disk, Error, FileVisitor, Volume, partitions};

/// Visits the regular files of each ext4 file system, bare or in a GPT partition. Returns how many
/// file systems it found. One with more than `limit` entries is refused, as one that loops is.
pub fn walk(
    disk: &Rc<dyn Disk>,
    limit: usize,
    visitor: &mut impl FileVisitor,
) -> Result<usize, Error> {
    let mut offsets = alloc::vec![0];
    if !Volume::starts_at(&**disk, 0) {
        offsets = partitions::list(&**disk)?.into_iter().map(|at| at.offset).collect();
        offsets.retain(|&offset| Volume::starts_at(&**disk, offset));
    }
    for &offset in &offsets {
        Volume::at(disk.clone(), offset)?.walk(limit, visitor)?;
    }
    Ok(offsets.len())
}
