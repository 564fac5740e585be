//! Where a trust domain's blocks were last seen: a hash table in one sparse file, so that it costs
//! no memory. It is only a hint. Any bytes are a valid table, and processes share it without locks.
//!
//! It has levels, each four times the size of the one before, and an entry goes to the first level
//! whose bucket has room. Entries are replaced but never removed, so a bucket with room ends a
//! search, and the file grows with its content without ever being rebuilt.

use rekindle_disk::SharedStorage;
use rekindle_format::Digest;

use crate::HolderId;

const ENTRY_SIZE: usize = 16;
const BUCKET_ENTRIES: usize = 32;
const BUCKET_SIZE: u64 = (ENTRY_SIZE * BUCKET_ENTRIES) as u64;
const FIRST_LEVEL_BUCKETS: u64 = 4096;
/// Room for 2.7 TiB of distinct blocks.
const LEVELS: u32 = 7;
/// A block that every image has must not fill its buckets.
const MAX_PLACES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) holder: HolderId,
    pub(crate) block: u32,
}

#[derive(Clone, Copy)]
struct Entry {
    /// Zero in an entry that was never used.
    tag: u64,
    place: Place,
    offset: u64,
}

pub(crate) struct Catalog(pub(crate) SharedStorage);

impl Catalog {
    pub(crate) fn find(&self, digest: &Digest) -> Vec<Place> {
        let matching = self.chain(digest).filter(|entry| entry.tag == tag(digest));
        matching.map(|entry| entry.place).take(MAX_PLACES).collect()
    }

    /// A holder has one entry for a digest, which is moved to `place` only if `may_move`.
    pub(crate) fn record(
        &self,
        digest: &Digest,
        place: Place,
        may_move: bool,
        mut is_gone: impl FnMut(HolderId) -> bool,
    ) {
        let (mut equal, mut spare, mut last) = (Vec::new(), None, None);
        for entry in self.chain(digest) {
            if entry.tag == tag(digest) {
                if entry.place.holder == place.holder {
                    if may_move && entry.place != place {
                        self.write(entry.offset, digest, place);
                    }
                    return;
                }
                equal.push(entry.offset);
            }
            if spare.is_none() && (entry.tag == 0 || is_gone(entry.place.holder)) {
                spare = Some(entry.offset);
            }
            last = Some(entry.offset);
        }
        let crowded = equal.len() >= MAX_PLACES;
        let victim = crowded.then(|| equal[place.holder as usize % MAX_PLACES]);
        if let Some(offset) = victim.or(spare).or(last) {
            self.write(offset, digest, place);
        }
    }

    /// The entries that a search for `digest` passes, up to and with the first unused one.
    fn chain(&self, digest: &Digest) -> impl Iterator<Item = Entry> {
        let hash = digest.words()[1];
        let mut ended = false;
        let mut entries = (0..LEVELS).flat_map(move |level| {
            let buckets = FIRST_LEVEL_BUCKETS << (2 * level);
            let earlier = (buckets - FIRST_LEVEL_BUCKETS) / 3;
            let start = (earlier + hash % buckets) * BUCKET_SIZE;
            let mut bucket = [[0; ENTRY_SIZE]; BUCKET_ENTRIES];
            // A bucket that cannot be read is an empty one.
            let _ = self.0.read(bucket.as_flattened_mut(), start);
            bucket.into_iter().zip((start..).step_by(ENTRY_SIZE)).map(|(bytes, offset)| {
                let bits = u128::from_le_bytes(bytes);
                let place = Place { holder: (bits >> 64) as u32, block: (bits >> 96) as u32 };
                Entry { tag: bits as u64, place, offset }
            })
        });
        std::iter::from_fn(move || {
            let entry = if ended { None } else { entries.next() }?;
            ended = entry.tag == 0;
            Some(entry)
        })
    }

    fn write(&self, offset: u64, digest: &Digest, place: Place) {
        let bits = u128::from(tag(digest))
            | u128::from(place.holder) << 64
            | u128::from(place.block) << 96;
        // A lost hint costs a fetch, no more.
        let _ = self.0.write(&bits.to_le_bytes(), offset);
    }
}

fn tag(digest: &Digest) -> u64 {
    digest.words()[0] | 1
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rekindle_disk::HostFile;

    use super::*;

    fn catalog() -> Catalog {
        Catalog(Arc::new(HostFile::new(tempfile::tempfile().unwrap())))
    }

    /// Digests that all start in the same bucket.
    fn colliding(number: u32) -> Digest {
        let mut digest = Digest::of(&number.to_le_bytes());
        digest.0[8..10].fill(0);
        digest
    }

    #[test]
    fn entries_overflow_into_later_levels_and_reuse_those_of_gone_holders() {
        let catalog = catalog();
        for block in 0..200 {
            catalog.record(&colliding(block), Place { holder: 1, block }, true, |_| false);
        }
        for block in 0..200 {
            assert_eq!(catalog.find(&colliding(block)), [Place { holder: 1, block }]);
        }
        let place = Place { holder: 2, block: 0 };
        catalog.record(&colliding(200), place, true, |holder| holder == 1);
        assert_eq!(catalog.find(&colliding(200)), [place]);
        assert_eq!(catalog.find(&colliding(0)), []);
        assert_eq!(catalog.find(&colliding(199)).len(), 1);
    }

    #[test]
    fn a_common_block_keeps_few_places_and_always_the_newest() {
        let (catalog, digest) = (catalog(), colliding(0));
        for holder in 0..50 {
            catalog.record(&digest, Place { holder, block: 1 }, true, |_| false);
            catalog.record(&digest, Place { holder, block: 2 }, true, |_| false);
            catalog.record(&digest, Place { holder, block: 3 }, false, |_| false);
            assert!(catalog.find(&digest).contains(&Place { holder, block: 2 }));
        }
        assert_eq!(catalog.chain(&digest).count(), MAX_PLACES + 1);
    }
}
