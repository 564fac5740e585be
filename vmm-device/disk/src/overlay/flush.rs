//! One flush of an overlay, fixed when it begins, so that another thread can carry it out while the
//! drive goes on serving requests.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use rekindle_format::overlay::layout::Sector;

use super::extent::cut_short;
use super::map::Changes;
use crate::{SharedStorage, Storage};

pub struct Flush {
    pub(super) file: SharedStorage,
    pub(super) file_size: u64,
    pub(super) changes: Changes,
    /// Bytes of the file that nothing points to afterwards.
    pub(super) to_free: Vec<Range<u64>>,
    pub(super) is_durable: bool,
    pub(super) outcome: OnceLock<Result<(), FlushError>>,
}

pub(super) struct FlushError {
    cause: io::Error,
    pub(super) effect: Effect,
}

/// What a flush that failed has left behind.
#[derive(Clone, Copy)]
pub(super) enum Effect {
    Nothing,
    /// The directory may list the new groups.
    SomePointers,
    /// After a failed sync the kernel may have dropped writes, and would not say so twice.
    LostWrites,
}

impl Flush {
    /// Blocks until it is over. It is carried out once, by whoever calls first.
    pub fn run(&self) -> io::Result<()> {
        let outcome = self.outcome.get_or_init(|| self.store()).as_ref();
        outcome
            .copied()
            .map_err(|error| io::Error::new(error.cause.kind(), error.cause.to_string()))
    }

    fn store(&self) -> Result<(), FlushError> {
        // 1. The data and its digests, and the map sectors that nothing points to yet.
        self.write_and_sync(&self.changes.unlisted, Effect::Nothing)?;
        // 2. What makes them count: sectors that were there before, and the directory.
        if !self.changes.pointers.is_empty() {
            self.write_and_sync(&self.changes.pointers, Effect::SomePointers)?;
        }
        // 3. This only gives space back.
        let _ = self.to_free.iter().try_for_each(|it| self.file.zero(it.start, it.end - it.start));
        Ok(())
    }

    fn write_and_sync(&self, sectors: &[(u64, Sector)], effect: Effect) -> Result<(), FlushError> {
        let write = || {
            check_length(&*self.file, self.file_size)?;
            sectors.iter().try_for_each(|(offset, sector)| self.file.write(sector, *offset))
        };
        write().map_err(|cause| FlushError { cause, effect })?;
        let synced = if self.is_durable { self.file.sync() } else { Ok(()) };
        synced.map_err(|cause| FlushError { cause, effect: Effect::LostWrites })
    }
}

/// A write past the end of a file that was cut would turn the lost blocks into zeros.
pub(super) fn check_length(file: &dyn Storage, expected: u64) -> io::Result<()> {
    if file.size()? < expected { Err(cut_short()) } else { Ok(()) }
}

/// Joins the ranges that follow one another.
pub(super) fn joined(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut all = Vec::<Range<u64>>::new();
    for range in ranges {
        match all.last_mut().filter(|last| last.end == range.start) {
            Some(last) => last.end = range.end,
            None => all.push(range),
        }
    }
    all
}
