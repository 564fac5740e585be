//! Reads tar archives: v7, ustar, GNU and pax.
//!
//! The `tar` crate does not serve here. It reads an extended header of any size into memory, and
//! ends a pax record at a line feed, which a binary value such as a capability may hold.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};

use super::invalid;
use crate::ext4::{MAX_BYTES, Time};

const RECORD: usize = 512;
/// For all extended headers of one member.
const MAX_EXTENSIONS: u64 = 1 << 20;
const MAX_PATH: usize = 4096;

type Header = [u8; RECORD];
type Pairs = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Type {
    File,
    HardLink,
    Symlink,
    CharDevice,
    BlockDevice,
    Folder,
    Fifo,
}

pub(super) struct Member {
    pub path: Vec<u8>,
    pub kind: Type,
    /// The target of a link.
    pub link: Vec<u8>,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    pub device: (u32, u32),
    pub xattrs: Pairs,
}

/// Whether the data that starts with `head` is a tar archive.
pub fn is_tar(head: &[u8]) -> bool {
    head.first_chunk::<RECORD>().is_some_and(|header| {
        let sum = |value: fn(u8) -> i64| {
            let blanked = header[..148].iter().chain(&[b' '; 8]).chain(&header[156..]);
            blanked.map(|&byte| value(byte)).sum::<i64>()
        };
        // Some old writers summed signed bytes.
        let sums = [sum(i64::from), sum(|byte| byte.cast_signed().into())];
        number(&header[148..156]).is_some_and(|stored| stored > 0 && sums.contains(&stored))
    })
}

/// Reading from it gives the data of the member that `next` has returned.
pub(super) struct Archive<R> {
    data: io::Take<R>,
    padding: u64,
    has_end_mark: bool,
}

impl<R: Read> Archive<R> {
    pub fn new(data: R) -> Self {
        Self { data: data.take(0), padding: 0, has_end_mark: false }
    }

    /// Without one, an archive that was cut between two members looks whole.
    pub fn has_end_mark(&self) -> bool {
        self.has_end_mark
    }

    pub fn next(&mut self) -> io::Result<Option<Member>> {
        let mut pax = Pairs::new();
        let mut budget = MAX_EXTENSIONS;
        while let Some(header) = self.header()? {
            let flag = header[156];
            if !b"xgLKV".contains(&flag) {
                let member = member(&header, pax)?;
                self.expect(member.size);
                return Ok(Some(member));
            }
            let size = field(&header[124..136], None)?;
            let cost = u64::saturating_add(size, RECORD as u64);
            budget = budget.checked_sub(cost).ok_or_else(|| invalid("a header is over 1 MiB"))?;
            self.expect(size);
            let mut bytes = vec![0; size as usize];
            self.read_exact(&mut bytes)?;
            match flag {
                b'x' => pax.append(&mut pax_records(&bytes).ok_or_else(damaged)?),
                b'L' => drop(pax.insert(b"path".to_vec(), text(&bytes).to_vec())),
                b'K' => drop(pax.insert(b"linkpath".to_vec(), text(&bytes).to_vec())),
                // Container runtimes ignore global headers and volume labels too.
                _ => {}
            }
        }
        Ok(None)
    }

    fn expect(&mut self, size: u64) {
        self.data.set_limit(size);
        self.padding = size.next_multiple_of(RECORD as u64) - size;
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        // Some builders end a layer right after its last member's data.
        let padding = std::mem::take(&mut self.padding);
        let mut bytes = Vec::with_capacity(2 * RECORD);
        self.data.get_mut().take(padding + RECORD as u64).read_to_end(&mut bytes)?;
        let bytes = bytes.get(padding as usize..).unwrap_or_default();
        if bytes.is_empty() {
            return Ok(None);
        }
        let header: Header = bytes.try_into().map_err(|_| cut_short())?;
        self.has_end_mark = header == [0; RECORD];
        match self.has_end_mark {
            true => Ok(None),
            false if is_tar(&header) => Ok(Some(header)),
            false => Err(damaged()),
        }
    }
}

impl<R: Read + Seek> Archive<R> {
    /// Moves past the member's data without reading it, and returns where that starts.
    pub fn skip(&mut self) -> io::Result<u64> {
        let size = self.data.limit();
        self.data.set_limit(0);
        Ok(self.data.get_mut().seek(SeekFrom::Current(size.cast_signed()))? - size)
    }
}

impl<R: Read> Read for Archive<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.data.read(buffer)? {
            0 if self.data.limit() > 0 && !buffer.is_empty() => Err(cut_short()),
            count => Ok(count),
        }
    }
}

