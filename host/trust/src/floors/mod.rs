//! The lowest version of each image, and the lowest sequence number of each channel, that the host
//! still accepts. They cannot be fetched again, so they are kept twice.
//!
//! Without a TPM the truth is the highest of the copies that are intact. With one, only a copy
//! whose digest it holds counts. A change goes, under the folder's lock, to the worse copy, then to
//! the TPM, then to the other copy. So wherever a crash falls, one copy is intact and vouched for.

mod error;
mod file;
mod table;
#[cfg(test)]
mod tests;

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rekindle_format::{Digest, ImageName};

pub use self::error::FloorsError;
use self::file::Copy;
pub use self::table::{Reset, Subject, Table};
use crate::impatient::Impatient;
use crate::{Anchor, Domain};

const COPIES: [&str; 2] = ["floors.a", "floors.b"];
/// Another process may hold the lock for as long as its TPM is silent.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);
const LOCK_RETRY: Duration = Duration::from_millis(2);

type Result<T> = std::result::Result<T, FloorsError>;

pub struct Floors {
    folder: PathBuf,
    /// Made only after the floors were, so with it there, no floors means lost floors.
    witness: PathBuf,
    anchor: Option<Impatient<dyn Anchor>>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// All that this process has seen, in case the files cannot be written or are lost under it.
    table: Option<Table>,
    /// When the last confirmation began, and how it ended.
    confirmed: Option<(Instant, Result<bool>)>,
}

/// What the folder and the TPM hold. No other process changes either while this lives.
struct Found {
    /// A folder that cannot be opened cannot be written either.
    lock: io::Result<File>,
    copies: [Copy; 2],
    vouched: Option<Digest>,
}

impl Found {
    fn tables(&self) -> impl Iterator<Item = &Table> + Clone {
        self.copies.iter().flat_map(|copy| &copy.table)
    }
}

impl Floors {
    pub fn new(folder: &Path, witness: &Path, anchor: Option<Box<dyn Anchor>>) -> Self {
        let (folder, witness) = (folder.to_owned(), witness.to_owned());
        Self { folder, witness, anchor: anchor.map(Impatient::new), known: Mutex::default() }
    }

    pub fn has_tpm(&self) -> bool {
        self.anchor.is_some()
    }

    /// Checks the files against the TPM, and makes or mends them. False if they cannot be written.
    /// Only this notices that they were put back to what this process last saw.
    pub fn confirm(&self) -> Result<bool> {
        let asked = Instant::now();
        let mut known = self.known();
        // Those who waited together share one answer of the TPM, which is slow.
        if let Some((_, outcome)) = known.confirmed.as_ref().filter(|(began, _)| *began > asked) {
            return outcome.clone();
        }
        let began = Instant::now();
        let outcome = self.update(&mut known, |_| ()).map(|((), stored)| stored.is_ok());
        known.confirmed = Some((began, outcome.clone()));
        outcome
    }

    pub fn get(&self, subject: Subject) -> Result<u64> {
        let mut known = self.known();
        match self.unchanged(&known) {
            Some(table) => Ok(table.get(subject)),
            None => self.update(&mut known, |table| table.get(subject)).map(|(floor, _)| floor),
        }
    }

    /// Raises a floor to `value` if it is lower. Returns what it was before.
    pub fn raise(&self, subject: Subject, value: u64) -> Result<u64> {
        let mut known = self.known();
        if let Some(mut table) = self.unchanged(&known) {
            let before = table.raise(subject, value);
            if known.table == Some(table) {
                return Ok(before);
            }
        }
        let (before, stored) = self.update(&mut known, |table| table.raise(subject, value))?;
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
        record: impl FnOnce(u64) -> Reset,
    ) -> Result<u64> {
        let (before, stored) = self.update(&mut self.known(), |table| {
            let before = table.get(Subject::Image(domains, name));
            table.forget(domains, name);
            table.raise(Subject::Image(domains, name), version);
            table.begin_epoch(record(before));
            before
        })?;
        stored.map(|()| before).map_err(|why| self.unstored(why))
    }

