//! Where a trust domain's blocks were last seen: a hash table in one sparse file, so that it costs
//! no memory. It is only a hint. Any bytes are a valid table, and processes share it without locks.
//!
//! It has levels, each four times the size of the one before. Once a bucket is full, each of its four
//! children starts, when it is first needed, as a copy of the entries that fall to it. So a digest has
//! one bucket, the deepest that is not empty, and the file grows without ever being rebuilt.

use rekindle_format::Digest;

use crate::SharedStorage;

const ENTRY_SIZE: usize = 16;
const BUCKET_ENTRIES: usize = 32;
const BUCKET_SIZE: u64 = (ENTRY_SIZE * BUCKET_ENTRIES) as u64;
const FIRST_LEVEL_BUCKETS: u64 = 4096;
/// Room for 2 TiB of distinct blocks.
const LEVELS: u32 = 7;
/// A block that every image has must not fill its buckets.
const MAX_PLACES: usize = 4;

pub type DiskId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) disk: DiskId,
    pub(crate) block: u32,
}

#[derive(Clone, Copy)]
struct Entry {
    /// Zero in an entry that was never used.
    tag: u64,
    place: Place,
}

struct Bucket {
    level: u32,
    /// Of the bucket in the file.
    offset: u64,
    bytes: [[u8; ENTRY_SIZE]; BUCKET_ENTRIES],
}

pub(crate) struct Catalog {
    file: SharedStorage,
    /// Where the last search ended. Buckets fill evenly, so the next most likely takes one read.
    level: u32,
}

impl Catalog {
    pub(crate) fn new(file: SharedStorage) -> Self {
        Self { file, level: 0 }
    }

    pub(crate) fn find(&mut self, digest: &Digest) -> Vec<Place> {
        let (tag, bucket) = (tag(digest), self.search(tag(digest)));
        let matching = bucket.entries().filter(|entry| entry.tag == tag);
        matching.map(|entry| entry.place).take(MAX_PLACES).collect()
    }

    /// A disk has one entry for a digest, which is moved to `place` only if `may_move`.
    pub(crate) fn record(
        &mut self,
        digest: &Digest,
        place: Place,
        may_move: bool,
        mut is_gone: impl FnMut(DiskId) -> bool,
    ) {
        let new = Entry { tag: tag(digest), place };
        let bucket = self.search(new.tag);
        let mut equal = Vec::new();
        let mut spare = None;
        let mut equal_spare = None;
        for (slot, entry) in bucket.entries().enumerate() {
            if entry.tag == new.tag {
                if entry.place.disk == place.disk {
                    if may_move && entry.place != place {
                        self.write(bucket.offset, slot, &[new.encode()]);
                    }
                    return;
                }
                equal.push(slot);
            }
            if (spare.is_none() || entry.tag == new.tag) && is_gone(entry.place.disk) {
                spare = spare.or(Some(slot));
                equal_spare = equal_spare.or((entry.tag == new.tag).then_some(slot));
            }
        }
        // The first place stays, so that deleting all later disks leaves the block to be found.
        let victim = (equal.len() >= MAX_PLACES)
            .then(|| equal_spare.unwrap_or(equal[1 + place.disk as usize % (MAX_PLACES - 1)]));
        let unused = Some(bucket.entries().count()).filter(|&slot| slot < BUCKET_ENTRIES);
        match victim.or(equal_spare).or(spare).or(unused) {
            Some(slot) => self.write(bucket.offset, slot, &[new.encode()]),
            None => self.start_child(&bucket, new),
        }
    }

    fn start_child(&self, full: &Bucket, new: Entry) {
        for level in full.level + 1..LEVELS {
            let offset = offset_of(new.tag, level);
            let heirs = full.entries().filter(|entry| offset_of(entry.tag, level) == offset);
            let entries = Vec::from_iter(heirs.chain([new]).map(Entry::encode));
            self.write(offset, 0, &entries[..entries.len().min(BUCKET_ENTRIES)]);
            if entries.len() <= BUCKET_ENTRIES {
                return;
            }
        }
        self.write(offset_of(new.tag, LEVELS - 1), BUCKET_ENTRIES - 1, &[new.encode()]);
    }

    fn search(&mut self, tag: u64) -> Bucket {
        let mut bucket = self.read(tag, self.level);
        while bucket.is_empty() && bucket.level > 0 {
            bucket = self.read(tag, bucket.level - 1);
        }
        while (self.level..LEVELS - 1).contains(&bucket.level) && bucket.is_full() {
            let child = self.read(tag, bucket.level + 1);
            if child.is_empty() {
                break;
            }
            bucket = child;
        }
        self.level = bucket.level;
        bucket
    }

