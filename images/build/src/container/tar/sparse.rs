//! Files that are stored without their holes: by GNU's and star's own headers, and by versions 0.0,
//! 0.1 and 1.0 of GNU's pax records.

use std::io::{self, Read};
use std::ops::Range;

use super::fields::{Header, RECORD, Records, cut_short, damaged, decimal, field, record};

const MAX_EXTENTS: usize = 1 << 20;
/// An offset and a length, in a header.
const ENTRY: usize = 24;
const MAX_DIGITS: usize = 20;

/// Which parts of a file are stored, one after the other. The rest is zeros.
#[derive(Clone, Default)]
pub(crate) struct SparseMap {
    pub size: u64,
    /// In order, apart, not empty, and within `size`.
    pub extents: Vec<Range<u64>>,
    entries: usize,
}

impl SparseMap {
    pub fn dense(size: u64) -> Self {
        Self { size, extents: Vec::from_iter((size > 0).then_some(0..size)), entries: 0 }
    }

    pub fn stored_bytes(&self) -> u64 {
        self.extents.iter().map(|extent| extent.end - extent.start).sum()
    }

    /// Of a member of type `S`. More of the map may follow its header, in `input`.
    pub(super) fn of_header(header: &Header, input: &mut impl Read) -> io::Result<Self> {
        let is_star = header[257..].starts_with(b"ustar\0");
        let (entries, mut has_more, size) = match is_star {
            // Later versions of star have the whole map after the header.
            true if header[345] != 0 || header[366] == 0 => (&[][..], true, &header[452..464]),
            true => (&header[356..452], header[355] != 0, &header[452..464]),
            false => (&header[386..482], header[482] != 0, &header[483..495]),
        };
        let mut map = Self { size: field(size, None)?, ..Self::default() };
        map.add_entries(entries)?;
        while has_more {
            let block = read_block(input)?;
            map.add_entries(&block[..21 * ENTRY])?;
            has_more = block[21 * ENTRY] != 0;
        }
        Ok(map)
    }

    /// `None` if the member is not sparse. In version 1.0 the map is at the start of its `data`.
    pub(super) fn of_records(records: &Records, data: &mut impl Read) -> io::Result<Option<Self>> {
        let get = |key: &str| record(records, &format!("GNU.sparse.{key}"));
        let Some(size) = get("realsize").or(get("size")) else {
            let is_sparse = records.iter().any(|(key, _)| key.starts_with(b"GNU.sparse."));
            return if is_sparse { Err(damaged()) } else { Ok(None) };
        };
        let mut map = Self { size: decimal(size)?, ..Self::default() };
        match (get("major"), get("map")) {
            (Some(b"1"), _) => map.add_lines(data)?,
            (Some(b"0") | None, Some(list)) => map.add_pairs(list.split(|&byte| byte == b','))?,
            (Some(b"0") | None, None) => {
                let keys: [&[u8]; 2] = [b"GNU.sparse.offset", b"GNU.sparse.numbytes"];
                let numbers = records.iter().filter(|(key, _)| keys.contains(&&key[..]));
                map.add_pairs(numbers.map(|(_, value)| &value[..]))?;
            }
            _ => return Err(io::Error::other("it is stored in an unknown sparse format")),
        }
        Ok(Some(map))
    }

    fn add_entries(&mut self, entries: &[u8]) -> io::Result<()> {
        for entry in entries.chunks(ENTRY).take_while(|entry| entry[12] != 0) {
            self.add(field(&entry[..12], None)?, field(&entry[12..], None)?)?;
        }
        Ok(())
    }

    fn add_pairs<'a>(&mut self, mut numbers: impl Iterator<Item = &'a [u8]>) -> io::Result<()> {
        while let Some(offset) = numbers.next() {
            self.add(decimal(offset)?, decimal(numbers.next().ok_or_else(damaged)?)?)?;
        }
        Ok(())
    }

    /// A count, and then so many pairs, one number to a line. They are padded to whole blocks.
    fn add_lines(&mut self, data: &mut impl Read) -> io::Result<()> {
        let mut text = Vec::new();
        let mut number = || loop {
            if let Some(end) = text.iter().position(|&byte| byte == b'\n') {
                let number = decimal::<u64>(&text[..end]);
                text.drain(..=end);
                return number;
            }
            if text.len() > MAX_DIGITS {
                return Err(damaged());
            }
            text.extend(read_block(data)?);
        };
        for _ in 0..number()? {
            self.add(number()?, number()?)?;
        }
        Ok(())
    }

    fn add(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.entries += 1;
        if self.entries > MAX_EXTENTS {
            return Err(io::Error::other("it is stored in more than 1,048,576 parts"));
        }
        let end = offset.checked_add(length).filter(|end| *end <= self.size).ok_or_else(damaged)?;
        match self.extents.last() {
            _ if length == 0 => {}
            Some(last) if offset < last.end => return Err(damaged()),
            _ => self.extents.push(offset..end),
        }
        Ok(())
    }
}

fn read_block(input: &mut impl Read) -> io::Result<Header> {
    let mut block = [0; RECORD];
    input.read_exact(&mut block).map_err(|why| match why.kind() {
        io::ErrorKind::UnexpectedEof => cut_short(),
        _ => why,
    })?;
    Ok(block)
}

/// A whole file, from its map and the bytes that are stored.
pub(crate) struct Contents<'a, R> {
    stored: R,
    size: u64,
    /// Those that end after `position`.
    ahead: &'a [Range<u64>],
    position: u64,
}

impl<'a, R: Read> Contents<'a, R> {
    pub fn new(map: &'a SparseMap, stored: R) -> Self {
        Self { stored, size: map.size, ahead: &map.extents, position: 0 }
    }

    /// Between the end of the last read and `offset` there must be nothing but a hole.
    pub fn read_exact_at(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.position = offset;
        self.read_exact(bytes)
    }
}

impl<R: Read> Read for Contents<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let next = self.ahead.first().cloned().unwrap_or(self.size..self.size);
        let room = |end: u64| end.saturating_sub(self.position).min(buffer.len() as u64) as usize;
        let in_hole = room(next.start);
        let in_extent = room(next.end);
        let count = if in_hole > 0 || in_extent == 0 {
            buffer[..in_hole].fill(0);
            in_hole
        } else {
            match self.stored.read(&mut buffer[..in_extent])? {
                0 => return Err(cut_short()),
                count => count,
            }
        };
        self.position += count as u64;
        if self.position >= next.end {
            self.ahead.split_off_first();
        }
        Ok(count)
    }
}
