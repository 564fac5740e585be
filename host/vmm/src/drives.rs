//! Turns a drive's configuration into a virtio device.

use std::path::Path;

use rekindle_devices::block::{Block, BlockDisk, Settings};
use rekindle_disk::FileDisk;
use rekindle_drive::DriveHandle;

use crate::config::{Backing, Drive};
use crate::error::{Context, Error};

/// A verified drive waits for the daemon, and so perhaps for an origin. Only it has a handle.
pub fn open(drive: &Drive, daemon_socket: &Path) -> Result<(Block, Option<DriveHandle>), Error> {
    let subject = format!("drive {}", drive.id);
    let (disk, handle): (BlockDisk, _) = match &drive.backing {
        Backing::Plain(path) => (Box::new(open_plain(path, drive.read_only)?), None),
        Backing::Verified(image) => {
            let (disk, handle) = rekindle_drive::open(image, drive.read_only, daemon_socket)
                .map_err(|refusal| Error::Refused(refusal.about(&subject)))?;
            (Box::new(disk), Some(handle))
        }
    };
    let settings = Settings { serial: drive.id.clone(), cache: drive.cache };
    Ok((Block::new(disk, &settings).context(format!("cannot start {subject}"))?, handle))
}

pub fn open_plain(path: &Path, read_only: bool) -> Result<FileDisk, Error> {
    FileDisk::open(path, read_only).context(format!("cannot open the drive {}", path.display()))
}
