//! Which blocks an overlay holds: the bitmap of its file, cached and changed in memory.
//!
//! It relies on a disk writing one 512-byte sector whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use rekindle_format::Slots;
use rekindle_format::overlay::layout::{
    DIRECTORY_AT, DIRECTORY_SECTORS, PAYLOAD, Payload, SECTOR, SPANS_PER_GROUP, Sector,
    directory_bit, directory_offset, group_offset, seal, unseal,
};

use crate::Storage;

/// The most clean sectors kept in memory. With as many changed ones a flush is due, and with twice
/// as many writes wait for it.
const CACHED_SECTORS: usize = 1024;

/// What a flush has to write, with offsets in the file.
pub(super) struct Changes {
    /// Map sectors that the directory does not list yet.
    pub(super) unlisted: Vec<(u64, Sector)>,
    /// The other map sectors, and the directory.
    pub(super) pointers: Vec<(u64, Sector)>,
    groups: BTreeMap<u64, Payload>,
}

pub(super) struct Map {
    id: [u8; 16],
    /// As it is on the disk, durably.
    directory: Vec<Payload>,
    clean: BTreeMap<u64, Payload>,
    changed: BTreeMap<u64, Payload>,
    /// Groups that a flush may have put in the directory on the disk, though it has not succeeded.
    maybe_listed: BTreeSet<u64>,
}

impl Map {
    pub(super) fn create(file: &dyn Storage, id: [u8; 16]) -> io::Result<Self> {
        let empty = |sector| seal(&[0; PAYLOAD], &id, directory_offset(sector));
        let sectors: Vec<_> = (0..DIRECTORY_SECTORS).map(empty).collect();
        file.write(sectors.as_flattened(), DIRECTORY_AT)?;
        Ok(Self::new(id, vec![[0; PAYLOAD]; DIRECTORY_SECTORS]))
    }

    pub(super) fn new(id: [u8; 16], directory: Vec<Payload>) -> Self {
        Self {
            id,
            directory,
            clean: BTreeMap::new(),
            changed: BTreeMap::new(),
            maybe_listed: BTreeSet::new(),
        }
    }

    pub(super) fn get(&mut self, file: &dyn Storage, span: u64) -> io::Result<Slots> {
        let payload = self.sector(file, span / SPANS_PER_GROUP)?;
        Ok(Slots(u128::from_le_bytes(payload.as_chunks().0[(span % SPANS_PER_GROUP) as usize])))
    }

    pub(super) fn set(&mut self, file: &dyn Storage, span: u64, slots: Slots) -> io::Result<()> {
        let held = self.get(file, span)?;
        if held | slots != held {
            let group = span / SPANS_PER_GROUP;
            let mut payload = *self.sector(file, group)?;
            payload.as_chunks_mut().0[(span % SPANS_PER_GROUP) as usize] =
                (held | slots).0.to_le_bytes();
            self.clean.remove(&group);
            self.changed.insert(group, payload);
        }
        Ok(())
    }

    /// The offset of the sector that `span` needs, if it has none yet.
    pub(super) fn missing_sector(&self, span: u64) -> Option<u64> {
        let group = span / SPANS_PER_GROUP;
        (!self.is_listed(group) && !self.changed.contains_key(&group)).then(|| group_offset(group))
    }

    pub(super) fn wants_flush(&self) -> bool {
        self.changed.len() >= CACHED_SECTORS
    }

    pub(super) fn is_full(&self) -> bool {
        self.changed.len() >= 2 * CACHED_SECTORS
    }

    pub(super) fn changes(&mut self) -> Changes {
        let sealed = |offset, payload: &Payload| (offset, seal(payload, &self.id, offset));
        let mut unlisted = Vec::new();
        let mut pointers = Vec::new();
        let mut directory = BTreeMap::new();
        for (&group, payload) in &self.changed {
            let (sector, byte, bit) = directory_bit(group);
            if !self.is_listed(group) {
                directory.entry(sector).or_insert(self.directory[sector])[byte] |= bit;
            }
            let sectors = if self.is_new(group) { &mut unlisted } else { &mut pointers };
            sectors.push(sealed(group_offset(group), payload));
        }
        pointers.extend(directory.iter().map(|(&at, bits)| sealed(directory_offset(at), bits)));
        Changes { unlisted, pointers, groups: self.changed.clone() }
    }

    /// A flush has written the unlisted sectors of `changes`, and then failed.
    pub(super) fn mark_maybe_listed(&mut self, changes: &Changes) {
        self.maybe_listed.extend(changes.groups.keys());
    }

    /// `changes` are durable. A group that has changed again since stays dirty.
    pub(super) fn mark_stored(&mut self, changes: &Changes) {
        self.maybe_listed.clear();
        for (&group, payload) in &changes.groups {
            let (sector, byte, bit) = directory_bit(group);
            self.directory[sector][byte] |= bit;
            if self.changed.get(&group) == Some(payload) {
                self.changed.remove(&group);
                self.keep_clean(group, *payload);
            }
        }
    }

    fn is_listed(&self, group: u64) -> bool {
        let (sector, byte, bit) = directory_bit(group);
        self.directory[sector][byte] & bit != 0
    }

    fn is_new(&self, group: u64) -> bool {
        !self.is_listed(group) && !self.maybe_listed.contains(&group)
    }

    fn sector(&mut self, file: &dyn Storage, group: u64) -> io::Result<&Payload> {
        let cached = self.changed.contains_key(&group) || self.clean.contains_key(&group);
        if !cached && self.is_listed(group) {
            let mut sector = [0; SECTOR];
            let offset = group_offset(group);
            if file.read(&mut sector, offset)? < SECTOR {
                return Err(super::extent::cut_short());
            }
            let payload = unseal(&sector, &self.id, offset).ok_or_else(|| {
                io::Error::other(format!("the overlay's map is damaged at byte {offset}"))
            })?;
            self.keep_clean(group, payload);
        }
        Ok(self.changed.get(&group).or_else(|| self.clean.get(&group)).unwrap_or(&[0; PAYLOAD]))
    }

    fn keep_clean(&mut self, group: u64, payload: Payload) {
        if self.clean.len() >= CACHED_SECTORS {
            self.clean.pop_first();
        }
        self.clean.insert(group, payload);
    }
}
