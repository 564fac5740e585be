//! Which pages of guest RAM this process has written, for diff snapshots and captures. KVM sees only the guest's
//! own writes. Until it is started it records nothing, and takes no memory.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use vm_memory::bitmap::{Bitmap, NewBitmap, RefSlice, WithBitmapSlice};

const PAGE: usize = 4096;

/// A bit for each page of one region, as in KVM's log.
#[derive(Debug, Default)]
pub struct DirtyBitmap(OnceLock<Box<[AtomicU64]>>);

impl DirtyBitmap {
    pub fn start(&self, region_bytes: usize) {
        self.0.get_or_init(|| (0..region_bytes.div_ceil(64 * PAGE)).map(|_| 0.into()).collect());
    }

    /// Adds `more` to the record, and returns the sum.
    pub fn merge(&self, more: &[u64]) -> Vec<u64> {
        self.words()
            .iter()
            .zip(more)
            .map(|(own, more)| own.fetch_or(*more, Relaxed) | more)
            .collect()
    }

    /// Empties the record, and returns it with `more`. Devices may be writing meanwhile.
    pub fn take(&self, more: &[u64]) -> Vec<u64> {
        self.words().iter().zip(more).map(|(own, more)| own.swap(0, Acquire) | more).collect()
    }

    pub fn clear(&self) {
        self.words().iter().for_each(|word| word.store(0, Relaxed));
    }

    fn words(&self) -> &[AtomicU64] {
        self.0.get().map_or(&[], |words| words)
    }
}

impl<'a> WithBitmapSlice<'a> for DirtyBitmap {
    type S = RefSlice<'a, Self>;
}

impl Bitmap for DirtyBitmap {
    #[inline]
    fn mark_dirty(&self, offset: usize, len: usize) {
        let Some(words) = self.0.get() else { return };
        for page in offset / PAGE..(offset + len).div_ceil(PAGE) {
            words.get(page / 64).map(|word| word.fetch_or(1 << (page % 64), Release));
        }
    }

    fn dirty_at(&self, offset: usize) -> bool {
        let page = offset / PAGE;
        self.words().get(page / 64).is_some_and(|word| word.load(Relaxed) >> (page % 64) & 1 == 1)
    }

    #[inline]
    fn slice_at(&self, start: usize) -> RefSlice<'_, Self> {
        RefSlice::new(self, start)
    }
}

impl NewBitmap for DirtyBitmap {
    fn with_len(_: usize) -> Self {
        Self::default()
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, MmapRegion};

    use crate::virtio::GuestRam;

    #[test]
    fn writes_count_from_the_start_until_they_are_cleared() {
        let memory = GuestRam::from_ranges(&[(GuestAddress(0), 128 << 12)]).unwrap();
        let written = MmapRegion::bitmap(memory.iter().next().unwrap());
        memory.write_obj(1u8, GuestAddress(0)).unwrap();
        written.start(128 << 12);
        memory.write_obj(1u16, GuestAddress((64 << 12) - 1)).unwrap();
        assert_eq!(written.merge(&[2, 0]), [1 << 63 | 2, 1]);
        written.clear();
        assert_eq!(written.merge(&[0, 0]), [0, 0]);
    }
}
