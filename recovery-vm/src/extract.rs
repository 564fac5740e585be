//! Takes the files that a job names out of the disk's file system.

use alloc::rc::Rc;
use alloc::string::{String, ToString};

use rekindle_boot::{Disk, Error, Volume, unpack_kernel};
use rekindle_handover::{Job, PACKING_OVERHEAD};

use crate::block::Device;
use crate::read_ahead::ReadAhead;

pub fn extract(job: &Job, device: Device, output: &mut [u8]) -> Result<(), Error> {
    let disk: Rc<dyn Disk> = Rc::new(ReadAhead::new(device));
    let volume = Volume::open_ext4(disk, job.partition)?;
    let (kernel, initrd) = output.split_at_mut(job.kernel.size as usize);
    let about = |path: &str, why: String| Error::File { path: path.into(), why };
    let is_whole = |path, size, room: &[u8]| match size == room.len() {
        true => Ok(()),
        false => Err(about(path, "it is smaller than the manifest says".into())),
    };

    let path = job.kernel.path;
    let packed = volume.read(path, kernel.len() + PACKING_OVERHEAD as usize)?;
    let size = unpack_kernel(&packed, kernel).map_err(|why| about(path, why.to_string()))?;
    is_whole(path, size, kernel)?;
    job.initrd
        .map_or(Ok(()), |file| is_whole(file.path, volume.read_into(file.path, initrd)?, initrd))
}
