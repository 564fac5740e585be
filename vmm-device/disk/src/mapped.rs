//! A disk file that borrows some of its blocks from others, so that the host holds each once.
//!
//! Its map has an entry for each block: which lender has it, and where. Any bytes are a valid map,
//! since all that is read through it is verified.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use rekindle_format::{BLOCK_BYTES, FANOUT};

use crate::{SharedStorage, Storage};

/// Stands for the map itself among the files of a [`MappedDisk`]. Lenders count up from it.
pub const MAP_SLOT: u32 = 0;
pub const MAX_LENDERS: usize = 64;
const ENTRY_SIZE: usize = 8;
const MAX_RANGES: usize = u64::BITS as usize;
const ENTRIES_AT_ONCE: usize = FANOUT as usize;

/// Where a borrowed block is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapEntry {
    pub slot: u32,
    pub block: u32,
}

impl MapEntry {
    /// Each entry of `map` from block `first` on that is not empty, with its block.
    pub fn scan(map: &dyn Storage, first: u64) -> impl Iterator<Item = io::Result<(u64, Self)>> {
        let mut next = Some(first);
        let pages = std::iter::from_fn(move || {
            let from = next.take()?;
            let data =
                Some(map.next_data(from * ENTRY_SIZE as u64)).filter(|it| *it != u64::MAX)?;
            let first = from.max(data / ENTRY_SIZE as u64);
            let mut page = [[0; ENTRY_SIZE]; ENTRIES_AT_ONCE];
            let read = map.read(page.as_flattened_mut(), first * ENTRY_SIZE as u64);
            next = matches!(read, Ok(1..)).then_some(first + ENTRIES_AT_ONCE as u64);
            let entries =
                (first..).zip(page.map(Self::decode)).filter(|(_, it)| it.slot != MAP_SLOT);
            Some(read.err().map(Err).into_iter().chain(entries.map(Ok)))
        });
        pages.flatten()
    }

    fn decode(bytes: [u8; ENTRY_SIZE]) -> Self {
        let bits = u64::from_le_bytes(bytes);
        Self { slot: bits as u32, block: (bits >> 32) as u32 }
    }

    fn encode(self) -> [u8; ENTRY_SIZE] {
        (u64::from(self.slot) | u64::from(self.block) << 32).to_le_bytes()
    }
}

type Files = BTreeMap<u32, SharedStorage>;
type Read = fn(&dyn Storage, &mut [u8], u64) -> io::Result<usize>;

/// A block whose lender it has not been given is read from its own file.
pub struct MappedDisk {
    own: SharedStorage,
    files: RwLock<Arc<Files>>,
}

impl MappedDisk {
    pub fn new(own: SharedStorage) -> Arc<Self> {
        Arc::new(Self { own, files: RwLock::default() })
    }

    /// Gives it the map or a lender, or takes that away.
    pub fn set(&self, slot: u32, file: Option<SharedStorage>) {
        let mut files = self.files.write().unwrap_or_else(PoisonError::into_inner);
        let files = Arc::make_mut(&mut files);
        match file {
            Some(file) => files.insert(slot, file),
            None => files.remove(&slot),
        };
    }

    pub fn file(&self, slot: u32) -> Option<SharedStorage> {
        self.files()?.get(&slot).cloned()
    }

    /// From now on, `block` is read from a lender.
    pub fn borrow_block(&self, block: u64, from: MapEntry) -> io::Result<()> {
        let map = self.file(MAP_SLOT).ok_or(io::ErrorKind::NotFound)?;
        map.write(&from.encode(), block * ENTRY_SIZE as u64)
    }

    /// `None` for a block that is read from its own file.
    pub fn borrowed(&self, block: u64) -> Option<MapEntry> {
        let files = self.files()?;
        let mut bytes = [0; ENTRY_SIZE];
        files[&MAP_SLOT].read(&mut bytes, block * ENTRY_SIZE as u64).ok()?;
        Some(MapEntry::decode(bytes)).filter(|entry| lender(&files, *entry).is_some())
    }

