//! The host's memory behind the guest's RAM.

use std::error::Error as AnyError;
use std::fs::File;
use std::sync::Arc;

use rekindle_devices::virtio::GuestRam;
use rustix::fs::{MemfdFlags, SealFlags};
use vm_memory::{FileOffset, GuestAddress, GuestRegionMmap, MmapRegion};

use crate::arch::layout;
use crate::config::{HugePages, MachineConfig};
use crate::error::{Context, Error};

/// The host commits a small page only once the guest touches it. Huge pages are reserved at once,
/// so that a host with too few refuses the start, and does not kill the guest later.
pub fn allocate_ram(machine: &MachineConfig) -> Result<GuestRam, Error> {
    let is_huge = machine.huge_pages == HugePages::TwoMib;
    let kind = if is_huge { " of huge pages (see vm.nr_hugepages)" } else { "" };
    map(machine, is_huge)
        .context(format!("cannot allocate {} MiB{kind} for the guest", machine.memory_mib))
}

fn map(machine: &MachineConfig, is_huge: bool) -> Result<GuestRam, Box<dyn AnyError>> {
    let file =
        machine.shares_memory.then(|| shared_file(machine.memory_mib, is_huge)).transpose()?;
    let sharing =
        if file.is_some() { libc::MAP_SHARED } else { libc::MAP_PRIVATE | libc::MAP_ANONYMOUS };
    let pages = if is_huge { libc::MAP_HUGETLB | libc::MAP_HUGE_2MB } else { libc::MAP_NORESERVE };
    map_regions(machine.memory_mib, file, sharing | pages)
}

/// RAM that starts as `file`, which the guest's writes never reach.
pub fn map_ram(mib: u32, file: Arc<File>) -> Result<GuestRam, Error> {
    map_regions(mib, Some(file), libc::MAP_PRIVATE | libc::MAP_NORESERVE).context("cannot map it")
}

fn map_regions(
    mib: u32,
    file: Option<Arc<File>>,
    flags: i32,
) -> Result<GuestRam, Box<dyn AnyError>> {
    let mut regions = Vec::new();
    let mut offset = 0;
    for range in layout::ram(mib) {
        let part = file.clone().map(|file| FileOffset::from_arc(file, offset));
        let len = range.end - range.start;
        let mapping =
            MmapRegion::build(part, len as usize, libc::PROT_READ | libc::PROT_WRITE, flags)?;
        regions.push(
            GuestRegionMmap::new(mapping, GuestAddress(range.start)).ok_or("it is too large")?,
        );
        offset += len;
    }
    Ok(GuestRam::from_regions(regions)?)
}

/// Sealed, so that the server that gets it cannot shrink it under the monitor.
fn shared_file(mib: u32, is_huge: bool) -> std::io::Result<Arc<File>> {
    let pages =
        if is_huge { MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB } else { MemfdFlags::empty() };
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | pages;
    let file = File::from(rustix::fs::memfd_create("guest_mem", flags)?);
    file.set_len(u64::from(mib) << 20)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(Arc::new(file))
}
