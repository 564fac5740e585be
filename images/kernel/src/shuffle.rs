//! Loads a kernel with its functions in a random order, by its plan.
//!
//! Five tables are in the order of the functions: the code itself, the unwinder's two, and the symbols'
//! offsets and names. Each has a run of bytes for each piece, and the runs go straight to their new places
//! as the file is read. So nothing is sorted or copied whole.

use std::ops::Range;

use crate::kallsyms::{MARKER_EVERY, name_size};
use crate::plan::{ABSOLUTE, PIECE_UNIT, Piece, Plan};
use crate::{Error, Relocations};

/// Small enough to stay in the processor's cache.
const CHUNK: usize = 128 << 10;
const TEXT: usize = 0;
const ORC_ADDRESSES: usize = 1;
const SYMBOL_OFFSETS: usize = 3;
const TABLES: usize = 5;

fn sizes(piece: Piece) -> [usize; TABLES] {
    let [text, orc, symbols, names] =
        [piece.text_units, piece.orc_entries, piece.symbols, piece.name_bytes].map(usize::from);
    [text * PIECE_UNIT, orc * 4, orc * 6, symbols * 4, names]
}

/// Where each piece went: its linked address and how far, 32 bits each, and last where the pieces end.
#[derive(Default)]
pub struct ShuffleMap(pub Vec<u8>);

impl ShuffleMap {
    /// Takes any bytes.
    pub fn follow(moves: &[u8], linked: u64) -> u64 {
        let half = |entry: &[u8; 8], at: usize| u32::from_le_bytes(entry.as_chunks().0[at]);
        let entries = moves.as_chunks().0;
        let before = &entries[..entries.partition_point(|entry| half(entry, 0) <= linked as u32)];
        linked.wrapping_add_signed(before.last().map_or(0, |entry| half(entry, 1) as i32).into())
    }
}

pub struct Shuffle<'a> {
    plan: Plan<'a>,
    /// Of each table, as linked.
    spans: [Range<usize>; TABLES],
    /// For each piece, where its runs go.
    places: Vec<[u32; TABLES]>,
    /// Where each piece's code was linked, and then where the last ends.
    linked: Vec<u32>,
    /// How far each piece's code moves, by its number.
    distances: Vec<u32>,
    loaded: usize,
}

impl<'a> Shuffle<'a> {
    /// For an image of `size` bytes. `random` has a word for each piece.
    pub fn new(plan: Plan<'a>, size: usize, random: &[u32]) -> Result<Self, Error> {
        let header = plan.header;
        let count = plan.header.pieces as usize;
        let mut order = Vec::from_iter(0..count as u16);
        // With under 2^16 pieces, no order is favoured by more than one part in 2^16 at any step.
        for (last, &word) in (0..count).zip(random) {
            order.swap(last, ((u64::from(word) * (last as u64 + 1)) >> 32) as usize);
        }
        let starts = [
            header.text,
            header.orc_addresses,
            header.orc_entries,
            header.symbol_offsets,
            header.symbol_names,
        ];
        let mut spans = starts.map(|start| start as usize..start as usize);
        let mut places = vec![[0; TABLES]; count];
        for index in order.into_iter().map(usize::from) {
            places[index] = spans.each_ref().map(|span| span.end as u32);
            spans.iter_mut().zip(sizes(plan.piece(index))).for_each(|(span, run)| span.end += run);
        }
        if spans.iter().any(|span| span.end > size.min(u32::MAX as usize)) {
            return Err(Error::StrayPlan);
        }
        let mut linked = vec![header.text];
        let mut distances = vec![0];
        for (index, place) in places.iter().enumerate() {
            distances.push(place[TEXT].wrapping_sub(linked[index]));
            linked.push(linked[index] + sizes(plan.piece(index))[TEXT] as u32);
        }
        Ok(Self { plan, spans, places, linked, distances, loaded: 0 })
    }

