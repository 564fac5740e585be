//! The floors that the main copies have no room for, spread over files by the digest of the image's
//! name. So a start reads the same few files however many names the host knows.
//!
//! A floor is the higher of what the main copies and its shard say. It is in both copies of the
//! shard before it leaves the main ones, and those say which shards exist.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::file::Replica;
use super::table::{SHARDS, shard_of};
use super::{FloorsError, Table};

const FOLDER: &str = "floors.shards";
const MAX_MAIN_FLOORS: usize = 128;
/// Without the lock, a reader may meet each copy just as it is written.
const READ_ATTEMPTS: usize = 3;

pub(super) struct Shard {
    folder: PathBuf,
    copies: [Replica; 2],
    /// `None` if neither copy is intact.
    pub(super) table: Option<Table>,
}

impl Shard {
    pub(super) fn read(state: &Path, number: usize) -> Result<Self, FloorsError> {
        let folder = state.join(FOLDER);
        let [first, second] =
            ["a", "b"].map(|copy| Replica::read(folder.join(format!("{number:03x}.{copy}"))));
        let copies = [first?, second?];
        let table = Table::merge(copies.iter().flat_map(|copy| &copy.table));
        Ok(Self { folder, copies, table })
    }

    /// `None` if `main` knows of no such shard.
    pub(super) fn listed(
        state: &Path,
        main: &Table,
        number: usize,
    ) -> Result<Option<Self>, FloorsError> {
        if !main.has_shard(number) {
            return Ok(None);
        }
        for _ in 0..READ_ATTEMPTS {
            let shard = Self::read(state, number)?;
            if shard.table.is_some() {
                return Ok(Some(shard));
            }
        }
        Err(FloorsError::ShardLost(state.join(format!("{FOLDER}/{number:03x}.a"))))
    }

    pub(super) fn needs_mending(&self) -> bool {
        self.copies.iter().any(|copy| copy.table != self.table)
    }

    /// Under the floors' lock. The worse copy goes first.
    pub(super) fn write(mut self, table: &Table) -> io::Result<()> {
        if !self.folder.is_dir() {
            let _ = fs::remove_file(&self.folder);
            fs::create_dir(&self.folder)?;
            File::open(self.folder.join(".."))?.sync_all()?;
        }
        let folder = File::open(&self.folder)?;
        self.copies.sort_by_key(|copy| copy.table.as_ref().map(Table::age));
        self.copies.iter().try_for_each(|copy| copy.write_small(table, &folder))
    }
}

/// Under the floors' lock: moves floors from `main` into shards while it has too many. Those that
/// a TPM vouches for stay, and so do those whose shard cannot be written.
pub(super) fn spill(state: &Path, main: &mut Table) {
    let count =
        |main: &Table| main.sequences.len() + if main.tpm { 0 } else { main.versions.len() };
    if count(main) <= MAX_MAIN_FLOORS {
        return;
    }
    let mut groups = BTreeMap::<usize, Table>::new();
    for (key, floor) in &main.sequences {
        groups.entry(shard_of(key)).or_default().sequences.insert(key.clone(), *floor);
    }
    for (key, floor) in main.versions.iter().filter(|_| !main.tpm) {
        groups.entry(shard_of(key)).or_default().versions.insert(key.clone(), *floor);
    }
    for (number, group) in groups {
        let Ok(shard) = Shard::read(state, number) else { continue };
        // Writing one that is lost would hide the loss.
        let Some(mut table) =
            shard.table.clone().or((!main.has_shard(number)).then(Table::default))
        else {
            continue;
        };
        table.raise_to(&group);
        if shard.write(&table).is_err() {
            return;
        }
        main.set_shard(number, true);
        group.versions.keys().for_each(|key| _ = main.versions.remove(key));
        group.sequences.keys().for_each(|key| _ = main.sequences.remove(key));
        if count(main) <= MAX_MAIN_FLOORS {
            return;
        }
    }
}

/// Adds the floors of all shards to `main`. The error is that of one which cannot be read.
pub(super) fn gather(state: &Path, main: &mut Table) -> Option<FloorsError> {
    let mut problem = None;
    for number in 0..SHARDS {
        match Shard::listed(state, main, number) {
            Ok(shard) => shard.and_then(|it| it.table).iter().for_each(|it| main.raise_to(it)),
            Err(why) => problem = Some(why),
        }
    }
    problem
}

/// Has `main` list the shards that are intact, and no others.
pub(super) fn adopt(state: &Path, main: &mut Table) -> Result<(), FloorsError> {
    for number in 0..SHARDS {
        main.set_shard(number, Shard::read(state, number)?.table.is_some());
    }
    Ok(())
}
