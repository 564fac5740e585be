//! The lowest version of each image, and the lowest sequence number of each channel, that the host
//! still accepts. They cannot be fetched again, so they are kept twice.
//!
//! Without a TPM the truth is the highest of the copies that are intact. With one, only a copy
//! whose digest it holds counts. A change goes, under the folder's lock, to the worse copy, then to
//! the TPM, then to the other copy. So wherever a crash falls, one copy is intact and vouched for.
//!
//! A holder of the lock may have been stopped. So others soon read without it, and defer their raises.

mod deferred;
mod error;
mod file;
mod shards;
mod table;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rekindle_format::{Digest, ImageName};

use self::deferred::Deferred;
pub use self::error::FloorsError;
use self::file::Replica;
use self::shards::Shard;
pub use self::table::{Reset, Subject, Table};
use crate::timeout::TimeoutTpm;
use crate::{Anchor, Domain, lock_within};

const COPIES: [&str; 2] = ["floors.a", "floors.b"];
/// How long to wait for the lock before doing without it.
const SHORT_LOCK_WAIT: Duration = Duration::from_millis(500);
/// For what cannot do without. Another process may hold it for as long as its TPM is silent.
const LONG_LOCK_WAIT: Duration = Duration::from_secs(60);
/// For moving floors into shards in one go. It is far below a command's deadline.
const SPILL_TIME: Duration = Duration::from_secs(3);

type Result<T> = std::result::Result<T, FloorsError>;

pub struct Floors {
    folder: PathBuf,
    /// Made only after the floors were, so with it there, no floors means lost floors.
    marker: PathBuf,
    anchor: Option<TimeoutTpm<dyn Anchor>>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// All that this process has seen, in case the files cannot be written or are lost under it.
    table: Option<Table>,
    /// When the last confirmation began, and how it ended.
    confirmed: Option<(Instant, Result<bool>)>,
    /// The last wait for the lock was in vain, so the next is not worth it.
    is_locked_out: bool,
}

/// What the folder and the TPM hold. With the lock, no other process changes either.
struct Found {
    /// A folder that cannot be opened cannot be written either. `None` if another holds it.
    lock: Option<io::Result<File>>,
    deferred: Deferred,
    copies: [Replica; 2],
    vouched: Option<Digest>,
}

impl Found {
    fn tables(&self) -> impl Iterator<Item = &Table> + Clone {
        self.copies.iter().flat_map(|copy| &copy.table)
    }
}

impl Floors {
    pub fn new(folder: &Path, marker: &Path, anchor: Option<Box<dyn Anchor>>) -> Self {
        let folder = folder.to_owned();
        let marker = marker.to_owned();
        Self { folder, marker, anchor: anchor.map(TimeoutTpm::new), known: Mutex::default() }
    }

    pub fn has_tpm(&self) -> bool {
        self.anchor.is_some()
    }

    /// Checks the files against the TPM, and makes or repairs them. False if they cannot be written.
    /// Only this notices that they were put back to what this process last saw.
    pub fn confirm(&self) -> Result<bool> {
        let called_at = Instant::now();
        self.retry_while_locked(|known| {
            // Those who waited together share one answer of the TPM, which is slow.
            let shared = known.confirmed.take_if(|(began, _)| *began > called_at);
            let began = Instant::now();
            let confirmed = match shared {
                Some((_, Err(FloorsError::Locked(_)))) | None => {
                    (began, self.update(known, |_| ()).map(|((), stored)| stored.is_ok()))
                }
                Some(shared) => shared,
            };
            known.confirmed.insert(confirmed).1.clone()
        })
    }

    pub fn get(&self, subject: Subject) -> Result<u64> {
        let table = self.current()?;
        Ok(table.get(subject).max(self.shard_for(&table, subject)?.get(subject)))
    }

