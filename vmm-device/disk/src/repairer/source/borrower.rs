//! Leaves a block where another disk file has it, and points the own disk's map there.

use std::collections::HashMap;
use std::sync::Arc;

use super::block_source::{VerifiedBlock, WantedBlock};
use super::catalog::{DiskId, Place};
use crate::{MapEntry, MappedDisk};

/// Fewer blocks are copied, since every lender costs each reader of the disk a descriptor.
const WORTH_A_LENDER: u32 = 8;
const MAX_COUNTED_DISKS: usize = 4096;

/// The daemon's record of which disk files need which. A lender keeps what its borrowers' maps name.
pub trait Loans: Send + Sync {
    /// Makes `id` a lender of the own disk, if it can be one. Unless it `has_many` of the disk's
    /// blocks, it is taken only if it is likely to.
    fn borrow_from(&self, id: DiskId, has_many: bool) -> Option<Loan>;

    fn lender(&self, slot: u32) -> Option<DiskId>;
}

/// While it is held, no block is taken out of the lender.
pub struct Loan {
    pub slot: u32,
    pub guard: Box<dyn Send>,
}

pub(super) struct Borrower {
    disk: Arc<MappedDisk>,
    loans: Arc<dyn Loans>,
    /// How many wanted blocks each other disk was found to have.
    counts: HashMap<DiskId, u32>,
    held: HashMap<(DiskId, bool), Option<Loan>>,
}

impl Borrower {
    pub(super) fn new(disk: Arc<MappedDisk>, loans: Arc<dyn Loans>) -> Self {
        Self { disk, loans, counts: HashMap::new(), held: HashMap::new() }
    }

    pub(super) fn borrow(&mut self, wanted: &WantedBlock) -> Option<VerifiedBlock> {
        if self.counts.len() >= MAX_COUNTED_DISKS {
            self.counts.clear();
        }
        wanted.copies.iter().filter(|copy| copy.disk != wanted.place.disk).find_map(|copy| {
            let count = self.counts.entry(copy.disk).or_default();
            *count = count.saturating_add(1);
            let has_many = *count > WORTH_A_LENDER;
            let loan = self.held.entry((copy.disk, has_many));
            let slot =
                loan.or_insert_with(|| self.loans.borrow_from(copy.disk, has_many)).as_ref()?.slot;
            let block = wanted.read_from(&*self.disk.file(slot)?, copy.block)?;
            let entry = MapEntry { slot, block: copy.block };
            self.disk.borrow_block(wanted.place.block.into(), entry).ok().map(|()| block)
        })
    }

    /// The map names all that has been borrowed, so the lenders need not be held.
    pub(super) fn release(&mut self) {
        self.held.clear();
    }

    /// Where the own disk's `block` is, if it is borrowed.
    pub(super) fn place_of(&self, block: u64) -> Option<Place> {
        let entry = self.disk.borrowed(block)?;
        Some(Place { disk: self.loans.lender(entry.slot)?, block: entry.block })
    }
}
