//! What devices do to the guest's memory, beyond reading and writing it.

use std::io;
use std::sync::Arc;

use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, MmapRegion};

use crate::virtio::GuestRam;
use crate::written::DirtyBitmap;

pub(crate) const PAGE: u64 = 4096;

pub type Mapping = Arc<MmapRegion<DirtyBitmap>>;

/// The guest's physical addresses, as the hypervisor keeps them.
pub trait AddressSpace: Send + Sync {
    /// Where `len` bytes fit, above the RAM and above all that is attached.
    fn find_room(&self, len: u64) -> u64;

    /// Lets the guest reach `len` bytes from `offset` of `mapping`, with the mapping's rights.
    fn attach(&self, address: u64, mapping: Mapping, offset: u64, len: u64) -> io::Result<()>;

    /// Undoes what was attached at `address`, if anything.
    fn detach(&self, address: u64);
}

/// Frees whole pages of guest RAM, whose contents are then lost.
#[expect(unsafe_code)]
pub(crate) fn discard(memory: &GuestRam, address: GuestAddress, len: u64) -> bool {
    let Some(region) = memory.find_region(address) else { return false };
    let offset = address.0 - region.start_addr().0;
    if len > region.len() - offset || !offset.is_multiple_of(PAGE) || !len.is_multiple_of(PAGE) {
        return false;
    }
    let is_shared = region.flags() & libc::MAP_SHARED != 0;
    let advice = if is_shared { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
    // SAFETY: The range lies in one mapping of guest RAM, which stays mapped. Rust reaches it by
    // volatile accesses only, and the guest could zero it at any time as well.
    unsafe { libc::madvise(region.as_ptr().add(offset as usize).cast(), len as usize, advice) == 0 }
}
