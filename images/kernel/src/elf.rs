//! The headers of an ELF kernel, from the start of its file alone. So a loader can read the file
//! once, from front to back.

use std::ops::Range;

use crate::Error;

const MAGIC_64_BIT_LITTLE_ENDIAN: &[u8] = b"\x7fELF\x02\x01";
const X86_64: u64 = 62;
const PROGRAM_HEADER_SIZE: u64 = 56;
const LOAD: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub file: Range<u64>,
    /// Physical.
    pub address: u64,
}

#[derive(Clone, Debug)]
pub struct Elf {
    /// Physical, and inside `memory`.
    pub entry: u64,
    /// In the order of the file. Each lies inside `memory`.
    pub segments: Vec<Segment>,
    /// The physical addresses that it was linked for.
    pub memory: Range<u64>,
    /// Where the ELF file ends. In a bzImage's payload, relocations follow.
    pub file_end: u64,
    /// Where the file has a plan for shuffling, which lies before the segments.
    pub plan: Option<Range<u64>>,
}

impl Elf {
    /// How much of a file's start [`Elf::parse`] needs.
    pub const HEAD_BYTES: usize = 4096;

    pub fn parse(head: &[u8]) -> Result<Self, Error> {
        if !head.starts_with(MAGIC_64_BIT_LITTLE_ENDIAN) {
            return Err(Error::NotElf);
        }
        if number(head, 18, 2) != Some(X86_64) {
            return Err(Error::OtherMachine);
        }
        let elf = Self::parse_headers(head).ok_or(Error::Headers)?;
        if elf.memory.contains(&elf.entry) { Ok(elf) } else { Err(Error::Entry) }
    }

    fn parse_headers(head: &[u8]) -> Option<Self> {
        let field = |at, size| number(head, at, size);
        let table = head.get(usize::try_from(field(32, 8)?).ok()?..)?;
        (field(54, 2)? == PROGRAM_HEADER_SIZE).then_some(())?;
        let mut file_end = field(40, 8)?.checked_add(field(58, 2)? * field(60, 2)?)?;
        let mut segments = Vec::new();
        let mut memory_end = 0;
        let mut plan = None;
        for index in 0..field(56, 2)? {
            let field = |at, size| number(table, index * PROGRAM_HEADER_SIZE + at, size);
            let offset = field(8, 8)?;
            let address = field(24, 8)?;
            let stored = field(32, 8)?;
            let size = stored.max(field(40, 8)?);
            if field(0, 4)? == LOAD && size > 0 {
                let file = offset..offset.checked_add(stored)?;
                file_end = file_end.max(file.end);
                memory_end = address.checked_add(size)?.max(memory_end);
                segments.push(Segment { file, address });
            } else if field(0, 4)? == crate::plan::SEGMENT_TYPE.into() {
                plan = Some(offset..offset.checked_add(stored)?);
            }
        }
        segments.sort_by_key(|segment| segment.file.start);
        let memory = segments.iter().map(|segment| segment.address).min()?..memory_end;
        Some(Self { entry: field(24, 8)?, segments, memory, file_end, plan })
    }
}

fn number(bytes: &[u8], at: u64, size: usize) -> Option<u64> {
    let field = bytes.get(usize::try_from(at).ok()?..)?.get(..size)?;
    Some(field.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}