    /// `None` if it has no map.
    fn files(&self) -> Option<Arc<Files>> {
        let files = self.files.read().unwrap_or_else(PoisonError::into_inner);
        files.contains_key(&MAP_SLOT).then(|| files.clone())
    }

    fn read_by(&self, read: Read, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let Some(files) = self.files() else { return read(&*self.own, buffer, offset) };
        let end = offset + buffer.len() as u64;
        let mut at = offset;
        while at < end {
            let first = at / BLOCK_BYTES;
            let count = ENTRIES_AT_ONCE.min((end.div_ceil(BLOCK_BYTES) - first) as usize);
            let entries = &mut [[0; ENTRY_SIZE]; ENTRIES_AT_ONCE][..count];
            read(&*files[&MAP_SLOT], entries.as_flattened_mut(), first * ENTRY_SIZE as u64)?;
            for run in entries.chunk_by(follows) {
                let entry = MapEntry::decode(run[0]);
                let stop = end.min((at / BLOCK_BYTES + run.len() as u64) * BLOCK_BYTES);
                let part = &mut buffer[(at - offset) as usize..(stop - offset) as usize];
                let got = match lender(&files, entry) {
                    Some(file) => {
                        read(file, part, u64::from(entry.block) * BLOCK_BYTES + at % BLOCK_BYTES)
                    }
                    None => read(&*self.own, part, at),
                };
                part[got?..].fill(0);
                at = stop;
            }
        }
        Ok(buffer.len())
    }

    /// The blocks of this range are in its own file from now on.
    fn give_back(&self, offset: u64, len: u64) -> io::Result<()> {
        let Some(map) = self.file(MAP_SLOT) else { return Ok(()) };
        let blocks = offset / BLOCK_BYTES..(offset + len).div_ceil(BLOCK_BYTES);
        for first in blocks.clone().step_by(ENTRIES_AT_ONCE) {
            let count = ENTRIES_AT_ONCE.min((blocks.end - first) as usize);
            let entries = &mut [0; ENTRY_SIZE * ENTRIES_AT_ONCE][..count * ENTRY_SIZE];
            let at = first * ENTRY_SIZE as u64;
            if map.read(entries, at).is_err() || !rekindle_format::is_zero(entries) {
                entries.fill(0);
                map.write(entries, at)?;
            }
        }
        Ok(())
    }
}

/// For each of `ranges` that is whole blocks in one run: the slot of its file, and its place there.
fn locate_together(
    map: &dyn Storage,
    ranges: &[Range<u64>],
    slots: &mut [Option<u32>],
    sources: &mut [Range<u64>],
) {
    let in_map = |offset: u64| offset / BLOCK_BYTES * ENTRY_SIZE as u64;
    let count = |range: &Range<u64>| ((range.end - range.start) / BLOCK_BYTES) as usize;
    let is_whole =
        |it: &Range<u64>| !it.is_empty() && (it.start | it.end).is_multiple_of(BLOCK_BYTES);
    let total = ranges.iter().map(count).sum();
    if ranges.len() > MAX_RANGES || total > ENTRIES_AT_ONCE || !ranges.iter().all(is_whole) {
        return;
    }
    for (source, range) in sources.iter_mut().zip(ranges) {
        *source = in_map(range.start)..in_map(range.end);
    }
    let entries = &mut [[0; ENTRY_SIZE]; ENTRIES_AT_ONCE][..total];
    let found = map.read_together(entries.as_flattened_mut(), &sources[..ranges.len()]);
    let mut rest = &*entries;
    for (at, range) in ranges.iter().enumerate() {
        let own;
        (own, rest) = rest.split_at(count(range));
        let MapEntry { slot, block } = MapEntry::decode(own[0]);
        let start = if slot == MAP_SLOT { range.start } else { u64::from(block) * BLOCK_BYTES };
        sources[at] = start..start + (range.end - range.start);
        let is_one_run = own.array_windows().all(|[one, next]| follows(one, next));
        slots[at] = (found >> at & 1 == 1 && is_one_run).then_some(slot);
    }
}

