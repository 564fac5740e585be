//! Chooses a kernel's random addresses, among the same virtual slots as Linux's own boot code.

use std::ops::Range;

/// The kernel maps itself with pages of this size.
pub const SLOT: u64 = 2 << 20;
/// The virtual address space that Linux sets aside for its image.
const KERNEL_SPACE: u64 = 1 << 30;

/// How far above its linked addresses a kernel goes. The two are independent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub physical_offset: u64,
    pub virtual_offset: u64,
}

impl Placement {
    /// For a kernel that was linked for the physical addresses `linked`, in RAM that is free up to
    /// `limit`. With no room to move, an offset is zero.
    pub fn random<E>(
        linked: &Range<u64>,
        limit: u64,
        mut random: impl FnMut() -> Result<u64, E>,
    ) -> Result<Self, E> {
        let mut offset_below = |limit: u64| {
            let slots = (limit / SLOT).saturating_sub(linked.end.div_ceil(SLOT)) + 1;
            Ok(below(slots, &mut random)? * SLOT)
        };
        Ok(Self {
            physical_offset: offset_below(limit)?,
            virtual_offset: offset_below(KERNEL_SPACE)?,
        })
    }
}

/// Draws again past the last whole multiple of `count`, which would favour low results.
fn below<E>(count: u64, mut random: impl FnMut() -> Result<u64, E>) -> Result<u64, E> {
    loop {
        let drawn = random()?;
        if drawn < u64::MAX / count * count {
            return Ok(drawn % count);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// Every offset from zero to `last` was drawn, no other, and none suspiciously often.
    fn assert_uniform(offsets: impl Iterator<Item = u64>, last: u64) {
        let mut counts = BTreeMap::<u64, f64>::new();
        offsets.for_each(|offset| *counts.entry(offset).or_default() += 1.0);
        assert!(counts.keys().copied().eq((0..=last).step_by(SLOT as usize)));
        let slots = counts.len() as f64;
        let expected = counts.values().sum::<f64>() / slots;
        let chi_squared: f64 = counts.values().map(|n| (n - expected).powi(2) / expected).sum();
        assert!(chi_squared < slots + 4.0 * (2.0 * slots).sqrt(), "{chi_squared}, {slots} slots");
    }

    #[test]
    fn offsets_are_uniform_over_all_slots() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut draw =
            |_| Placement::random(&(16 * MIB..59 * MIB), 501 * MIB, || Ok::<_, ()>(rng.u64(..)));
        let drawn: Vec<_> = (0..500_000).map(&mut draw).map(Result::unwrap).collect();
        assert_uniform(drawn.iter().map(|at| at.physical_offset), (500 - 60) * MIB);
        assert_uniform(drawn.iter().map(|at| at.virtual_offset), (1024 - 60) * MIB);
        let at_the_bottom = drawn.iter().filter(|at| at.physical_offset < 40 * MIB);
        assert_uniform(at_the_bottom.map(|at| at.virtual_offset), (1024 - 60) * MIB);
    }

    #[test]
    fn a_draw_that_would_be_biased_is_repeated() {
        let mut draws = [u64::MAX - 1, 7].into_iter();
        assert_eq!(below(10, || draws.next().ok_or(())), Ok(7));
    }

    #[test]
    fn with_no_room_it_stays() {
        let placed = Placement::random(&(MIB..2000 * MIB), 2000 * MIB, || Ok::<_, ()>(12345));
        assert_eq!(placed, Ok(Placement::default()));
    }
}
