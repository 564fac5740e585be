//! The parts of a file that may hold data, as ranges of bytes in order.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

pub(super) fn data_extents(file: &File, size: u64) -> io::Result<Vec<Range<u64>>> {
    let mut extents = Vec::new();
    let mut position = 0;
    while position < size {
        let extent = match seek(file, SeekFrom::Data(position)) {
            Ok(start) if start >= size => break,
            Ok(start) => start..seek(file, SeekFrom::Hole(start))?.min(size),
            Err(Errno::NXIO) => break,
            // Block devices, and some file systems, cannot tell.
            Err(Errno::INVAL | Errno::OPNOTSUPP) => position..size,
            Err(error) => return Err(error.into()),
        };
        let sensible = extent.start >= position && !extent.is_empty();
        let extent = if sensible { extent } else { position..size };
        position = extent.end;
        extents.push(extent);
    }
    Ok(extents)
}

/// The parts of `extents` that lie in `bytes`.
pub(super) fn within(
    extents: &[Range<u64>],
    bytes: Range<u64>,
) -> impl Iterator<Item = Range<u64>> {
    let first = extents.partition_point(|extent| extent.end <= bytes.start);
    let touching = extents[first..].iter().take_while(move |it| it.start < bytes.end);
    touching.map(move |extent| extent.start.max(bytes.start)..extent.end.min(bytes.end))
}

/// Joins ranges that touch or overlap. They must come in order.
pub(super) fn merge(ranges: impl Iterator<Item = Range<u64>>) -> impl Iterator<Item = Range<u64>> {
    let mut ranges = ranges.filter(|range| !range.is_empty()).peekable();
    std::iter::from_fn(move || {
        let mut run = ranges.next()?;
        while let Some(next) = ranges.next_if(|next| next.start <= run.end) {
            run.end = run.end.max(next.end);
        }
        Some(run)
    })
}

/// What is left of `extents` without `holes`. Both come in order.
pub(super) fn subtract(
    extents: &[Range<u64>],
    holes: impl Iterator<Item = Range<u64>>,
) -> Vec<Range<u64>> {
    let mut holes = holes.peekable();
    let mut left = Vec::new();
    for extent in extents {
        let mut start = extent.start;
        while start < extent.end {
            while holes.next_if(|hole| hole.end <= start).is_some() {}
            let hole = holes.peek().cloned().unwrap_or(extent.end..extent.end);
            if start < hole.start {
                left.push(start..hole.start.min(extent.end));
            }
            start = hole.end;
        }
    }
    left
}