    /// Fills the part `segment` of `image`. `read` gets offsets within that segment, front to back.
    pub fn load<E>(
        &mut self,
        image: &mut [u8],
        segment: Range<usize>,
        mut read: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut tables: [usize; TABLES] = std::array::from_fn(|table| table);
        tables.sort_by_key(|&table| self.spans[table].start);
        let mut at = segment.start;
        let mut buffer = Vec::new();
        for table in tables {
            let span = &self.spans[table];
            if span.start < at || span.end > segment.end {
                continue;
            }
            read(at - segment.start, &mut image[at..span.start])?;
            at = span.start;
            let mut held = 0..0;
            for (index, place) in self.places.iter().enumerate() {
                let mut to = place[table] as usize;
                let mut left = sizes(self.plan.piece(index))[table];
                while left > 0 {
                    if held.is_empty() {
                        buffer.resize(CHUNK.min(span.end - at), 0);
                        read(at - segment.start, &mut buffer)?;
                        (held, at) = (0..buffer.len(), at + buffer.len());
                    }
                    let size = left.min(held.len());
                    image[to..][..size].copy_from_slice(&buffer[held.start..][..size]);
                    (held.start, to, left) = (held.start + size, to + size, left - size);
                }
            }
            self.loaded |= 1 << table;
        }
        read(at - segment.start, &mut image[at..segment.end])
    }

    /// Makes the loaded image right for its new order, and moves it up by `offset` in virtual memory.
    pub fn finish(
        &self,
        image: &mut [u8],
        relocations: &Relocations,
        linked_at: u64,
        offset: u64,
    ) -> Result<(), Error> {
        let fixed = (self.loaded == (1 << TABLES) - 1).then_some(image).and_then(|image| {
            self.fix_references(image)?;
            self.fix_runs(image);
            self.fix_exceptions(image)?;
            self.fix_symbol_index(image)?;
            Some(image)
        });
        // Relocations come in order, so most lie in the piece of the one before.
        let mut last = (0..0, 0);
        relocations.apply_moved(fixed.ok_or(Error::StrayPlan)?, linked_at, offset, |at| {
            if !last.0.contains(&at) {
                last = self.around(at);
            }
            at.wrapping_add(last.1)
        })
    }

    pub fn moves(&self, linked_at: u64) -> ShuffleMap {
        let base = crate::relocations::KERNEL_MAP.wrapping_add(linked_at) as u32;
        let distances = self.distances[1..].iter().chain(&[0]);
        let pairs = self.linked.iter().zip(distances).map(|(at, by)| [at.wrapping_add(base), *by]);
        ShuffleMap(pairs.flatten().flat_map(u32::to_le_bytes).collect())
    }

    /// The linked offsets that move together with `at`, and how far.
    fn around(&self, at: u32) -> (Range<u32>, u32) {
        let number = self.linked.partition_point(|&start| start <= at);
        let start = number.checked_sub(1).map_or(0, |index| self.linked[index]);
        let end = self.linked.get(number).map_or(u32::MAX, |&end| end);
        (start..end, self.distances.get(number).map_or(0, |&distance| distance))
    }

