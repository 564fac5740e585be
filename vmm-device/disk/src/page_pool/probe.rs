//! Finds out, by trying, whether the kernel has what the pool needs.

use std::io;

use linux_raw_sys::general::{UFFD_API, UFFD_FEATURE_MINOR_SHMEM, UFFD_USER_MODE_ONLY, uffdio_api};
use linux_raw_sys::ioctl::UFFDIO_API;
use rekindle_format::ReleaseKind;
use rustix::ioctl::{Updater, ioctl};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::segment::{Layout, SegmentWriter};

/// Without it there is no pool.
pub fn try_sealing() -> io::Result<()> {
    SegmentWriter::create(Layout::new(1, ReleaseKind::Snapshot)).map(drop)
}

/// Without them a clone cannot map the pool as its RAM.
#[expect(unsafe_code)]
pub fn try_minor_faults() -> io::Result<()> {
    // Any user may have a descriptor of this kind.
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
    let features = UFFD_FEATURE_MINOR_SHMEM.into();
    let mut api = uffdio_api { api: UFFD_API.into(), features, ioctls: 0 };
    // SAFETY: No memory is registered with it, and `api` is the structure of this request.
    Ok(unsafe { ioctl(userfaultfd(flags)?, Updater::<UFFDIO_API, _>::new(&mut api)) }?)
}