/// Whether two blocks in a row are read from one file in a row.
fn follows(one: &[u8; ENTRY_SIZE], next: &[u8; ENTRY_SIZE]) -> bool {
    let [one, next] = [*one, *next].map(MapEntry::decode);
    one.slot == next.slot && (one.slot == MAP_SLOT || one.block.checked_add(1) == Some(next.block))
}

fn lender(files: &Files, entry: MapEntry) -> Option<&dyn Storage> {
    files.get(&entry.slot).filter(|_| entry.slot != MAP_SLOT).map(|file| &**file)
}

impl Storage for MappedDisk {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_by(|file, buffer, offset| file.read(buffer, offset), buffer, offset)
    }

    fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_by(|file, buffer, offset| file.read_ready(buffer, offset), buffer, offset)
    }

    fn read_together(&self, buffer: &mut [u8], ranges: &[Range<u64>]) -> u64 {
        let Some(files) = self.files() else { return self.own.read_together(buffer, ranges) };
        let mut slots = [None; MAX_RANGES];
        let mut sources = [const { 0..0 }; MAX_RANGES];
        locate_together(&*files[&MAP_SLOT], ranges, &mut slots, &mut sources);
        let mut filled = 0;
        let mut first = 0;
        let mut rest = buffer;
        for run in slots[..ranges.len().min(MAX_RANGES)].chunk_by(PartialEq::eq) {
            let members = first..first + run.len();
            let length: u64 = ranges[members.clone()].iter().map(|it| it.end - it.start).sum();
            let part;
            (part, rest) = rest.split_at_mut(length as usize);
            let file = match run[0] {
                Some(MAP_SLOT) => Some(&self.own),
                slot => slot.and_then(|slot| files.get(&slot)),
            };
            filled |= file.map_or(0, |file| file.read_together(part, &sources[members])) << first;
            first += run.len();
        }
        filled
    }

    fn check_room(&self, offset: u64, len: u64) -> io::Result<()> {
        self.own.check_room(offset, len)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.own.write(data, offset)?;
        self.give_back(offset, data.len() as u64)
    }

    fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        self.own.zero(offset, len)?;
        self.give_back(offset, len)
    }

    fn sync(&self) -> io::Result<()> {
        self.files().iter().flat_map(|files| files.values()).try_for_each(|file| file.sync())?;
        self.own.sync()
    }

    fn next_data(&self, offset: u64) -> u64 {
        let own = self.own.next_data(offset);
        let Some(map) = self.file(MAP_SLOT).filter(|_| own > offset) else { return own };
        match MapEntry::scan(&*map, offset / BLOCK_BYTES).next() {
            Some(Ok((block, _))) => own.min(offset.max(block * BLOCK_BYTES)),
            Some(Err(_)) => offset,
            None => own,
        }
    }

    fn size(&self) -> io::Result<u64> {
        self.own.size()
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.own.resize(size)
    }
}

#[cfg(test)]
mod tests {
    use rekindle_format::BLOCK_SIZE;

    use super::*;
    use crate::os::HostFile;

    const BLOCKS: u64 = 300;

    fn file(bytes: &[u8]) -> SharedStorage {
        let file = HostFile::new(tempfile::tempfile().unwrap());
        file.write(bytes, 0).unwrap();
        Arc::new(file)
    }

