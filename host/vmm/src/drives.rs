//! Turns a drive's configuration into a virtio device.

use std::path::Path;

use rekindle_devices::block::{Block, BlockDisk, Settings};
use rekindle_devices::virtio::VirtioDevice;
use rekindle_disk::FileDisk;

use crate::config::{Backing, Drive};
use crate::error::{Context, Error};

pub fn open(drive: &Drive, _daemon_socket: &Path) -> Result<Box<dyn VirtioDevice>, Error> {
    let disk: BlockDisk = match &drive.backing {
        Backing::Plain(path) => Box::new(open_plain(path, drive.read_only)?),
    };
    let settings = Settings { serial: drive.id.clone(), cache: drive.cache };
    let device = Block::new(disk, &settings).context(format!("cannot start drive {}", drive.id))?;
    Ok(Box::new(device))
}

pub fn open_plain(path: &Path, read_only: bool) -> Result<FileDisk, Error> {
    FileDisk::open(path, read_only).context(format!("cannot open the drive {}", path.display()))
}
