//! Where a paused vCPU will go on: at its next instruction, and wherever an interrupt has come in.

use rekindle_devices::virtio::GuestRam;
use vm_memory::{Bytes, GuestAddress};

/// `int3`.
pub const TRAP: u8 = 0xcc;

const PAGE: u64 = 4096;
const ADDRESS_BITS: u64 = 0x000f_ffff_ffff_f000;
const PRESENT: u64 = 1;
const HUGE: u64 = 1 << 7;
/// In the frame of an interrupt, this follows the address that it interrupted.
const KERNEL_CODE_SEGMENT: u64 = 0x10;
/// No stack of Linux's is larger, and an unmapped page follows each.
const MAX_STACK_PAGES: u64 = 8;
/// An NMI on an interrupt on a task.
const MAX_DEPTH: usize = 3;

pub struct Position {
    pub instruction: u64,
    /// If it was asked for, and the vCPU is in the kernel.
    pub stack: Option<Stack>,
}

pub struct Stack {
    pub pointer: u64,
    pub page_table: u64,
    pub levels: u32,
}

impl Position {
    pub fn resumes_at(&self, memory: &GuestRam, is_wanted: &impl Fn(u64) -> bool) -> bool {
        let in_stack = |stack: &Stack| stack.has_frame(memory, stack.pointer, MAX_DEPTH, is_wanted);
        is_wanted(self.instruction) || self.stack.as_ref().is_some_and(in_stack)
    }
}

impl Stack {
    fn has_frame(
        &self,
        memory: &GuestRam,
        from: u64,
        depth: usize,
        is_wanted: &impl Fn(u64) -> bool,
    ) -> bool {
        let is_in_kernel = (from as i64) < 0;
        let words = if depth > 0 && is_in_kernel { self.words(memory, from) } else { Vec::new() };
        let is_frame = |pair: &[u64]| pair[1] & 0xffff == KERNEL_CODE_SEGMENT && is_wanted(pair[0]);
        // The stack that was left is named in the last word, or in a frame that ends there.
        let mut outer = words.iter().rev().take(2);
        words.windows(2).any(is_frame)
            || outer.any(|&pointer| self.has_frame(memory, pointer, depth - 1, is_wanted))
    }

    /// Up to the top of that stack.
    fn words(&self, memory: &GuestRam, from: u64) -> Vec<u64> {
        let pages = (0..MAX_STACK_PAGES).map_while(|index| {
            let address = from.checked_add(index * PAGE)?;
            let mut page = [0; PAGE as usize];
            memory.read_slice(&mut page, self.page_of(memory, address)?).ok().map(|()| page)
        });
        let bytes = pages.collect::<Vec<_>>().concat();
        let words = bytes.as_chunks().0.iter().skip((from % PAGE / 8) as usize);
        words.map(|&word| u64::from_le_bytes(word)).collect()
    }

    fn page_of(&self, memory: &GuestRam, address: u64) -> Option<GuestAddress> {
        let mut entry = self.page_table;
        for level in (0..self.levels).rev() {
            let shift = 12 + 9 * level;
            let slot = (entry & ADDRESS_BITS) + (address >> shift & 511) * 8;
            entry = memory.read_obj(GuestAddress(slot)).ok().filter(|it| it & PRESENT != 0)?;
            if level == 0 || entry & HUGE != 0 {
                let within = (1 << shift) - 1;
                return Some(GuestAddress((entry & !within | address & within) & ADDRESS_BITS));
            }
        }
        None
    }
}
