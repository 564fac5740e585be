//! A set of a stream's blocks, which takes memory only for the spans that it touches.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{FANOUT, Slots};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockSet(BTreeMap<u64, Slots>);

impl BlockSet {
    pub fn get(&self, span: u64) -> Slots {
        self.0.get(&span).copied().unwrap_or(Slots::NONE)
    }

    pub fn contains(&self, block: u64) -> bool {
        self.get(block / FANOUT).contains((block % FANOUT) as usize)
    }

    pub fn insert(&mut self, span: u64, slots: Slots) {
        if !slots.is_empty() {
            self.0.entry(span).and_modify(|own| *own = *own | slots).or_insert(slots);
        }
    }

    pub fn remove(&mut self, span: u64, slots: Slots) {
        if self.0.get_mut(&span).is_some_and(|own| {
            *own = *own & !slots;
            own.is_empty()
        }) {
            self.0.remove(&span);
        }
    }

    pub fn extend(&mut self, other: &Self) {
        other.spans().for_each(|(span, slots)| self.insert(span, slots));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.values().map(|slots| slots.len()).sum()
    }

    /// In order. None is empty.
    pub fn spans(&self) -> impl Iterator<Item = (u64, Slots)> {
        self.0.iter().map(|(span, slots)| (*span, *slots))
    }

    /// In order. None crosses the end of a span.
    pub fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        self.spans().flat_map(|(span, slots)| {
            let block = move |slot: usize| span * FANOUT + slot as u64;
            slots.runs().map(move |run| block(run.start)..block(run.end))
        })
    }
}

impl FromIterator<(u64, Slots)> for BlockSet {
    fn from_iter<I: IntoIterator<Item = (u64, Slots)>>(spans: I) -> Self {
        let mut set = Self::default();
        spans.into_iter().for_each(|(span, slots)| set.insert(span, slots));
        set
    }
}
