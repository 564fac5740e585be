//! Cuts the functions apart, wherever nothing but relocations holds them together.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, OpKind};
use object::{Object, ObjectSymbol, SymbolKind};
use rekindle_kernel::plan::PIECE_UNIT;

use super::kernel::{Error, Kernel, unfit};

pub(super) struct Pieces {
    /// The linked address of each, and then the end of the last.
    pub bounds: Vec<u64>,
}

impl Pieces {
    /// `unwound` has the address of each of the unwinder's entries, and `relocated` of each field
    /// that has a relocation.
    pub fn find(
        kernel: &Kernel,
        region: Range<u64>,
        unwound: &[u64],
        relocated: &HashSet<u64>,
    ) -> Result<Self, Error> {
        let text = kernel.section(".text")?;
        let code = |range: Range<u64>| {
            let offset = |address: u64| Some(address.checked_sub(text.address)? as usize);
            text.bytes.get(offset(range.start)?..offset(range.end)?)
        };
        let is_aligned = |address: u64| address.is_multiple_of(PIECE_UNIT as u64);
        if code(region.clone()).is_none() || !is_aligned(region.end) || !is_aligned(text.address) {
            return Err(unfit("they lie outside its text, or are not aligned"));
        }
        let functions = kernel.file.symbols().filter(|it| it.kind() == SymbolKind::Text);
        let functions = functions.map(|it| it.address()..it.address().saturating_add(it.size()));
        let functions = Vec::from_iter(functions.filter(|it| region.contains(&it.start)));

        // The first stays, since the end of what lies before it has the same address. One with no entry
        // of the unwinder's at its start relies on that of the one before.
        let can_start = |&start: &u64| {
            start > region.start && is_aligned(start) && unwound.binary_search(&start).is_ok()
        };
        let mut bounds = BTreeSet::from_iter(functions.iter().map(|it| it.start).filter(can_start));
        let mut join = |one: u64, other: u64| {
            let between = bounds.range(one.min(other).saturating_add(1)..);
            for bound in Vec::from_iter(between.take_while(|&&it| it <= one.max(other)).copied()) {
                bounds.remove(&bound);
            }
        };
        for function in functions {
            let bytes = code(function.clone()).ok_or(Error::Damaged)?;
            join(function.start, function.end.saturating_sub(1).max(function.start));
            // Within one section of one file, the assembler has filled in distances itself.
            for instruction in Decoder::with_ip(64, bytes, function.start, DecoderOptions::NONE) {
                let target = match instruction.op0_kind() {
                    OpKind::NearBranch64 => instruction.near_branch64(),
                    _ if instruction.is_ip_rel_memory_operand() => {
                        instruction.memory_displacement64()
                    }
                    _ => continue,
                };
                let is_own = (function.start..=function.end).contains(&target);
                if !is_own
                    && !(instruction.ip()..instruction.next_ip()).any(|at| relocated.contains(&at))
                {
                    if !region.contains(&target) {
                        return Err(unfit(format!("{:#x} lacks a relocation", instruction.ip())));
                    }
                    join(instruction.ip(), target);
                }
            }
        }
        if !(2..usize::from(u16::MAX)).contains(&bounds.len()) {
            return Err(unfit(format!(
                "they make {} pieces, and a plan holds 2 to 65,534",
                bounds.len()
            )));
        }
        Ok(Self { bounds: bounds.into_iter().chain([region.end]).collect() })
    }

    /// From one. Zero is for all that stays.
    pub fn number_at(&self, address: u64) -> u16 {
        (self.bounds.partition_point(|&bound| bound <= address) % self.bounds.len()) as u16
    }
}
