//! The relocations that Linux's build appends to a kernel, or leaves in `vmlinux.relocs`.
//!
//! They are lists of 32-bit words, each led by a zero: places that hold a 64-bit address, places
//! that hold an inverse 32-bit one (newer kernels lack this list), and places that hold a 32-bit one.
//! A word is the low half of the place's linked virtual address.

use crate::Error;

/// The low half of the virtual address at which a kernel is linked to see physical address zero.
pub(crate) const KERNEL_MAP: u64 = 0x8000_0000;

type List<'a> = &'a [[u8; 4]];

pub struct Relocations<'a> {
    wide: List<'a>,
    inverse: List<'a>,
    narrow: List<'a>,
}

impl<'a> Relocations<'a> {
    /// Far more than any kernel has.
    pub const MAX_BYTES: u64 = 32 << 20;

    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let (words, []) = bytes.as_chunks() else { return Err(Error::Relocations) };
        match *words.split(|word| *word == [0; 4]).take(5).collect::<Vec<_>>() {
            [[], wide @ [_, ..], narrow] => Ok(Self { wide, inverse: &[], narrow }),
            [[], wide @ [_, ..], inverse, narrow] => Ok(Self { wide, inverse, narrow }),
            _ => Err(Error::Relocations),
        }
    }

    /// Moves a loaded kernel up by `offset` in virtual memory. `image` starts with the byte that was
    /// linked for the physical address `linked_at`.
    pub fn apply(&self, image: &mut [u8], linked_at: u64, offset: u64) -> Result<(), Error> {
        self.apply_moved(image, linked_at, offset, |at| at)
    }

    /// The same, if `moved` says where in `image` each offset has gone.
    pub(crate) fn apply_moved(
        &self,
        image: &mut [u8],
        linked_at: u64,
        offset: u64,
        mut moved: impl FnMut(u32) -> u32,
    ) -> Result<(), Error> {
        let base = KERNEL_MAP.wrapping_add(linked_at) as u32;
        let short = offset as u32;
        let mut find = |place: u32| moved(place.wrapping_sub(base)) as usize;
        patch(image, &mut find, self.wide, |old| {
            u64::from_le_bytes(old).wrapping_add(offset).to_le_bytes()
        })?;
        patch(image, &mut find, self.inverse, |old| {
            u32::from_le_bytes(old).wrapping_sub(short).to_le_bytes()
        })?;
        patch(image, &mut find, self.narrow, |old| {
            u32::from_le_bytes(old).wrapping_add(short).to_le_bytes()
        })
    }
}

fn patch<const N: usize>(
    image: &mut [u8],
    mut find: impl FnMut(u32) -> usize,
    places: List,
    change: impl Fn([u8; N]) -> [u8; N],
) -> Result<(), Error> {
    for &place in places {
        let at = find(u32::from_le_bytes(place));
        let field = image.get_mut(at..).and_then(<[u8]>::first_chunk_mut);
        let field = field.ok_or(Error::StrayRelocation)?;
        *field = change(*field);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINKED_AT: u64 = 0x100_0000;
    const FIRST: u32 = 0x8100_0000;

    fn bytes(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    fn apply(words: &[u32]) -> Result<Vec<u8>, Error> {
        let mut image = bytes(&[0xffe0_0000, 7, 0x1000_0000, 0x1000_0000]);
        Relocations::parse(&bytes(words))?.apply(&mut image, LINKED_AT, 0x20_0000)?;
        Ok(image)
    }

    #[test]
    fn each_list_has_its_effect_and_the_inverse_one_may_be_absent() {
        let three = apply(&[0, FIRST, 0, FIRST + 8, 0, FIRST + 12]);
        assert_eq!(three, Ok(bytes(&[0, 8, 0x0fe0_0000, 0x1020_0000])));
        let two = apply(&[0, FIRST, 0, FIRST + 8]);
        assert_eq!(two, Ok(bytes(&[0, 8, 0x1020_0000, 0x1000_0000])));
    }

    #[test]
    fn other_lists_and_stray_places_are_refused() {
        for words in [&[][..], &[0, FIRST], &[FIRST, 0, 0], &[0, 0], &[0, FIRST, 0, 0, 0]] {
            assert_eq!(apply(words), Err(Error::Relocations), "{words:x?}");
        }
        for place in [FIRST - 1, FIRST + 9, u32::MAX, 1] {
            assert_eq!(apply(&[0, place, 0]), Err(Error::StrayRelocation), "{place:x}");
        }
    }
}