    /// Raises a floor to `value` if it is lower. Returns what it was before.
    pub fn raise(&self, subject: Subject, value: u64) -> Result<u64> {
        let main = self.current()?;
        let mut table = self.shard_for(&main, subject)?;
        table.raise_to(&main);
        let mut raised = table.clone();
        let known = raised.raise(subject, value);
        if raised == table {
            return Ok(known);
        }
        let raise = |table: &mut Table| table.raise(subject, value.max(known)).max(known);
        let (before, stored) = self.retry_while_locked(|known| self.update(known, raise))?;
        if let Err(error) = stored
            && value > before
        {
            let (Subject::Image(_, name) | Subject::Channel(_, name, _)) = subject;
            tracing::warn!("a floor of {name} could not be stored twice, and may be lost: {error}");
        }
        Ok(before)
    }

    /// Sets an image's floor, up or down, and forgets its channels. Returns what it was before.
    /// `record` describes the act, given that.
    pub fn reset(
        &self,
        domains: &[Domain],
        name: &ImageName,
        version: u64,
        record: impl Fn(u64) -> Reset,
    ) -> Result<u64> {
        let subject = Subject::Image(domains, name);
        let set = |table: &mut Table| {
            table.forget(domains, name);
            table.raise(subject, version);
        };
        let in_shard = self.shard_for(&self.current()?, subject)?.get(subject);
        let change = |table: &mut Table| {
            let before = table.get(subject).max(in_shard);
            set(table);
            table.begin_epoch(record(before));
            before
        };
        let (before, stored) = self.retry_while_locked(|known| self.update(known, change))?;
        stored.map_err(|why| self.unstored(why))?;
        // Last, so that a crash leaves the floor no lower than was asked.
        self.retry_while_locked(|known| {
            self.rewrite_shard(known, subject.shard(), |table| {
                set(table);
                table.epoch += 1;
            })
        })?;
        Ok(before)
    }

    /// Accepts the floors that the folder holds, or none, and has the TPM vouch for them if there
    /// is one. Where that may lower a floor it needs `force`. False if there was nothing to do.
    pub fn adopt(&self, force: bool, owner_password: &[u8], record: Reset) -> Result<bool> {
        self.retry_while_locked(|known| {
            self.try_adopt(known, force, owner_password, record.clone())
        })
    }

    fn try_adopt(
        &self,
        known: &mut Known,
        force: bool,
        owner_password: &[u8],
        record: Reset,
    ) -> Result<bool> {
        let mut found = self.read_all(known)?;
        found.lock.as_ref().ok_or_else(|| self.locked())?;
        let mut table = Table::merge(found.tables()).unwrap_or_default();
        let doubt = match self.in_force(known, &found) {
            Ok(mut all) => match shards::gather(&self.folder, &mut all) {
                None => return Ok(false),
                Some(_) => Some("some of the files are lost"),
            },
            Err(FloorsError::Unvouched(_)) => Some("the TPM vouches for other floors"),
            Err(FloorsError::NoTpm(_)) => Some("no TPM is configured to vouch for these floors"),
            Err(_) if table.tpm => Some("the TPM was cleared"),
            Err(_) => self.is_lost(&found).then_some("the files are lost"),
        };
        if let Some(doubt) = doubt.filter(|_| !force) {
            return Err(FloorsError::NeedsForce(doubt));
        }
        // First, so that a TPM that is full leaves the files as they were.
        if let Some(anchor) = &self.anchor {
            let password = owner_password.to_vec();
            anchor.call(None, move |anchor| anchor.prepare(&password))?;
        }
        // Others have not waited for the TPM.
        found.deferred = Deferred::read(&self.folder);
        found.deferred.apply(&mut table);
        shards::adopt(&self.folder, &mut table)?;
        if self.has_tpm() {
            // It vouches only for the main copies.
            let mut all = table.clone();
            shards::gather(&self.folder, &mut all).map_or(Ok(()), Err)?;
            table.versions = all.versions;
        }
        table.tpm = self.has_tpm();
        table.begin_epoch(record);
        self.store(found, &table)?.map_err(|why| self.unstored(why))?;
        known.table = Some(table);
        Ok(true)
    }

    /// The floors in force; or else those that [`Floors::adopt`] would accept, and why they are not.
    pub fn inspect(&self) -> (Table, Option<FloorsError>) {
        let (mut table, doubt) = match self.update(&mut self.known(), |table| table.clone()) {
            Ok((table, _)) => (table, None),
            Err(doubt) => {
                let copies = self.copies().into_iter().flatten();
                let tables: Vec<_> = copies.flat_map(|copy| copy.table).collect();
                (Table::merge(tables.iter()).unwrap_or_default(), Some(doubt))
            }
        };
        let problem = shards::gather(&self.folder, &mut table);
        (table, doubt.or(problem))
    }

