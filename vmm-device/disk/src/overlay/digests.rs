//! The digest of each place in an overlay's file, cached and changed in memory.
//!
//! A digest changes only while no map on the disk points to its place. So it may be stored at any
//! time, as long as that is before the flush which makes it count.

use std::collections::BTreeSet;
use std::io;

use rekindle_format::is_zero;
use rekindle_format::overlay::layout::{Layout, SECTOR, Sector};

use super::extent::cut_short;
use super::sum::Sum;
use crate::Storage;

/// 4 MiB of sectors, which cover 4 GiB of data.
const CACHED_SECTORS: usize = 8192;

struct Entry {
    offset: u64,
    sector: Sector,
    is_changed: bool,
}

/// Each sector has one line that it can be in.
#[derive(Default)]
pub(super) struct Digests {
    lines: Vec<Option<Box<Entry>>>,
    changed: BTreeSet<usize>,
}

impl Digests {
    pub(super) fn get(&mut self, file: &dyn Storage, span: u64, side: usize) -> io::Result<&[Sum]> {
        Ok(self.load(file, span, side)?.sector.as_chunks().0)
    }

    /// `write` stores a sector that is used for the first time, so that a flush needs no space.
    pub(super) fn get_mut(
        &mut self,
        file: &dyn Storage,
        span: u64,
        side: usize,
        write: impl FnOnce(&[u8], u64) -> io::Result<()>,
    ) -> io::Result<&mut [Sum]> {
        let entry = self.load(file, span, side)?;
        if !entry.is_changed {
            if is_zero(&entry.sector) {
                write(&entry.sector, entry.offset)?;
            }
            entry.is_changed = true;
            self.changed.insert(line(span, side));
        }
        Ok(self.load(file, span, side)?.sector.as_chunks_mut().0)
    }

    pub(super) fn store(&mut self, file: &dyn Storage) -> io::Result<()> {
        while let Some(&line) = self.changed.first() {
            self.store_line(file, line)?;
        }
        Ok(())
    }

    fn store_line(&mut self, file: &dyn Storage, line: usize) -> io::Result<()> {
        if let Some(entry) = self.lines[line].as_mut().filter(|entry| entry.is_changed) {
            file.write(&entry.sector, entry.offset)?;
            entry.is_changed = false;
        }
        self.changed.remove(&line);
        Ok(())
    }

    fn load(&mut self, file: &dyn Storage, span: u64, side: usize) -> io::Result<&mut Entry> {
        let offset = Layout::Checked.digests_offset(span, side);
        let line = line(span, side);
        if self.lines.len() <= line {
            self.lines.resize_with(line + 1, || None);
        }
        if self.lines[line].as_ref().is_some_and(|entry| entry.offset != offset) {
            self.store_line(file, line)?;
            self.lines[line] = None;
        }
        Ok(match &mut self.lines[line] {
            Some(entry) => entry,
            empty => {
                let mut entry = Box::new(Entry { offset, sector: [0; SECTOR], is_changed: false });
                if file.read(&mut entry.sector, offset)? < SECTOR {
                    return Err(cut_short());
                }
                empty.insert(entry)
            }
        })
    }
}

fn line(span: u64, side: usize) -> usize {
    (span as usize + side * CACHED_SECTORS / 2) % CACHED_SECTORS
}
