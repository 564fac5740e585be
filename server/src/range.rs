//! The `Range` header. Only a single range of bytes is honoured; HTTP lets a server ignore the rest.

use std::ops::Range;

#[derive(Debug, PartialEq, Eq)]
pub enum Selection {
    Whole,
    /// Not empty, and inside the file.
    Part(Range<u64>),
    Unsatisfiable,
}

pub fn select(header: Option<&str>, size: u64) -> Selection {
    match header.and_then(|header| parse(header, size)) {
        None => Selection::Whole,
        Some(range) if range.is_empty() => Selection::Unsatisfiable,
        Some(range) => Selection::Part(range),
    }
}

fn parse(header: &str, size: u64) -> Option<Range<u64>> {
    let (_, range) =
        header.split_once('=').filter(|(unit, _)| unit.eq_ignore_ascii_case("bytes"))?;
    match range.trim().split_once('-')? {
        ("", length) => Some(size.saturating_sub(number(length)?)..size),
        (first, "") => Some(number(first)?..size),
        (first, last) => {
            let first = number(first)?;
            let last = number(last)?;
            (first <= last).then(|| first..size.min(last.saturating_add(1)))
        }
    }
}

/// A number too large to hold is simply past the end of any file.
fn number(text: &str) -> Option<u64> {
    let digits = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    digits.then(|| text.parse().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::Selection::{Part, Unsatisfiable, Whole};
    use super::*;

    #[test]
    fn ranges_are_cut_to_the_file_refused_or_ignored() {
        for (header, expected) in [
            ("bytes=0-0", Part(0..1)),
            ("Bytes=90-", Part(90..100)),
            ("bytes=-7", Part(93..100)),
            ("bytes=-700", Part(0..100)),
            ("bytes=99-99999999999999999999999", Part(99..100)),
            ("bytes=100-", Unsatisfiable),
            ("bytes=18446744073709551615-18446744073709551615", Unsatisfiable),
            ("bytes=-0", Unsatisfiable),
            ("bytes=5-4", Whole),
            ("bytes=0-1,5-6", Whole),
            ("bytes=+1-2", Whole),
            ("bytes=-", Whole),
            ("blocks=0-1", Whole),
        ] {
            assert_eq!(select(Some(header), 100), expected, "{header}");
        }
        assert_eq!(select(Some("bytes=0-"), 0), Unsatisfiable);
    }
}