    /// What the main copies say.
    fn current(&self) -> Result<Table> {
        self.retry_while_locked(|known| match self.unchanged(known) {
            Some(table) => Ok(table),
            None => self.update(known, |table| table.clone()).map(|(table, _)| table),
        })
    }

    /// The floors of the shard that `subject` belongs to. `main` must have been read first.
    fn shard_for(&self, main: &Table, subject: Subject) -> Result<Table> {
        let Some(shard) = Shard::listed(&self.folder, main, subject.shard())? else {
            return Ok(Table::default());
        };
        if shard.needs_mending() {
            // If this fails, the next reader tries again.
            let _ = self.rewrite_shard(&mut self.known(), subject.shard(), |_| ());
        }
        Ok(shard.table.unwrap_or_default())
    }

    /// Does nothing to one that does not exist.
    fn rewrite_shard(
        &self,
        known: &mut Known,
        number: usize,
        change: impl Fn(&mut Table),
    ) -> Result<()> {
        if Shard::read(&self.folder, number)?.table.is_none() {
            return Ok(());
        }
        let _lock =
            self.lock(known).ok_or_else(|| self.locked())?.map_err(|why| self.unstored(why))?;
        let shard = Shard::read(&self.folder, number)?;
        let Some(mut table) = shard.table.clone() else { return Ok(()) };
        change(&mut table);
        shard.write(&table).map_err(|why| self.unstored(why))
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Repeats `attempt` while it needs the lock, and lets this process's other threads go on.
    fn retry_while_locked<T>(&self, attempt: impl Fn(&mut Known) -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + LONG_LOCK_WAIT;
        loop {
            let outcome = attempt(&mut self.known());
            if !matches!(outcome, Err(FloorsError::Locked(_))) || Instant::now() >= deadline {
                return outcome;
            }
            std::thread::sleep(SHORT_LOCK_WAIT / 5);
        }
    }

    fn copies(&self) -> Result<[Replica; 2]> {
        let [first, second] = COPIES.map(|name| Replica::read(self.folder.join(name)));
        Ok([first?, second?])
    }

    /// The floors, if both files hold what this process knows. It takes no lock: a copy that is
    /// being written only looks changed.
    fn unchanged(&self, known: &Known) -> Option<Table> {
        Some(()).filter(|()| Deferred::read(&self.folder).is_empty())?;
        let [first, second] = self.copies().ok()?;
        first
            .table
            .filter(|table| known.table.as_ref() == Some(table) && second.table == known.table)
    }

    /// The inner error says that a copy could not be written, though the change holds.
    fn update<T>(
        &self,
        known: &mut Known,
        change: impl FnOnce(&mut Table) -> T,
    ) -> Result<(T, io::Result<()>)> {
        let found = self.read_all(known)?;
        // Without the lock, a change that is under way may look like damage.
        let doubt = |why| if found.lock.is_some() { why } else { self.locked() };
        let mut table = self.in_force(known, &found).map_err(doubt)?;
        found.deferred.apply(&mut table);
        let unseen = known.table.as_ref().map_or(0, |old| table.epoch.saturating_sub(old.epoch));
        for reset in &table.resets[table.resets.len().saturating_sub(unseen as usize)..] {
            tracing::warn!("the floors were reset: {reset}");
        }
        let before = known.table.insert(table.clone());
        let result = change(&mut table);
        if let Some(Ok(_)) = found.lock {
            let began = Instant::now();
            shards::spill(&self.folder, &mut table, || began.elapsed() >= SPILL_TIME);
        }
        let stored = match found.lock {
            Some(_) => self.store(found, &table)?,
            None => self.defer(&found, before, &table)?,
        };
        known.table = Some(table);
        Ok((result, stored))
    }

    fn defer(&self, found: &Found, before: &Table, after: &Table) -> Result<io::Result<()>> {
        let raises = after.since(before);
        if after.epoch != before.epoch || self.has_tpm() && !raises.versions.is_empty() {
            return Err(self.locked());
        }
        if raises != Table::default() {
            // The copies take it even on a full disk, so then it has to wait for the lock.
            Deferred::add(&self.folder, &raises).map_err(|_| self.locked())?;
            // The holder may have been adopting them into a TPM, which must then vouch for it.
            if self.copies()?.iter().flat_map(|copy| &copy.table).any(|it| it.tpm != after.tpm) {
                return Err(self.locked());
            }
        }
        let is_made = found.tables().next().is_some();
        Ok(if is_made { Ok(()) } else { Err(io::Error::other(self.locked())) })
    }

    fn read_all(&self, known: &mut Known) -> Result<Found> {
        // A write that this process gave up on still holds the lock.
        self.anchor.as_ref().map_or(Ok(()), TimeoutTpm::ensure_idle)?;
        let lock = self.lock(known);
        // Before the copies, since a holder removes them only once the copies have them.
        let deferred = Deferred::read(&self.folder);
        let copies = self.copies()?;
        let vouched = self.anchor.as_ref().map(|anchor| anchor.call(None, |anchor| anchor.read()));
        Ok(Found { lock, deferred, copies, vouched: vouched.transpose()?.flatten() })
    }

    /// As [`Found::lock`].
    fn lock(&self, known: &mut Known) -> Option<io::Result<File>> {
        let wait = if known.is_locked_out { Duration::ZERO } else { SHORT_LOCK_WAIT };
        let lock =
            File::open(&self.folder).map(|folder| Some(folder).filter(|it| lock_within(it, wait)));
        let lock = lock.transpose();
        known.is_locked_out = lock.is_none();
        lock
    }

    fn is_lost(&self, found: &Found) -> bool {
        found.tables().next().is_none() && self.marker.symlink_metadata().is_ok()
    }

    fn in_force(&self, known: &Known, found: &Found) -> Result<Table> {
        let tables = found.tables().chain(&known.table);
        let folder = self.folder.clone();
        if self.has_tpm() {
            let vouched = found.vouched.ok_or(FloorsError::Blank)?;
            let tables = tables.filter(|table| table.digest() == vouched);
            return Table::merge(tables).ok_or(FloorsError::Unvouched(folder));
        }
        match Table::merge(tables) {
            // Raising them without the TPM would lock out those who ask it.
            Some(table) if table.tpm => Err(FloorsError::NoTpm(folder)),
            None if self.is_lost(found) => Err(FloorsError::Lost(folder)),
            table => Ok(table.unwrap_or_default()),
        }
    }

    fn store(&self, found: Found, table: &Table) -> Result<io::Result<()>> {
        let Found { lock, deferred, mut copies, vouched } = found;
        copies.sort_by_cached_key(|copy| {
            copy.table.as_ref().map(|held| (Some(held.digest()) == vouched, held.age()))
        });
        let digest = table.digest();
        let anchor = self.anchor.as_ref().filter(|_| vouched != Some(digest));
        let lock = match lock.ok_or_else(|| self.locked())? {
            Err(why) if anchor.is_none() => return Ok(Err(why)),
            lock => lock.map_err(|why| self.unstored(why))?,
        };
        // It may hold the table only because a process was killed before it could sync it.
        copies[0].table.take_if(|_| anchor.is_some());
        let first = copies[0].write(table, &lock);
        if let Some(anchor) = anchor {
            // The TPM must never vouch for what no file holds. And until it is certain what it
            // vouches for, nobody may repair one copy from the other.
            first.as_ref().map_err(|why| self.unstored(why))?;
            let hold = lock.try_clone().map_err(|why| self.unstored(why))?;
            anchor.call(Some(hold), move |anchor| anchor.write(digest))?;
        }
        // One copy that cannot be written must not hold the other back.
        Ok(first.and(copies[1].write(table, &lock)).inspect(|()| deferred.remove()))
    }

    fn locked(&self) -> FloorsError {
        FloorsError::Locked(self.folder.clone())
    }

    fn unstored(&self, why: impl ToString) -> FloorsError {
        FloorsError::Unstored(self.folder.clone(), why.to_string())
    }
}