    fn read(&self, tag: u64, level: u32) -> Bucket {
        let mut bucket = Bucket { level, offset: offset_of(tag, level), bytes: [[0; _]; _] };
        // A bucket that cannot be read is an empty one.
        let _ = self.file.read(bucket.bytes.as_flattened_mut(), bucket.offset);
        bucket
    }

    fn write(&self, bucket: u64, slot: usize, entries: &[[u8; ENTRY_SIZE]]) {
        // A lost hint costs a fetch, no more.
        let _ = self.file.write(entries.as_flattened(), bucket + (slot * ENTRY_SIZE) as u64);
    }
}

impl Bucket {
    /// Up to the first unused one.
    fn entries(&self) -> impl Iterator<Item = Entry> {
        self.bytes.iter().map(Entry::decode).take_while(|entry| entry.tag != 0)
    }

    fn is_empty(&self) -> bool {
        self.entries().next().is_none()
    }

    fn is_full(&self) -> bool {
        self.entries().count() == BUCKET_ENTRIES
    }
}

impl Entry {
    fn decode(bytes: &[u8; ENTRY_SIZE]) -> Self {
        let bits = u128::from_le_bytes(*bytes);
        let place = Place { disk: (bits >> 64) as u32, block: (bits >> 96) as u32 };
        Self { tag: bits as u64, place }
    }

    fn encode(self) -> [u8; ENTRY_SIZE] {
        let Place { disk, block } = self.place;
        (u128::from(self.tag) | u128::from(disk) << 64 | u128::from(block) << 96).to_le_bytes()
    }
}

fn offset_of(tag: u64, level: u32) -> u64 {
    let buckets = FIRST_LEVEL_BUCKETS << (2 * level);
    let earlier = (buckets - FIRST_LEVEL_BUCKETS) / 3;
    (earlier + (tag >> 1) % buckets) * BUCKET_SIZE
}

fn tag(digest: &Digest) -> u64 {
    digest.words()[0] | 1
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::os::HostFile;

    fn catalog() -> Catalog {
        Catalog::new(Arc::new(HostFile::new(tempfile::tempfile().unwrap())))
    }

    /// Digests that share a bucket in the first `levels`.
    fn colliding(number: u32, levels: u32) -> Digest {
        let mut digest = Digest::of(&number.to_le_bytes());
        let word = digest.words()[0] & !((FIRST_LEVEL_BUCKETS << (2 * levels - 1)) - 1);
        digest.0[..8].copy_from_slice(&word.to_le_bytes());
        digest
    }

    fn place(disk: DiskId, block: u32) -> Place {
        Place { disk, block }
    }

    #[test]
    fn entries_are_found_as_buckets_split_wherever_a_search_begins() {
        for levels in [1, 3] {
            let mut catalog = catalog();
            for block in 0..600 {
                catalog.record(&colliding(block, levels), place(1, block), true, |_| false);
            }
            assert!(catalog.level > levels);
            for block in 0..600 {
                assert_eq!(catalog.find(&colliding(block, levels)), [place(1, block)]);
                catalog.level = block % LEVELS;
                catalog.record(&colliding(block, levels), place(1, !block), true, |_| false);
                catalog.level = block / LEVELS % LEVELS;
                assert_eq!(catalog.find(&colliding(block, levels)), [place(1, !block)]);
            }
        }
    }

    #[test]
    fn the_entries_of_gone_disks_are_used_before_the_file_grows() {
        let mut catalog = catalog();
        for disk in 0..10 {
            for block in 0..BUCKET_ENTRIES as u32 {
                let digest = colliding(100 * disk + block, 1);
                catalog.record(&digest, place(disk, block), true, |other| other < disk);
            }
        }
        assert_eq!(catalog.file.size().unwrap(), BUCKET_SIZE);
        assert_eq!(catalog.find(&colliding(800, 1)), []);
        assert_eq!(catalog.find(&colliding(900, 1)), [place(9, 0)]);
    }

    #[test]
    fn a_full_bucket_of_the_last_level_still_takes_the_newest() {
        let mut catalog = catalog();
        for block in 0..100 {
            catalog.record(&colliding(block, LEVELS), place(1, block), true, |_| false);
            assert_eq!(catalog.find(&colliding(block, LEVELS)), [place(1, block)]);
        }
    }

    #[test]
    fn a_common_block_keeps_few_places_and_always_the_first_and_the_newest() {
        let mut catalog = catalog();
        let digest = colliding(0, 1);
        for disk in 0..50 {
            catalog.record(&digest, Place { disk, block: 1 }, true, |_| false);
            catalog.record(&digest, Place { disk, block: 2 }, true, |_| false);
            catalog.record(&digest, Place { disk, block: 3 }, false, |_| false);
            assert!(catalog.find(&digest).contains(&Place { disk, block: 2 }));
        }
        assert_eq!(catalog.search(tag(&digest)).entries().count(), MAX_PLACES);
        assert_eq!(catalog.find(&digest)[0].disk, 0);
    }
}
