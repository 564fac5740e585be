//! The floors that the main copies have no room for, spread over files by the digest of the image's
//! name. So a start reads the same few files however many names the host knows.
//!
//! A floor is the higher of what the main copies and its shard say. It is in both copies of the
//! shard before it leaves the main ones, and those say which shards exist.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::thread;

use super::file::Replica;
use super::table::{SHARDS, shard_of};
use super::{FloorsError, Table};

const FOLDER: &str = "floors.shards";
const MAX_MAIN_FLOORS: usize = 128;
const SHARDS_AT_ONCE: usize = 64;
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
    pub(super) fn write(&self, table: &Table) -> io::Result<()> {
        let folder = File::open(&self.folder)?;
        let mut copies = self.copies.each_ref();
        copies.sort_by_key(|copy| copy.table.as_ref().map(Table::age));
        copies.iter().try_for_each(|copy| copy.write_small(table, &folder))
    }
}

/// Under the floors' lock: moves floors from `main` into shards while it has too many. Those that
/// a TPM vouches for stay, and so do those whose shard cannot be written. After the first few
/// shards it stops once it `is_late`, and leaves the rest to the next change.
pub(super) fn spill(state: &Path, main: &mut Table, is_late: impl Fn() -> bool) {
    let excess = |main: &Table| {
        let versions = if main.tpm { 0 } else { main.versions.len() };
        (main.sequences.len() + versions).saturating_sub(MAX_MAIN_FLOORS)
    };
    if excess(main) == 0 {
        return;
    }
    let mut groups = BTreeMap::<usize, Table>::new();
    for (key, floor) in &main.sequences {
        groups.entry(shard_of(key)).or_default().sequences.insert(key.clone(), *floor);
    }
    for (key, floor) in main.versions.iter().filter(|_| !main.tpm) {
        groups.entry(shard_of(key)).or_default().versions.insert(key.clone(), *floor);
    }
    let mut groups = groups.into_iter();
    loop {
        let mut left = excess(main);
        let mut batch = Vec::new();
        while left > 0
            && batch.len() < SHARDS_AT_ONCE
            && let Some((number, group)) = groups.next()
        {
            // Writing one that is lost would hide the loss.
            let is_usable = |shard: &Shard| shard.table.is_some() || !main.has_shard(number);
            if let Some(shard) = Shard::read(state, number).ok().filter(is_usable) {
                left = left.saturating_sub(group.versions.len() + group.sequences.len());
                batch.push((number, shard, group));
            }
        }
        if batch.is_empty() || create_folder(&state.join(FOLDER)).is_err() {
            return;
        }
        let written = add_together(&batch);
        for ((number, _, group), _) in batch.iter().zip(&written).filter(|(_, done)| **done) {
            main.set_shard(*number, true);
            group.versions.keys().for_each(|key| _ = main.versions.remove(key));
            group.sequences.keys().for_each(|key| _ = main.sequences.remove(key));
        }
        if written.contains(&false) || is_late() {
            return;
        }
    }
}

/// Adds each group of floors to its shard, side by side, since a file system then serves many syncs
/// with one flush. Says of each whether it is durable.
fn add_together(batch: &[(usize, Shard, Table)]) -> Vec<bool> {
    let add = |(_, shard, group): &(usize, Shard, Table)| {
        let mut table = shard.table.clone().unwrap_or_default();
        table.raise_to(group);
        shard.write(&table).is_ok()
    };
    let Some((first, rest)) = batch.split_first() else { return Vec::new() };
    thread::scope(|scope| {
        let spawn = |job| thread::Builder::new().spawn_scoped(scope, move || add(job));
        let others = Vec::from_iter(rest.iter().map(spawn));
        let first = add(first);
        let others = others.into_iter().map(|it| it.is_ok_and(|it| it.join().unwrap_or(false)));
        [first].into_iter().chain(others).collect()
    })
}

fn create_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    let _ = fs::remove_file(folder);
    fs::create_dir(folder)?;
    File::open(folder.join(".."))?.sync_all()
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
