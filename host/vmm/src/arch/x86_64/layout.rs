//! The guest's physical addresses, I/O ports and interrupt lines. What is `pub` here, each
//! architecture has.

use std::ops::Range;

use rekindle_devices::tpm::crb;
use rekindle_devices::transport::mmio;

use crate::arch::Slot;

pub(super) const GDT: u64 = 0x500;
pub(super) const ZERO_PAGE: u64 = 0x7000;
pub(super) const STACK_TOP: u64 = 0x9000;
/// Six pages: the two upper levels, and a directory for each of the first four GiB.
pub(super) const PAGE_TABLES: u64 = 0x9000;
pub(super) const COMMAND_LINE: u64 = 0x2_0000;
/// Below one MiB, the guest is told that its RAM ends here, as on a PC.
pub(super) const LOW_RAM_END: u64 = 0x9_fc00;
/// For a kernel without ACPI, which searches this last KiB of low memory.
pub(super) const MP_TABLE: u64 = LOW_RAM_END;
pub const VMCLOCK: Range<u64> = 0xd_e000..0xd_f000;
/// Sixteen bytes that differ in each VM, and in each clone of a snapshot.
pub const GENERATION_ID: u64 = 0xd_f000;
/// Starts with the root pointer, where a kernel that searches for it looks first.
pub(super) const ACPI_TABLES: u64 = 0xe_0000;
pub(super) const RESET_VECTOR: u64 = 0xf_fff0;
pub(super) const HIGH_RAM: u64 = 1 << 20;

/// Kept free of RAM, for devices.
pub(super) const DEVICE_GAP: Range<u64> = 3 << 30..4 << 30;
/// Where Firecracker's guests say that they have booted.
pub const BOOT_TIMER: u64 = DEVICE_GAP.start;
const FIRST_VIRTIO_SLOT: u64 = BOOT_TIMER + mmio::SIZE;
/// The one register of the device that the guest's module drives.
pub const DOORBELL: u64 = 0xd000_0000;
/// For the BARs of PCI devices.
pub const PCI_MEMORY: Range<u64> = 0xe000_0000..0xe100_0000;
/// Where a PC has its TPM.
pub const TPM: Range<u64> = 0xfed4_0000..0xfed4_0000 + crb::SIZE;
pub(super) const IO_APIC: u32 = 0xfec0_0000;
pub(super) const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs for itself on Intel processors.
pub(super) const KVM_TSS: usize = 0xfffb_d000;

pub(super) const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub const SERIAL_IRQ: u32 = 4;
/// Has the guest look at all its ACPI devices that have events.
pub const EVENT_IRQ: u32 = 3;
pub(super) const KEYBOARD_PORT: u16 = 0x60;
pub(super) const KEYBOARD_IRQ: u32 = 1;
/// The keyboard controller's command port, and the command that resets a PC.
pub(super) const RESET_PORT: u16 = 0x64;
pub(super) const RESET_COMMAND: u8 = 0xfe;
/// ACPI's sleep control and status register, and the sleep type that means off.
pub(super) const SLEEP_PORT: u16 = 0x600;
pub(super) const SLEEP_TYPE_OFF: u8 = 5;

pub(super) const PCI_PORTS: Range<u16> = 0xcf8..0xd00;

pub(super) const IO_APIC_LINES: u32 = 24;
/// From here on, KVM's interrupt numbers stand for messages of PCI devices.
pub const FIRST_MESSAGE_IRQ: u32 = IO_APIC_LINES;
/// The remaining lines. Each virtio device has one to itself.
const VIRTIO_IRQS: Range<u32> = 5..IO_APIC_LINES;
pub const MAX_VIRTIO_DEVICES: usize = (VIRTIO_IRQS.end - VIRTIO_IRQS.start) as usize;

pub fn virtio_slots() -> impl Iterator<Item = Slot> {
    let addresses = (FIRST_VIRTIO_SLOT..).step_by(mmio::SIZE as usize);
    addresses.zip(VIRTIO_IRQS).map(|(address, irq)| Slot { address, irq })
}

/// The number of the slot that `address` would be in, and the offset within it.
pub fn find_virtio_slot(address: u64) -> Option<(usize, u64)> {
    let offset = address.checked_sub(FIRST_VIRTIO_SLOT)?;
    Some(((offset / mmio::SIZE) as usize, offset % mmio::SIZE))
}

/// The first place at or above `address` where a device's memory can start.
pub fn device_memory_above(address: u64) -> u64 {
    /// Linux adds memory in blocks of up to this size.
    const ALIGNMENT: u64 = 2 << 30;
    address.max(DEVICE_GAP.end).next_multiple_of(ALIGNMENT)
}

/// Where `mib` MiB of RAM go.
pub fn ram(mib: u32) -> Vec<Range<u64>> {
    let size = u64::from(mib) << 20;
    let below = size.min(DEVICE_GAP.start);
    let ranges = [0..below, DEVICE_GAP.end..DEVICE_GAP.end + size - below];
    ranges.into_iter().filter(|range| !range.is_empty()).collect()
}
