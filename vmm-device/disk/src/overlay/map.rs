//! Which blocks an overlay holds, and where: the map of its file, cached and changed in memory.
//!
//! It relies on a disk writing one 512-byte sector whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use rekindle_format::overlay::layout::{
    DIRECTORY_AT, Layout, PAYLOAD, Payload, Placement, SECTOR, Sector, directory_bit,
    directory_offset, seal, unseal,
};

use crate::Storage;

/// The most clean sectors kept in memory. With as many changed ones a flush is due, and with twice
/// as many writes wait for it.
const CACHED_SECTORS: usize = 2048;

/// What a flush has to write, with offsets in the file.
pub(super) struct Changes {
    /// Map sectors that the directory does not list yet.
    pub(super) unlisted: Vec<(u64, Sector)>,
    /// The other map sectors, and the directory.
    pub(super) pointers: Vec<(u64, Sector)>,
    groups: BTreeMap<u64, Payload>,
}

pub(super) struct Map {
    layout: Layout,
    id: [u8; 16],
    /// As it is on the disk, durably.
    directory: Vec<Payload>,
    clean: BTreeMap<u64, Payload>,
    changed: BTreeMap<u64, Payload>,
    /// Groups that a flush may have put in the directory on the disk, though it has not succeeded.
    maybe_listed: BTreeSet<u64>,
}

impl Map {
    pub(super) fn create(file: &dyn Storage, layout: Layout, id: [u8; 16]) -> io::Result<Self> {
        let empty = |sector| seal(&[0; PAYLOAD], &id, directory_offset(sector));
        let sectors: Vec<_> = (0..layout.directory_sectors()).map(empty).collect();
        file.write(sectors.as_flattened(), DIRECTORY_AT)?;
        Ok(Self::new(layout, id, vec![[0; PAYLOAD]; sectors.len()]))
    }

    pub(super) fn new(layout: Layout, id: [u8; 16], directory: Vec<Payload>) -> Self {
        Self {
            layout,
            id,
            directory,
            clean: BTreeMap::new(),
            changed: BTreeMap::new(),
            maybe_listed: BTreeSet::new(),
        }
    }

    pub(super) fn get(&mut self, file: &dyn Storage, span: u64) -> io::Result<Placement> {
        let layout = self.layout;
        let group = span / layout.spans_per_group();
        match self.changed.get(&group).or_else(|| self.clean.get(&group)) {
            Some(payload) => Ok(layout.placement(payload, span)),
            None if self.is_listed(group) => Ok(layout.placement(&self.load(file, group)?, span)),
            None => Ok(Placement::default()),
        }
    }

    pub(super) fn set(&mut self, file: &dyn Storage, span: u64, to: Placement) -> io::Result<()> {
        let group = span / self.layout.spans_per_group();
        if let Some(payload) = self.changed.get_mut(&group) {
            self.layout.set_placement(payload, span, to);
            return Ok(());
        }
        let mut payload = match self.clean.get(&group) {
            Some(payload) => *payload,
            None if self.is_listed(group) => self.load(file, group)?,
            None => [0; PAYLOAD],
        };
        self.layout.set_placement(&mut payload, span, to);
        self.clean.remove(&group);
        self.changed.insert(group, payload);
        Ok(())
    }

    /// The offset of the sector that `span` needs, if it has none yet.
    pub(super) fn missing_sector(&self, span: u64) -> Option<u64> {
        let group = span / self.layout.spans_per_group();
        (!self.is_listed(group) && !self.changed.contains_key(&group))
            .then(|| self.layout.group_offset(group))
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
            sectors.push(sealed(self.layout.group_offset(group), payload));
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

    fn load(&mut self, file: &dyn Storage, group: u64) -> io::Result<Payload> {
        let mut sector = [0; SECTOR];
        let offset = self.layout.group_offset(group);
        if file.read(&mut sector, offset)? < SECTOR {
            return Err(super::extent::cut_short());
        }
        let payload = unseal(&sector, &self.id, offset).ok_or_else(|| {
            io::Error::other(format!("the overlay's map is damaged at byte {offset}"))
        })?;
        self.keep_clean(group, payload);
        Ok(payload)
    }

    fn keep_clean(&mut self, group: u64, payload: Payload) {
        if self.clean.len() >= CACHED_SECTORS {
            self.clean.pop_first();
        }
        self.clean.insert(group, payload);
    }
}
