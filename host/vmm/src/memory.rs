//! The host's memory behind the guest's RAM.

use std::error::Error as AnyError;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rekindle_devices::memory_hotplug;
use rekindle_devices::virtio::GuestRam;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap, MmapRegion,
};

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

/// Memory that can be plugged is the last region of RAM.
pub fn hotplug_settings(machine: &MachineConfig) -> Option<memory_hotplug::Settings> {
    let hotplug = machine.hotplug?;
    let bytes = |mib| u64::from(mib) << 20;
    let block_size = bytes(hotplug.block_size_mib);
    let ram_end = layout::ram(machine.memory_mib).last()?.end;
    let start = layout::device_memory_above(ram_end).next_multiple_of(block_size);
    let region = start..start + bytes(hotplug.total_size_mib);
    Some(memory_hotplug::Settings { region, block_size, slot_size: bytes(hotplug.slot_size_mib) })
}

fn map(machine: &MachineConfig, is_huge: bool) -> Result<GuestRam, Box<dyn AnyError>> {
    let file =
        machine.shares_memory.then(|| shared_file(machine.ram_bytes(), is_huge)).transpose()?;
    let sharing =
        if file.is_some() { libc::MAP_SHARED } else { libc::MAP_PRIVATE | libc::MAP_ANONYMOUS };
    let pages = if is_huge { libc::MAP_HUGETLB | libc::MAP_HUGE_2MB } else { libc::MAP_NORESERVE };
    map_regions(machine, file, sharing | pages)
}

/// RAM that starts as `file`, which the guest's writes never reach.
pub fn map_ram(machine: &MachineConfig, file: Arc<File>) -> Result<GuestRam, Error> {
    map_regions(machine, Some(file), libc::MAP_PRIVATE | libc::MAP_NORESERVE)
        .context("cannot map it")
}

/// Maps anonymous memory over these bytes of the file behind `memory`, which nobody has touched yet.
#[expect(unsafe_code)]
pub fn detach_from_file(memory: &GuestRam, bytes: &Range<u64>) -> io::Result<()> {
    for region in memory.iter() {
        let Some(first) = region.file_offset().map(FileOffset::start) else { continue };
        let start = bytes.start.max(first);
        let end = bytes.end.min(first + region.len());
        if start < end {
            let address = region.as_ptr().wrapping_add((start - first) as usize).cast();
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: The range lies in the region's own mapping, which stays whole, is unmapped
            // whole, and is reached by volatile accesses only.
            unsafe { mmap_anonymous(address, (end - start) as usize, access, flags) }?;
        }
    }
    Ok(())
}

fn map_regions(
    machine: &MachineConfig,
    file: Option<Arc<File>>,
    flags: i32,
) -> Result<GuestRam, Box<dyn AnyError>> {
    let fixed = layout::ram(machine.memory_mib).into_iter().map(|range| (range, flags));
    // Reserving what may never be plugged would defeat its purpose.
    let pluggable = hotplug_settings(machine).map(|it| (it.region, flags | libc::MAP_NORESERVE));
    let mut regions = Vec::new();
    let mut offset = 0;
    for (range, flags) in fixed.chain(pluggable) {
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
fn shared_file(len: u64, is_huge: bool) -> io::Result<Arc<File>> {
    let pages =
        if is_huge { MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB } else { MemfdFlags::empty() };
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | pages;
    let file = File::from(rustix::fs::memfd_create("guest_mem", flags)?);
    file.set_len(len)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(Arc::new(file))
}
