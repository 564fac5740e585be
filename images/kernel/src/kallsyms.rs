//! Finds the table of symbols that a kernel keeps for itself, in a file that has no other.
//!
//! Names are strings of tokens. The table of tokens is recognized by the ten digits, which stand for
//! themselves, and the other tables by how they must agree with it and with each other.

use std::ops::Range;

const DIGITS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
const KERNEL_SPACE: u64 = 0xffff_ffff_8000_0000;
/// One marker says where the names of this many symbols start.
pub const MARKER_EVERY: usize = 256;
/// Bounds the search in a hostile file. Real kernels need a few tries.
const MAX_TRIES: usize = 1000;

pub struct Symbol {
    pub name: String,
    /// As `nm` prints it.
    pub kind: u8,
    /// A per-CPU variable's counts from zero.
    pub address: u64,
}

/// Where the tables lie in the bytes that were searched.
pub struct Kallsyms {
    pub count: usize,
    pub names: Range<usize>,
    pub markers: usize,
    pub offsets: usize,
    /// What the offsets count from.
    pub base: u64,
    /// The symbols' numbers in the order of their names, where the kernel is new enough to put them last.
    pub sequence: Option<usize>,
    tokens: Vec<String>,
}

fn word<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// The name at the start of `names`: the size of its length, and its whole size.
pub fn name_size(names: &[u8]) -> Option<(usize, usize)> {
    let (head, length) = match *names {
        [low @ 0x80..=0xff, high, ..] => (2, usize::from(low & 0x7f) | usize::from(high) << 7),
        [short @ 1..0x80, ..] => (1, short.into()),
        _ => return None,
    };
    (head + length <= names.len()).then_some((head, head + length))
}

impl Kallsyms {
    /// `image` must start at an address that is a multiple of eight.
    pub fn find(image: &[u8]) -> Option<Self> {
        let digits = image.windows(DIGITS.len()).enumerate().filter(|(_, it)| *it == DIGITS);
        let (tokens, table) = digits.take(MAX_TRIES).find_map(|(at, _)| tokens(image, at))?;
        let counts = (0..table.start / 8).rev().filter_map(|at| {
            let count = u64::from_le_bytes(word(image, at * 8)?);
            (MARKER_EVERY as u64 + 1..1 << 21).contains(&count).then_some((at * 8, count as usize))
        });
        let (count, names) = counts
            .take(MAX_TRIES)
            .find_map(|(at, count)| Some((count, names(&image[..table.start], at + 8, count)?)))?;

        let size = (count * 4).next_multiple_of(8);
        let base_after = |offsets: usize| {
            let base = u64::from_le_bytes(word(image, offsets + size)?);
            (base >= KERNEL_SPACE && base.is_multiple_of(4096)).then_some((offsets, base))
        };
        // Linux 6.4 moved the offsets from the front to the back.
        let at_back = base_after(table.end);
        let (offsets, base) =
            at_back.or_else(|| base_after(names.start.checked_sub(size + 16)?))?;
        let sequence = at_back.map(|_| offsets + size + 8);
        let markers = names.end.next_multiple_of(8);
        Some(Self { count, names, markers, offsets, base, sequence, tokens })
    }

    /// In the order of their addresses. `image` is the one that was searched.
    pub fn symbols(&self, image: &[u8]) -> Vec<Symbol> {
        let offsets = image[self.offsets..][..self.count * 4].as_chunks().0.iter();
        let offsets = offsets.map(|&offset| i32::from_le_bytes(offset));
        let has_absolute = offsets.clone().any(|offset| offset < 0);
        let mut names = &image[self.names.clone()];
        let symbols = offsets.map_while(|offset| {
            let (head, size) = name_size(names)?;
            let tokens = names.split_off(..size)?[head..].iter();
            let text: String = tokens.map(|&it| self.tokens[usize::from(it)].as_str()).collect();
            let address = match offset {
                ..0 => self.base.wrapping_add(!offset as u64),
                _ if has_absolute => offset as u64,
                _ => self.base.wrapping_add(offset as u64),
            };
            Some(Symbol { name: text.get(1..)?.to_owned(), kind: text.as_bytes()[0], address })
        });
        symbols.collect()
    }
}

/// The 256 tokens, and where they and their index lie, if the token `0` is at `digits`.
fn tokens(image: &[u8], digits: usize) -> Option<(Vec<String>, Range<usize>)> {
    let later = image[digits..].split(|&byte| byte == 0).take(256 - usize::from(b'0'));
    let index = (digits + later.map(|token| token.len() + 1).sum::<usize>()).next_multiple_of(8);
    let offset = |token: u8| word(image, index + 2 * usize::from(token)).map(u16::from_le_bytes);
    (offset(0)? == 0 && offset(b'1')? == offset(b'0')?.checked_add(2)?).then_some(())?;
    let start = digits.checked_sub(offset(b'0')?.into())?;
    let token = |token| {
        let text = image.get(start + usize::from(offset(token)?)..index)?;
        let text = text.split(|&byte| byte == 0).next().filter(|text| text.len() < 128)?;
        String::from_utf8(text.to_vec()).ok()
    };
    Some(((0..=255).map(token).collect::<Option<_>>()?, start..index + 512))
}

/// Where the names lie, if `count` of them start at `start` and their markers follow.
fn names(image: &[u8], start: usize, count: usize) -> Option<Range<usize>> {
    let mut end = start;
    let mut markers = Vec::new();
    for symbol in 0..count {
        if symbol % MARKER_EVERY == 0 {
            markers.extend(((end - start) as u32).to_le_bytes());
        }
        end += name_size(image.get(end..)?)?.1;
    }
    image.get(end.next_multiple_of(8)..)?.starts_with(&markers).then_some(start..end)
}
