//! What has changed since each capture that a later one may build on.
//!
//! Only the client knows whether a capture was published. So the one that it last built on is kept
//! beside the newest, and a failed checkpoint costs the next nothing.

use rekindle_format::{BlockSet, Digest};

/// The one that was last built on, and the newest.
const MAX_MARKS: usize = 3;

#[derive(Clone, Default)]
pub struct Changed {
    /// By their offsets in the memory file.
    pub pages: BlockSet,
    /// `None` for all that the drive's overlay holds.
    pub blocks: Option<BlockSet>,
}

#[derive(Default)]
pub struct Marks(Vec<(Digest, Changed)>);

impl Marks {
    /// For a VM that has just been loaded from the release whose memory has this root hash.
    pub fn at_load(memory: Digest) -> Self {
        Self(vec![(memory, Changed::default())])
    }

    /// Returns what has changed since `id`, and forgets all others if that is known.
    pub fn build_on(&mut self, id: Option<Digest>) -> Option<Changed> {
        let (_, changed) = self.0.iter().find(|(own, _)| Some(*own) == id)?.clone();
        self.0.retain(|(own, _)| Some(*own) == id);
        Some(changed)
    }

    pub fn add(&mut self, id: Digest) {
        if self.0.len() >= MAX_MARKS {
            self.0.remove(1);
        }
        self.0
            .push((id, Changed { pages: BlockSet::default(), blocks: Some(BlockSet::default()) }));
    }

    pub fn note(&mut self, pages: &BlockSet, blocks: &BlockSet) {
        for (_, changed) in &mut self.0 {
            changed.pages.extend(pages);
            changed.blocks.iter_mut().for_each(|own| own.extend(blocks));
        }
    }
}

#[cfg(test)]
mod tests {
    use rekindle_format::Slots;

    use super::*;

    #[test]
    fn a_capture_that_was_never_published_loses_no_change() {
        let [first, lost, third] = [b"1", b"2", b"3"].map(|text| Digest::of(text));
        let page = |slot| BlockSet::from_iter([(0, Slots::one(slot))]);
        let mut marks = Marks::at_load(first);
        marks.note(&page(0), &page(0));
        assert!(marks.build_on(Some(first)).unwrap().blocks.is_none());
        marks.add(lost);
        marks.note(&page(1), &page(1));
        assert_eq!(marks.build_on(Some(first)).unwrap().pages.get(0), Slots::range(0..2));
        marks.add(third);
        marks.note(&page(2), &page(3));
        let since = marks.build_on(Some(third)).unwrap();
        assert_eq!((since.pages, since.blocks), (page(2), Some(page(3))));
        assert!(marks.build_on(Some(lost)).is_none());
        (0..9).for_each(|full| marks.add(Digest::of(&[full])));
        assert_eq!((marks.0.len(), marks.build_on(Some(third)).unwrap().pages), (3, page(2)));
    }
}
