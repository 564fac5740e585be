//! Boot profiles: which blocks of a stream a start reads, so that a host can fetch them ahead.
//!
//! A profile only says when to fetch. Every block is verified as ever, so a wrong one costs time.

use std::collections::HashMap;
use std::fmt::Write;
use std::io;
use std::ops::Range;

use crate::{BLOCK_BYTES, Digest, FANOUT, FormatError, MAX_STREAM_SIZE, Slots};

const MAGIC: &str = "rekindle-profile 1\n";
const ENTRY_SIZE: usize = size_of::<u32>() + size_of::<Slots>();
const MAX_BLOCKS: u64 = MAX_STREAM_SIZE / BLOCK_BYTES;

/// Blocks by span, with the spans in the order of their first read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BootProfile {
    entries: Vec<(u64, Slots)>,
    positions: HashMap<u64, usize>,
}

impl BootProfile {
    /// Reads of further spans are left out.
    pub const MAX_SPANS: usize = 1 << 15;
    pub const MAX_FRAME_SIZE: usize = 1 << 20;

    /// Returns whether any of `blocks` was new.
    pub fn add(&mut self, blocks: Range<u64>) -> bool {
        let mut first = blocks.start;
        let end = blocks.end.min(MAX_BLOCKS);
        let mut is_new = false;
        while first < end {
            let span = first / FANOUT;
            let base = first / FANOUT * FANOUT;
            let slots = Slots::range((first - base) as usize..(end - base).min(FANOUT) as usize);
            first = base + FANOUT;
            if let Some(&at) = self.positions.get(&span) {
                is_new |= !(slots & !self.entries[at].1).is_empty();
                self.entries[at].1 = self.entries[at].1 | slots;
            } else if self.entries.len() < Self::MAX_SPANS {
                self.positions.insert(span, self.entries.len());
                self.entries.push((span, slots));
                is_new = true;
            }
        }
        is_new
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        self.entries.iter().flat_map(|&(span, slots)| {
            let block = move |slot: usize| span * FANOUT + slot as u64;
            slots.runs().map(move |run| block(run.start)..block(run.end))
        })
    }

    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for (span, slots) in &self.entries {
            bytes.extend((*span as u32).to_le_bytes().into_iter().chain(slots.0.to_le_bytes()));
        }
        Ok([MAGIC.as_bytes(), &zstd::bulk::compress(&bytes, 9)?].concat())
    }

    /// The spans and their blocks, which may lie outside the stream.
    pub fn decode(frame: &[u8]) -> Result<Vec<(u64, Slots)>, FormatError> {
        let packed = frame.strip_prefix(MAGIC.as_bytes()).ok_or_else(unknown)?;
        let bytes = zstd::bulk::decompress(packed, Self::MAX_SPANS * ENTRY_SIZE).map_err(bad)?;
        let (entries, []) = bytes.as_chunks::<ENTRY_SIZE>() else {
            return Err(bad("it is cut short"));
        };
        let entry = |&[a, b, c, d, slots @ ..]: &[u8; ENTRY_SIZE]| {
            (u32::from_le_bytes([a, b, c, d]).into(), Slots(u128::from_le_bytes(slots)))
        };
        Ok(entries.iter().map(entry).collect())
    }
}

/// What a drive writes down for a publisher: text that grows by a line for each new read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recording {
    pub stream: String,
    /// Of the stream that was read.
    pub root_hash: Digest,
    pub profile: BootProfile,
}

impl Recording {
    pub fn header(stream: &str, root_hash: &Digest) -> String {
        format!("{MAGIC}{stream} {root_hash}\n")
    }

    pub fn append_line(text: &mut String, blocks: &Range<u64>) {
        // Writing to a string cannot fail.
        let _ = writeln!(text, "{} {}", blocks.start, blocks.end - blocks.start);
    }

    /// A last line without an end is one that a crash has cut, and is left out.
    pub fn parse(text: &str) -> Result<Self, FormatError> {
        let mut lines = text[..text.rfind('\n').unwrap_or(0)].lines().map(str::trim);
        lines.next().filter(|line| *line == MAGIC.trim_end()).ok_or_else(unknown)?;
        let named = lines.next().and_then(|line| line.split_once(' '));
        let (stream, root_hash) = named.ok_or_else(|| bad("it names no stream and root hash"))?;
        let mut profile = BootProfile::default();
        let mut spans = 0;
        for (number, line) in (3..).zip(lines).filter(|(_, line)| !line.is_empty()) {
            let blocks = line.split_once(' ').and_then(|(first, count)| {
                let first: u64 = first.parse().ok()?;
                let count: u64 = count.parse().ok()?;
                Some(first..first.checked_add(count).filter(|end| *end <= MAX_BLOCKS)?)
            });
            let blocks = blocks
                .ok_or_else(|| bad(format!("line {number} is not a first block and a count")))?;
            // This bounds the time that a file of long, repeated runs can take.
            spans += (blocks.end - blocks.start) / FANOUT;
            if spans > 16 * MAX_BLOCKS / FANOUT {
                return Err(bad("it lists more than any stream holds"));
            }
            profile.add(blocks);
        }
        Ok(Self { stream: stream.to_owned(), root_hash: root_hash.parse()?, profile })
    }
}

fn bad(why: impl std::fmt::Display) -> FormatError {
    FormatError::malformed("boot profile", why)
}

fn unknown() -> FormatError {
    bad(format!("it does not start with {:?}", MAGIC.trim_end()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(lines: &str) -> Result<Recording, FormatError> {
        Recording::parse(&(Recording::header("disk", &Digest::ZERO_BLOCK) + lines))
    }

    #[test]
    fn spans_keep_the_order_of_their_first_read() {
        let mut profile = parse("1000 2\r\n120 10\n\n990 1\n5").unwrap().profile;
        assert_eq!(Vec::from_iter(profile.runs()), [990..991, 1000..1002, 120..128, 128..130]);
        assert_eq!([121..129, 121..131].map(|blocks| profile.add(blocks)), [false, true]);
        assert_eq!(BootProfile::decode(&profile.encode().unwrap()).unwrap(), profile.entries);
    }

    #[test]
    fn the_largest_profile_fits_its_frame() {
        let mut profile = BootProfile::default();
        let mut rng = fastrand::Rng::with_seed(1);
        profile.add(0..u64::MAX);
        profile.entries.iter_mut().for_each(|entry| entry.1 = Slots(rng.u128(..)));
        let frame = profile.encode().unwrap();
        assert!(frame.len() <= BootProfile::MAX_FRAME_SIZE);
        assert_eq!(BootProfile::decode(&frame).unwrap().len(), BootProfile::MAX_SPANS);
        profile.entries.push((0, Slots::NONE));
        assert!(BootProfile::decode(&profile.encode().unwrap()).is_err());
    }

    #[test]
    fn nonsense_is_refused_with_its_line() {
        for line in ["7\n", "1 x\n", "-1 1\n", "1 18446744073709551615\n", "268435456 1\n"] {
            assert!(parse(line).unwrap_err().to_string().contains("line 3"), "{line}");
        }
        for text in ["", "rekindle-profile 2\ndisk 00\n", "rekindle-profile 1\n"] {
            assert!(Recording::parse(text).is_err());
        }
    }
}