pub(super) fn cut_short() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the archive is cut short; copy or make it again")
}

fn damaged() -> io::Error {
    invalid("a tar header is damaged; copy or make the archive again")
}

fn member(header: &Header, pax: Pairs) -> io::Result<Member> {
    let extended = |key: &str| pax.get(key.as_bytes()).filter(|value| !value.is_empty());
    let path = extended("path").cloned().unwrap_or_else(|| {
        // GNU keeps other things where ustar has the prefix.
        match (&header[257..263], text(&header[345..500])) {
            (b"ustar\0", prefix @ [_, ..]) => [prefix, b"/", text(&header[..100])].concat(),
            _ => text(&header[..100]).to_vec(),
        }
    });
    let link = extended("linkpath").map_or(text(&header[157..257]), Vec::as_slice).to_vec();
    if path.len().max(link.len()) > MAX_PATH {
        return Err(invalid("a path in the archive is longer than 4096 bytes"));
    }
    let refuse = |why: &str| Err(invalid(format!("{:?} {why}", String::from_utf8_lossy(&path))));
    if header[156] == b'S' || pax.keys().any(|key| key.starts_with(b"GNU.sparse.")) {
        return refuse("is stored sparse; make the archive without --sparse");
    }
    let kind = match header[156] {
        0 if path.ends_with(b"/") => Type::Folder,
        0 | b'0' | b'7' => Type::File,
        b'1' => Type::HardLink,
        b'2' => Type::Symlink,
        b'3' => Type::CharDevice,
        b'4' => Type::BlockDevice,
        b'5' => Type::Folder,
        b'6' => Type::Fifo,
        _ => return refuse("has an unknown type; make the archive with tar --format=pax"),
    };
    // No data follows the other types, whatever their size says.
    let size = if kind == Type::File { field(&header[124..136], extended("size"))? } else { 0 };
    if size > MAX_BYTES {
        return refuse("is larger than 1 TiB");
    }
    let device = match kind {
        Type::CharDevice | Type::BlockDevice => {
            (field(&header[329..337], None)?, field(&header[337..345], None)?)
        }
        _ => (0, 0),
    };
    let modified = match extended("mtime") {
        Some(decimal) => time(decimal).ok_or_else(damaged)?,
        None => Time { seconds: field(&header[136..148], None)?, nanoseconds: 0 },
    };
    let mode = field(&header[100..108], None)?;
    let uid = field(&header[108..116], extended("uid"))?;
    let gid = field(&header[116..124], extended("gid"))?;
    let xattr =
        |(key, value): (Vec<u8>, _)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value));
    let xattrs = pax.into_iter().filter_map(xattr).collect();
    Ok(Member { path, kind, link, size, mode, uid, gid, modified, device, xattrs })
}

fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// A number of the header, unless a pax record takes its place.
fn field<T: TryFrom<i64>>(stored: &[u8], decimal: Option<&Vec<u8>>) -> io::Result<T> {
    let value = match decimal {
        Some(decimal) => str::from_utf8(decimal).ok().and_then(|text| text.parse().ok()),
        None => number(stored),
    };
    value.and_then(|value| value.try_into().ok()).ok_or_else(damaged)
}

/// Octal text; or, after a top bit that is set, a signed big-endian number.
fn number(field: &[u8]) -> Option<i64> {
    let (&first, rest) = field.split_first()?;
    if first & 0x80 != 0 {
        let top = i64::from((first << 1).cast_signed() >> 1);
        return rest
            .iter()
            .try_fold(top, |sum, &byte| sum.checked_mul(256)?.checked_add(byte.into()));
    }
    match str::from_utf8(field).ok()?.trim_matches([' ', '\0']) {
        "" => Some(0),
        digits => i64::from_str_radix(digits, 8).ok(),
    }
}

fn time(decimal: &[u8]) -> Option<Time> {
    let text = str::from_utf8(decimal).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(match text.starts_with('-') && nanoseconds > 0 {
        true => Time { seconds: seconds.checked_sub(1)?, nanoseconds: 1_000_000_000 - nanoseconds },
        false => Time { seconds, nanoseconds },
    })
}

/// Each is `LENGTH KEY=VALUE\n`, where the length counts all of it.
fn pax_records(mut bytes: &[u8]) -> Option<Pairs> {
    let mut pairs = Pairs::new();
    while !bytes.is_empty() {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let record;
        (record, bytes) =
            bytes.split_at_checked(str::from_utf8(&bytes[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        pairs.insert(pair[..equals].to_vec(), pair[equals + 1..].to_vec());
    }
    Some(pairs)
}
