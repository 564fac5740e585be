//! The memory that the guest's module has set aside, and its word on where the kernel is.

use rekindle_devices::virtio::GuestRam;
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use crate::error::{Context, Error};

const PAGE: usize = 4096;

/// `struct rekindle_offer`. One without pages says that there is no such memory any more.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Offer {
    pub init_task: u64,
    pub init_task_physical: u64,
    pub return_thunk: u64,
    pub text: u64,
    pub data: u64,
    /// Physical.
    pub text_pages: Vec<u64>,
    pub data_pages: Vec<u64>,
}

impl Offer {
    pub fn is_in(&self, memory: &GuestRam) -> bool {
        let is_page =
            |&at: &u64| at.is_multiple_of(PAGE as u64) && memory.address_in_range(GuestAddress(at));
        self.text_pages.iter().chain(&self.data_pages).all(is_page)
    }

    /// Of an address in the kernel's image, which is all in one piece.
    pub fn physical(&self, address: u64) -> GuestAddress {
        GuestAddress(address.wrapping_sub(self.init_task).wrapping_add(self.init_task_physical))
    }
}

/// Pages that the guest sees as one run of bytes.
pub struct Area<'a>(pub &'a [u64]);

impl Area<'_> {
    pub fn size(&self) -> usize {
        self.0.len() * PAGE
    }

    pub fn write(&self, memory: &GuestRam, at: u32, bytes: &[u8]) -> Result<(), Error> {
        self.each_piece(at, bytes.len(), |address, range| {
            memory.write_slice(&bytes[range], address)
        })
    }

    pub fn read(&self, memory: &GuestRam, at: u32, size: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; size];
        self.each_piece(at, size, |address, range| memory.read_slice(&mut bytes[range], address))?;
        Ok(bytes)
    }

    fn each_piece(
        &self,
        start: u32,
        size: usize,
        mut access: impl FnMut(GuestAddress, std::ops::Range<usize>) -> vm_memory::GuestMemoryResult<()>,
    ) -> Result<(), Error> {
        let failure = "cannot reach the module's memory";
        let mut done = 0;
        while done < size {
            let at = start as usize + done;
            let end = size.min(done + PAGE - at % PAGE);
            let page = self.0.get(at / PAGE).ok_or("it is too small").context(failure)?;
            access(GuestAddress(page.wrapping_add((at % PAGE) as u64)), done..end)
                .context(failure)?;
            done = end;
        }
        Ok(())
    }
}
