//! How many blocks of each span the healer knows to be wrong: one byte for 512 KiB of disk.

use rekindle_format::{FANOUT, Geometry};

use crate::protocol::HealStatus;

const UNCHECKED: u8 = u8::MAX;

pub(super) struct DamageMap {
    wrong: Vec<u8>,
    pub(super) totals: HealStatus,
}

impl DamageMap {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let totals = HealStatus { total_blocks: geometry.blocks(), ..HealStatus::default() };
        Self { wrong: vec![UNCHECKED; geometry.spans() as usize], totals }
    }

    pub(super) fn set(&mut self, span: u64, wrong: u8) {
        let wrong = wrong.min(FANOUT as u8);
        let before = std::mem::replace(&mut self.wrong[span as usize], wrong);
        let totals = &mut self.totals;
        if before == UNCHECKED {
            totals.checked_blocks += (totals.total_blocks - span * FANOUT).min(FANOUT);
        } else {
            totals.wrong_blocks -= u64::from(before);
            totals.repaired_blocks += u64::from(before.saturating_sub(wrong));
        }
        totals.wrong_blocks += u64::from(wrong);
    }

    /// The first span from `span` on that is not known to be sound, or the number of spans.
    pub(super) fn next_suspect(&self, span: u64) -> u64 {
        span + self.wrong[span as usize..].iter().take_while(|&&wrong| wrong == 0).count() as u64
    }
}