    /// Accepts the floors that the folder holds, or none, and has the TPM vouch for them if there
    /// is one. Where that may lower a floor it needs `force`. False if there was nothing to do.
    pub fn adopt(&self, force: bool, owner_password: &[u8], record: Reset) -> Result<bool> {
        let mut known = self.known();
        let found = self.look()?;
        let mut table = Table::merge(found.tables()).unwrap_or_default();
        let doubt = match self.judge(&known, &found) {
            Ok(_) => return Ok(false),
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
        table.tpm = self.has_tpm();
        table.begin_epoch(record);
        self.store(found, &table)?.map_err(|why| self.unstored(why))?;
        known.table = Some(table);
        Ok(true)
    }

    /// The floors in force; or else those that [`Floors::adopt`] would accept, and why they are not.
    pub fn inspect(&self) -> (Table, Option<FloorsError>) {
        match self.update(&mut self.known(), |table| table.clone()) {
            Ok((table, _)) => (table, None),
            Err(doubt) => {
                let copies = self.copies().into_iter().flatten();
                let tables: Vec<_> = copies.flat_map(|copy| copy.table).collect();
                (Table::merge(tables.iter()).unwrap_or_default(), Some(doubt))
            }
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn copies(&self) -> Result<[Copy; 2]> {
        let [first, second] = COPIES.map(|name| Copy::read(self.folder.join(name)));
        Ok([first?, second?])
    }

    /// The floors, if both files hold what this process knows. It takes no lock: a copy that is
    /// being written only looks changed.
    fn unchanged(&self, known: &Known) -> Option<Table> {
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
        let found = self.look()?;
        let mut table = self.judge(known, &found)?;
        let unseen = known.table.as_ref().map_or(0, |old| table.epoch.saturating_sub(old.epoch));
        for reset in &table.resets[table.resets.len().saturating_sub(unseen as usize)..] {
            tracing::warn!("the floors were reset: {reset}");
        }
        known.table = Some(table.clone());
        let result = change(&mut table);
        let stored = self.store(found, &table)?;
        known.table = Some(table);
        Ok((result, stored))
    }

    fn look(&self) -> Result<Found> {
        let lock = File::open(&self.folder);
        let Some(anchor) = &self.anchor else {
            let lock = lock.inspect(|folder| drop(folder.lock()));
            return Ok(Found { lock, copies: self.copies()?, vouched: None });
        };
        // A write that this process gave up on still holds the lock.
        anchor.ensure_idle()?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        while let Ok(folder) = &lock
            && let Err(error) = folder.try_lock()
        {
            match error {
                TryLockError::WouldBlock if Instant::now() < deadline => {
                    std::thread::sleep(LOCK_RETRY)
                }
                TryLockError::WouldBlock => {
                    return Err(self.unstored("another process keeps them locked"));
                }
                TryLockError::Error(why) => return Err(self.unstored(why)),
            }
        }
        Ok(Found {
            lock,
            copies: self.copies()?,
            vouched: anchor.call(None, |anchor| anchor.read())?,
        })
    }

    fn is_lost(&self, found: &Found) -> bool {
        found.tables().next().is_none() && self.witness.symlink_metadata().is_ok()
    }

    /// The floors that are in force.
    fn judge(&self, known: &Known, found: &Found) -> Result<Table> {
        let (tables, folder) = (found.tables().chain(&known.table), self.folder.clone());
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
        let Found { lock, mut copies, vouched } = found;
        copies.sort_by_cached_key(|copy| {
            copy.table.as_ref().map(|held| (Some(held.digest()) == vouched, held.age()))
        });
        let digest = table.digest();
        let anchor = self.anchor.as_ref().filter(|_| vouched != Some(digest));
        let lock = match lock {
            Err(why) if anchor.is_none() => return Ok(Err(why)),
            lock => lock.map_err(|why| self.unstored(why))?,
        };
        // It may hold the table only because a process was killed before it could sync it.
        copies[0].table.take_if(|_| anchor.is_some());
        let first = copies[0].write(table, &lock);
        if let Some(anchor) = anchor {
            // The TPM must never vouch for what no file holds. And until it is certain what it
            // vouches for, nobody may mend one copy from the other.
            first.as_ref().map_err(|why| self.unstored(why))?;
            let hold = lock.try_clone().map_err(|why| self.unstored(why))?;
            anchor.call(Some(hold), move |anchor| anchor.write(digest))?;
        }
        // One copy that cannot be written must not hold the other back.
        Ok(first.and(copies[1].write(table, &lock)))
    }

    fn unstored(&self, why: impl ToString) -> FloorsError {
        FloorsError::Unstored(self.folder.clone(), why.to_string())
    }
}