    /// A kernel's addresses differ in their low halves only, so every field is taken as 32 bits.
    fn fix_references(&self, image: &mut [u8]) -> Option<()> {
        let halves =
            |&[a, b, c, d]: &[u8; 4]| (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
        let distance = |piece: u16| self.distances.get(usize::from(piece)).copied();
        let mut words = self.plan.fixups;
        while !words.is_empty() {
            let [base, head] = words.split_off(..2)? else { return None };
            let (piece, count) = halves(head);
            let own = distance(piece)?;
            let place = image.get_mut(u32::from_le_bytes(*base).wrapping_add(own) as usize..)?;
            let less = if count & ABSOLUTE == 0 { own } else { 0 };
            for (at, target) in
                words.split_off(..usize::from(count & !ABSOLUTE))?.iter().map(halves)
            {
                let field = place.get_mut(usize::from(at)..)?.first_chunk_mut()?;
                add(field, distance(target)?.wrapping_sub(less));
            }
        }
        Some(())
    }

    fn fix_runs(&self, image: &mut [u8]) {
        let mut linked = self.plan.header.orc_addresses;
        for (index, place) in self.places.iter().enumerate() {
            let sizes = sizes(self.plan.piece(index));
            let distance = self.distances[index + 1];
            // These are distances, from fields that have moved too.
            let change = distance.wrapping_sub(place[ORC_ADDRESSES].wrapping_sub(linked));
            let run = &mut image[place[ORC_ADDRESSES] as usize..][..sizes[ORC_ADDRESSES]];
            run.as_chunks_mut().0.iter_mut().for_each(|field| add(field, change));
            linked += sizes[ORC_ADDRESSES] as u32;
            let run = &mut image[place[SYMBOL_OFFSETS] as usize..][..sizes[SYMBOL_OFFSETS]];
            for field in run.as_chunks_mut().0 {
                // Where per-CPU symbols have the positive offsets, the others count downwards.
                let is_negative = i32::from_le_bytes(*field) < 0;
                add(field, if is_negative { distance.wrapping_neg() } else { distance });
            }
        }
    }

    /// Each entry has the distances to an instruction and to its handler, and a word of data.
    fn fix_exceptions(&self, image: &mut [u8]) -> Option<()> {
        let header = self.plan.header;
        let count = Some(header.exception_count as usize).filter(|&count| count < 1 << 20)?;
        let table = image.get_mut(header.exceptions as usize..)?.get_mut(..count * 12)?;
        let table = table.as_chunks_mut::<4>().0.as_chunks_mut::<3>().0;
        let place = |entry: usize, word: usize| header.exceptions + (entry * 12 + word * 4) as u32;
        let decode = |(entry, words): (usize, &[[u8; 4]; 3])| {
            let linked = |word| u32::from_le_bytes(words[word]).wrapping_add(place(entry, word));
            ([0, 1].map(linked).map(|at| at.wrapping_add(self.around(at).1)), words[2])
        };
        let mut entries = Vec::from_iter(table.iter().enumerate().map(decode));
        entries.sort_unstable();
        for (entry, (addresses, data)) in entries.into_iter().enumerate() {
            let distance =
                |word: usize| addresses[word].wrapping_sub(place(entry, word)).to_le_bytes();
            table[entry] = [distance(0), distance(1), data];
        }
        Some(())
    }

    /// The markers in the names, and the symbols' numbers in the order of their names.
    fn fix_symbol_index(&self, image: &mut [u8]) -> Option<()> {
        let header = self.plan.header;
        let count = Some(header.all_symbols as usize).filter(|&count| count < 1 << 21)?;
        let mut offset = 0;
        for symbol in 0..count {
            if symbol % MARKER_EVERY == 0 {
                let marker = header.markers as usize + symbol / MARKER_EVERY * 4;
                *image.get_mut(marker..)?.first_chunk_mut()? = (offset as u32).to_le_bytes();
            }
            offset += name_size(image.get(header.all_names as usize + offset..)?)?.1;
        }
        (self.spans[SYMBOL_OFFSETS].len() / 4 <= count).then_some(())?;
        let mut numbers = Vec::with_capacity(count);
        for (index, place) in self.places.iter().enumerate() {
            let first = (place[SYMBOL_OFFSETS] - header.symbol_offsets) / 4;
            numbers.extend(first..first + u32::from(self.plan.piece(index).symbols));
        }
        let sequence = image.get_mut(header.sequence as usize..)?.get_mut(..count * 3)?;
        for field in sequence.as_chunks_mut().0 {
            let [a, b, c] = *field;
            let old = u32::from_be_bytes([0, a, b, c]).wrapping_sub(header.first_symbol);
            if let Some(new) = numbers.get(old as usize) {
                field.copy_from_slice(&new.wrapping_add(header.first_symbol).to_be_bytes()[1..]);
            }
        }
        Some(())
    }
}

fn add(field: &mut [u8; 4], change: u32) {
    *field = u32::from_le_bytes(*field).wrapping_add(change).to_le_bytes();
}
