//! The virtio block device. Memory is mapped one to one, so a pointer is its own physical address.

#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc_zeroed, handle_alloc_error};
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use rekindle_handover::{DEVICE, DEVICE_SIZE};
use virtio_drivers::device::blk::{BlkReq, BlkResp, SECTOR_SIZE, VirtIOBlk};
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::{BufferDirection, Error, Hal, PAGE_SIZE, PhysAddr};

use crate::arch;

/// It ends with the VM. The driver's `drop` would wait for a live queue to stop, which takes a reset.
pub struct Device(ManuallyDrop<VirtIOBlk<OneToOne, MmioTransport<'static>>>);

impl Device {
    /// # Safety
    /// There is only one device, so there may be only one call.
    pub unsafe fn take() -> Option<Self> {
        // SAFETY: The monitor puts the device's registers there, and nothing else uses them.
        let transport = unsafe { MmioTransport::new(NonNull::new(DEVICE as _)?, DEVICE_SIZE) };
        VirtIOBlk::new(transport.ok()?).ok().map(ManuallyDrop::new).map(Self)
    }

    pub fn size(&self) -> u64 {
        self.0.capacity() * SECTOR_SIZE as u64
    }

    /// Takes whole sectors. Unlike the driver's own blocking read, it does not spin while it waits.
    pub fn read(&mut self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let request = &mut BlkReq::default();
        let response = &mut BlkResp::default();
        let sector = offset as usize / SECTOR_SIZE;
        // SAFETY: The three buffers stay borrowed and untouched until the request is completed below.
        let token = unsafe { self.0.read_blocks_nb(sector, request, bytes, response) }?;
        while self.0.peek_used().is_none() {
            arch::wait_for_device();
        }
        // SAFETY: They are the buffers of `token`, the only request.
        unsafe { self.0.complete_read_blocks(token, request, bytes, response) }
    }
}

struct OneToOne;

// SAFETY: `dma_alloc` gives zeroed, aligned pages that nothing else uses, and the device reaches all
// memory at the addresses that the program does.
unsafe impl Hal for OneToOne {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        let layout = Layout::from_size_align(pages.max(1) * PAGE_SIZE, PAGE_SIZE);
        let layout = layout.expect("a queue takes a few pages");
        // SAFETY: The size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) });
        let start = start.unwrap_or_else(|| handle_alloc_error(layout));
        (start.as_ptr() as PhysAddr, start)
    }

    /// The VM ends with its device, so nothing is freed.
    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize) -> i32 {
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        NonNull::new(address as *mut u8).expect("no device lies at zero")
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        buffer.cast::<u8>().as_ptr() as PhysAddr
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {}
}
