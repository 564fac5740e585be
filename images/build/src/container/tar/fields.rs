//! The encodings within a tar header: text, numbers, times and pax records.

use std::io::{self, ErrorKind};

use crate::ext4::Time;

pub(super) const RECORD: usize = 512;

pub(super) type Header = [u8; RECORD];
/// In their order, since one dialect of sparse files repeats its keys.
pub(super) type Records = Vec<(Vec<u8>, Vec<u8>)>;

pub(crate) fn cut_short() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the archive is cut short; copy or make it again")
}

pub(super) fn damaged() -> io::Error {
    io::Error::other("a tar header is damaged; copy or make the archive again")
}

/// The last one counts, and an empty one stands for none.
pub(super) fn record<'a>(records: &'a Records, key: &str) -> Option<&'a [u8]> {
    let (_, value) = records.iter().rfind(|(name, _)| name == key.as_bytes())?;
    Some(&value[..]).filter(|value| !value.is_empty())
}

pub(super) fn decimal<T: std::str::FromStr>(digits: &[u8]) -> io::Result<T> {
    str::from_utf8(digits).ok().and_then(|text| text.parse().ok()).ok_or_else(damaged)
}

pub(super) fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// A number of the header, unless a pax record takes its place.
pub(super) fn field<T: TryFrom<i64>>(stored: &[u8], digits: Option<&[u8]>) -> io::Result<T> {
    let value = match digits {
        Some(digits) => Some(decimal(digits)?),
        None => number(stored),
    };
    value.and_then(|value| value.try_into().ok()).ok_or_else(damaged)
}

/// Octal text; or, after a top bit that is set, a signed big-endian number.
pub(super) fn number(field: &[u8]) -> Option<i64> {
    let (&first, rest) = field.split_first()?;
    if first & 0x80 != 0 {
        let top = i64::from((first << 1).cast_signed() >> 1);
        return rest
            .iter()
            .try_fold(top, |sum, &byte| sum.checked_mul(256)?.checked_add(byte.into()));
    }
    let start = field.iter().position(|byte| !b" \0".contains(byte)).unwrap_or(field.len());
    match str::from_utf8(text(&field[start..])).ok()?.trim_end_matches(' ') {
        "" => Some(0),
        digits => i64::from_str_radix(digits, 8).ok(),
    }
}

pub(super) fn time(decimal: &[u8]) -> Option<Time> {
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
pub(super) fn pax_records(mut bytes: &[u8]) -> Option<Records> {
    let mut pairs = Records::new();
    // Some writers pad them with zeros.
    while bytes.first().is_some_and(|&byte| byte != 0) {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let record;
        (record, bytes) =
            bytes.split_at_checked(str::from_utf8(&bytes[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        pairs.push((pair[..equals].to_vec(), pair[equals + 1..].to_vec()));
    }
    Some(pairs)
}
