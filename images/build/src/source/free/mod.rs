//! Leaves the free blocks of a disk's ext4 file systems out of a release: they hold deleted files.
//!
//! Calling a used block free would destroy data, so a file system about which there is any doubt is
//! never zeroed. It is published as it is if its free blocks hold nothing, and refused otherwise.

mod checksums;
mod layout;
mod usage;
mod verity;
mod volumes;

use std::io;

use self::layout::{Ext4Error, Hazard};
use self::usage::Usage;
use self::volumes::Volume;
use super::Disk;
use crate::FreeBlocks;

pub(super) fn apply(choice: FreeBlocks, disk: &mut Disk) -> io::Result<()> {
    if choice == FreeBlocks::Keep {
        return Ok(());
    }
    let volumes = volumes::find(disk)?;
    let trees = verity::VerityTrees::find(disk, &volumes)?;
    let mut has_file_system = false;
    // No other volume overlaps one that is zeroed, so each is judged by its own bytes.
    for volume in &volumes {
        let Some(usage) = read_usage(disk, volume)? else { continue };
        has_file_system = true;
        let hazard = if volumes.iter().any(|other| other.overlaps(volume)) {
            Some(Hazard::Overlap)
        } else if trees.cover(disk, volume, usage.end())? {
            Some(Hazard::Verity)
        } else {
            usage.hazard
        };
        match hazard {
            None => disk.leave_out(usage.free_bytes()),
            Some(_) if disk.is_zero_in(usage.free_bytes())? => {}
            Some(hazard) => {
                return Err(refusal(format!(
                    "the free blocks of {volume} hold data, such as deleted files, and cannot be \
                     zeroed: {hazard}"
                )));
            }
        }
    }
    if choice == FreeBlocks::MustZero && !has_file_system {
        let why = "it is not an ext4 file system, and no partition has one; leave out --zero-free";
        return Err(io::Error::other(why));
    }
    Ok(())
}

fn read_usage(disk: &Disk, volume: &Volume) -> io::Result<Option<Usage>> {
    Usage::read(disk, &volume.bytes).map_err(|error| match error {
        Ext4Error::Io(why) => why,
        Ext4Error::Damaged(why) => refusal(format!(
            "the free blocks of {volume} cannot be found: {why}. Copy it again, or run e2fsck -f on it"
        )),
    })
}

fn refusal(why: String) -> io::Error {
    io::Error::other(format!("{why}, or publish its exact bytes with --keep-free"))
}
