//! VMClock: a page from which a guest's programs learn that they were restored from a snapshot, and
//! so that their clock has jumped. It gives no time.
//!
//! Its counters live in guest RAM only. A guest that changes them misleads nobody but itself.

use rekindle_devices::virtio::GuestRam;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::arch::layout::VMCLOCK;

const MAGIC: [u8; 4] = *b"VCLK";
const NO_COUNTER: u8 = 0xff;
const HAS_GENERATION: u64 = 1 << 8;
const NOTIFIES: u64 = 1 << 9;

/// Linux's `vmclock_abi`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Page {
    magic: [u8; 4],
    size: u32,
    version: u16,
    counter_id: u8,
    time_type: u8,
    /// Odd during an update. A reader starts again if it has changed.
    sequence: u32,
    disruptions: u64,
    flags: u64,
    time: [u64; 9],
    generation: u64,
}

pub fn create(memory: &GuestRam) -> Result<(), GuestMemoryError> {
    let page = Page {
        magic: MAGIC,
        size: (VMCLOCK.end - VMCLOCK.start) as u32,
        version: 1,
        counter_id: NO_COUNTER,
        flags: HAS_GENERATION | NOTIFIES,
        ..Page::new_zeroed()
    };
    memory.write_slice(page.as_bytes(), GuestAddress(VMCLOCK.start))
}

/// No vCPU runs. A guest that was booted without the device is left alone.
pub fn note_restore(memory: &GuestRam) -> Result<(), GuestMemoryError> {
    let mut page = Page::new_zeroed();
    memory.read_slice(page.as_mut_bytes(), GuestAddress(VMCLOCK.start))?;
    if page.magic != MAGIC {
        return Ok(());
    }
    page.sequence = page.sequence.wrapping_add(2);
    page.disruptions = page.disruptions.wrapping_add(1);
    page.generation = page.generation.wrapping_add(1);
    memory.write_slice(page.as_bytes(), GuestAddress(VMCLOCK.start))
}