    #[test]
    fn it_reads_as_a_plain_file_with_the_same_blocks_would() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut lent = vec![0; 2 * BLOCKS as usize * BLOCK_SIZE];
        rng.fill(&mut lent);
        let lenders = lent.split_at(lent.len() / 2);
        let mut model = vec![0; lenders.0.len()];
        let disk = MappedDisk::new(file(&[]));
        disk.resize(model.len() as u64).unwrap();
        for (slot, bytes) in [(MAP_SLOT, &[][..]), (1, lenders.0), (2, lenders.1)] {
            disk.set(slot, Some(file(bytes)));
        }
        assert_eq!(disk.next_data(0), u64::MAX);
        let bytes = |block: u64| block as usize * BLOCK_SIZE..(block as usize + 1) * BLOCK_SIZE;
        for round in 0..300 {
            let [to, from] = [(); 2].map(|()| rng.u64(..BLOCKS - 8));
            let slot = rng.u32(..4);
            for step in 0..rng.u64(1..8) {
                let block = &mut model[bytes(to + step)];
                let offset = (to + step) * BLOCK_BYTES;
                if let 1 | 2 = slot {
                    block.copy_from_slice(
                        &[lenders.0, lenders.1][slot as usize - 1][bytes(from + step)],
                    );
                    disk.borrow_block(to + step, MapEntry { slot, block: (from + step) as u32 })
                } else {
                    block.fill(slot as u8);
                    if slot == 0 {
                        disk.zero(offset, BLOCK_BYTES)
                    } else {
                        disk.write(block, offset)
                    }
                }
                .unwrap();
            }
            let start = rng.usize(..model.len());
            let mut found = vec![7; rng.usize(..=model.len() - start)];
            disk.read(&mut found, start as u64).unwrap();
            assert!(found == model[start..][..found.len()], "round {round}");
            let zeros = model[start..].iter().take_while(|byte| **byte == 0).count();
            assert!(
                start + zeros == model.len()
                    || disk.next_data(start as u64) <= (start + zeros) as u64
            );
        }
    }

    /// A file that reads all ranges together.
    struct Batching(SharedStorage);

    impl Storage for Batching {
        fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
            self.0.read(buffer, offset)
        }
        fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
            self.0.read(buffer, offset)
        }
        fn read_together(&self, mut buffer: &mut [u8], ranges: &[Range<u64>]) -> u64 {
            ranges.iter().enumerate().fold(0, |filled, (at, range)| {
                let part = buffer.split_off_mut(..(range.end - range.start) as usize).unwrap();
                filled | u64::from(self.read(part, range.start).unwrap() == part.len()) << at
            })
        }
        fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
            self.0.write(data, offset)
        }
        fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
            self.0.zero(offset, len)
        }
        fn sync(&self) -> io::Result<()> {
            self.0.sync()
        }
        fn next_data(&self, offset: u64) -> u64 {
            self.0.next_data(offset)
        }
        fn size(&self) -> io::Result<u64> {
            self.0.size()
        }
        fn resize(&self, size: u64) -> io::Result<()> {
            self.0.resize(size)
        }
    }

    #[test]
    fn ranges_that_are_one_run_each_are_read_together() {
        let blocks = |first: u8| Vec::from_iter((first..first + 8).flat_map(|it| [it; BLOCK_SIZE]));
        let batching = |bytes: &[u8]| Arc::new(Batching(file(bytes))) as SharedStorage;
        let disk = MappedDisk::new(batching(&blocks(10)));
        disk.set(MAP_SLOT, Some(batching(&[0; 8 * ENTRY_SIZE])));
        disk.set(1, Some(batching(&blocks(20))));
        for (to, block) in [(0, 5), (1, 6), (4, 0)] {
            disk.borrow_block(to, MapEntry { slot: 1, block }).unwrap();
        }
        let ranges =
            [0..2, 4..5, 2..4, 3..5, 1..2].map(|it| it.start * BLOCK_BYTES..it.end * BLOCK_BYTES);
        let mut found = [[0; BLOCK_SIZE]; 8];
        assert_eq!(disk.read_together(found.as_flattened_mut(), &ranges), 0b10111);
        assert_eq!(found.map(|block| block[0]), [25, 26, 20, 12, 13, 0, 0, 26]);
    }

    #[test]
    fn any_bytes_are_a_map() {
        let mut noise = vec![0; 4096];
        fastrand::Rng::with_seed(2).fill(&mut noise);
        noise[..16].copy_from_slice(&[MapEntry { slot: 1, block: u32::MAX }.encode(); 2].concat());
        let disk = MappedDisk::new(file(&[5; 4 * BLOCK_SIZE]));
        disk.set(MAP_SLOT, Some(file(&noise)));
        disk.set(1, Some(file(&[6; BLOCK_SIZE])));
        let mut found = [[7; BLOCK_SIZE]; 4];
        disk.read(found.as_flattened_mut(), 0).unwrap();
        assert_eq!(found.map(|block| block[0]), [0, 0, 5, 5]);
    }
}
