//! The recovery VM: reads a kernel and an initrd from a disk, unpacks the kernel, and hands both over.
//!
//! The monitor's build script compiles this with `--cfg unikernel`, which leaves out the standard
//! library. Any other build is there to be checked by the usual tools, and cannot run.

#![cfg_attr(unikernel, no_std, no_main)]
#![cfg_attr(not(unikernel), allow(dead_code))]

extern crate alloc;

mod block;
mod machine;
mod window;

use alloc::rc::Rc;
use alloc::string::{String, ToString};

use rekindle_boot::{Disk, Error, Volume, unpack_kernel};
use rekindle_handover::{Job, PACKING_OVERHEAD};

#[cfg(not(unikernel))]
fn main() -> Result<(), &'static str> {
    Err("this runs only as a guest of rekindle-vmm, which carries its own copy")
}

fn recover(job: &Job, device: block::Device, output: &mut [u8]) -> Result<(), Error> {
    let disk: Rc<dyn Disk> = Rc::new(window::Window::new(device));
    let volume = Volume::open(disk, job.partition)?;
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
