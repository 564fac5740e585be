//! The memory that a front end shares, and how its own addresses translate to the guest's.

use std::fs::File;
use std::sync::Arc;

use vhost::vhost_user::Result;
use vhost::vhost_user::message::VhostUserMemoryRegion;
use vm_memory::{FileOffset, GuestAddress, GuestRegionMmap, MmapRegion};

use super::limits::refusal;
use crate::virtio::GuestRam;
use crate::written::DirtyBitmap;

pub(super) const MAX_REGIONS: usize = 256;

#[derive(Default)]
pub(super) struct Memory {
    pub ram: Arc<GuestRam>,
    regions: Vec<VhostUserMemoryRegion>,
}

impl Memory {
    pub fn add(&mut self, region: &VhostUserMemoryRegion, file: File) -> Result<()> {
        if self.regions.len() >= MAX_REGIONS {
            return Err(refusal("it shares too many regions of memory"));
        }
        let mapping = map(file, region.mmap_offset, region.memory_size)?;
        let mapped = GuestRegionMmap::new(mapping, GuestAddress(region.guest_phys_addr))
            .ok_or_else(|| refusal("a region of its memory passes the last address"))?;
        self.ram = Arc::new(self.ram.insert_region(Arc::new(mapped)).map_err(refusal)?);
        self.regions.push(*region);
        Ok(())
    }

    pub fn remove(&mut self, region: &VhostUserMemoryRegion) -> Result<()> {
        let start = region.guest_phys_addr;
        let removed = self.ram.remove_region(GuestAddress(start), region.memory_size);
        self.ram = Arc::new(removed.map_err(refusal)?.0);
        self.regions.retain(|kept| kept.guest_phys_addr != start);
        Ok(())
    }

    /// The guest's address for one in the front end's process.
    pub fn translate(&self, address: u64) -> Result<u64> {
        let within = |region: &VhostUserMemoryRegion| {
            let offset = address.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then(|| region.guest_phys_addr + offset)
        };
        (self.regions.iter().find_map(within))
            .ok_or_else(|| refusal("a ring is not in shared memory; share all of the guest's RAM"))
    }
}

/// Maps a part of `file`. A part past its end is refused, since touching it would raise SIGBUS.
pub(super) fn map(file: File, offset: u64, len: u64) -> Result<MmapRegion<DirtyBitmap>> {
    let metadata = file.metadata().map_err(refusal)?;
    if metadata.is_file() && offset.checked_add(len).is_none_or(|end| end > metadata.len()) {
        return Err(refusal("a region of its memory passes the end of its file"));
    }
    MmapRegion::from_file(FileOffset::new(file, offset), len as usize).map_err(refusal)
}
