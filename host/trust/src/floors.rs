//! The lowest version of each image, and the lowest sequence number of each channel, that the host
//! still accepts. They cannot be fetched again, so they are kept twice.
//!
//! Floors only rise, so the truth is the highest of the copies that are intact. Each copy is
//! overwritten in place, one after the other, with room to spare: a crash spoils at most one, and
//! a full file system does not stop a floor from rising.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rekindle_format::{ChannelName, Digest, ImageName};

use crate::Domain;

const COPIES: [&str; 2] = ["floors.a", "floors.b"];
const MAGIC: &str = "rekindle-floors ";
const VERSION: &str = "1";
const PADDING: usize = 16 << 10;
const MAX_SIZE: u64 = 64 << 20;

type Table = BTreeMap<String, u64>;

#[derive(Debug, thiserror::Error)]
pub enum FloorsError {
    #[error(
        "both copies of the version floors in {0:?} are lost, so an old release could pass for new; \
         restore floors.a or floors.b, or delete that folder to start with no floors"
    )]
    Lost(PathBuf),
    #[error("the version floors in {0:?} need a newer Rekindle")]
    Version(PathBuf),
}

#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// Its floor is a version.
    Image(&'a Domain, &'a ImageName),
    /// Its floor is a sequence number.
    Channel(&'a Domain, &'a ImageName, &'a ChannelName),
}

impl Subject<'_> {
    fn key(self) -> String {
        match self {
            Self::Image(domain, name) => format!("{}/{name}", domain.name()),
            Self::Channel(domain, name, channel) => format!("{}/{name}:{channel}", domain.name()),
        }
    }
}

pub struct Floors {
    folder: PathBuf,
    /// Made only after the floors were, so with it there, no floors means lost floors.
    witness: PathBuf,
    /// All that this process has seen, in case the files cannot be written or are lost under it.
    known: Mutex<Option<Table>>,
}

impl Floors {
    pub fn new(folder: &Path, witness: &Path) -> Self {
        Self { folder: folder.to_owned(), witness: witness.to_owned(), known: Mutex::default() }
    }

    /// Makes both copies, or mends one from the other. False if they cannot be written.
    pub fn establish(&self) -> Result<bool, FloorsError> {
        self.update(|_| ()).map(|((), stored)| stored.is_ok())
    }

    pub fn get(&self, subject: Subject) -> Result<u64, FloorsError> {
        self.raise(subject, 0)
    }

    /// Raises a floor to `value` if it is lower. Returns what it was before.
    pub fn raise(&self, subject: Subject, value: u64) -> Result<u64, FloorsError> {
        let key = subject.key();
        let (before, stored) = self.update(|table| {
            let before = table.get(&key).copied().unwrap_or(0);
            if value > before {
                table.insert(key.clone(), value);
            }
            before
        })?;
        if let Err(error) = stored
            && value > before
        {
            tracing::warn!(
                "the floor of {key} could not be stored twice, and may be lost: {error}"
            );
        }
        Ok(before)
    }

    fn update<T>(
        &self,
        change: impl FnOnce(&mut Table) -> T,
    ) -> Result<(T, io::Result<()>), FloorsError> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        // Other processes may share the folder. One that cannot be opened cannot be written either.
        let folder = File::open(&self.folder).inspect(|folder| drop(folder.lock()));
        let mut copies = Vec::new();
        for path in COPIES.map(|name| self.folder.join(name)) {
            let table = read(&path).map_err(|NewerVersion| FloorsError::Version(path.clone()))?;
            copies.push((table, path));
        }
        let is_lost = known.is_none() && copies.iter().all(|(table, _)| table.is_none());
        if is_lost && self.witness.symlink_metadata().is_ok() {
            return Err(FloorsError::Lost(self.folder.clone()));
        }
        let table = known.get_or_insert_default();
        for (key, &floor) in copies.iter().flat_map(|(copy, _)| copy.iter().flatten()) {
            let highest = table.entry(key.clone()).or_default();
            *highest = floor.max(*highest);
        }
        let result = change(table);
        // The worse copy goes first, so that a crash never spoils the only good one.
        copies.retain(|(copy, _)| copy.as_ref() != Some(table));
        copies.sort_by_key(|(copy, _)| {
            copy.as_ref().map(|copy| copy.values().map(|&floor| u128::from(floor)).sum::<u128>())
        });
        let stored = folder.and_then(|folder| {
            let write =
                |(_, path): &(_, PathBuf)| write(path, table).and_then(|()| folder.sync_all());
            // One copy that cannot be written must not hold the other back.
            copies.iter().map(write).collect::<Vec<_>>().into_iter().collect()
        });
        Ok((result, stored))
    }
}

struct NewerVersion;

/// `None` if the copy is missing or damaged.
fn read(path: &Path) -> Result<Option<Table>, NewerVersion> {
    let mut bytes = Vec::new();
    if is_file(path) {
        // What could be read is judged by its checksum.
        let _ = File::open(path).and_then(|file| file.take(MAX_SIZE).read_to_end(&mut bytes));
    }
    let mut lines = bytes.splitn(4, |&byte| byte == b'\n');
    let (Some(magic), Some(json), Some(checksum)) = (lines.next(), lines.next(), lines.next())
    else {
        return Ok(None);
    };
    if Digest::of_parts(&[magic, b"\n", json, b"\n"]).to_string().as_bytes() != checksum {
        return Ok(None);
    }
    match magic.strip_prefix(MAGIC.as_bytes()) {
        Some(version) if version == VERSION.as_bytes() => Ok(serde_json::from_slice(json).ok()),
        Some(_) => Err(NewerVersion),
        None => Ok(None),
    }
}

fn write(path: &Path, table: &Table) -> io::Result<()> {
    let content = format!("{MAGIC}{VERSION}\n{}\n", serde_json::to_string(table)?);
    let mut bytes = format!("{content}{}\n", Digest::of(content.as_bytes())).into_bytes();
    bytes.resize(bytes.len().next_multiple_of(PADDING), b' ');
    if !is_file(path) {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    // New space first: running out of it halfway would spoil the copy.
    let old_len = (file.metadata()?.len() as usize).min(bytes.len());
    file.write_all_at(&bytes[old_len..], old_len as u64)?;
    file.write_all_at(&bytes[..old_len], 0)?;
    file.sync_data()
}

fn is_file(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_file())
}

#[cfg(test)]
mod tests {
    use rekindle_format::SecretKey;

    use super::*;

    fn raise(folder: &Path, key: u8, value: u64) -> Result<u64, FloorsError> {
        let domain = Domain::of_key(SecretKey::from_seed([key; 32]).public());
        let floors = Floors::new(folder, &folder.join("witness"));
        let before = floors.raise(Subject::Image(&domain, &"os".parse().unwrap()), value)?;
        fs::write(folder.join("witness"), "").unwrap();
        Ok(before)
    }

    #[test]
    fn floors_only_rise_and_domains_do_not_share_them() {
        let folder = tempfile::tempdir().unwrap();
        let steps = [(1, 5), (1, 3), (2, 9), (1, 0)];
        assert_eq!(
            steps.map(|(key, value)| raise(folder.path(), key, value).unwrap()),
            [0, 5, 0, 5]
        );
    }

    #[test]
    fn one_copy_mends_the_other_and_two_lost_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let [a, b] = COPIES.map(|name| folder.path().join(name));
        raise(folder.path(), 1, 4).unwrap();
        let old = fs::read_to_string(&a).unwrap();
        raise(folder.path(), 1, 5).unwrap();
        let forged = old.replace(":4}", ":9}");
        for (path, damage) in [(&a, ""), (&b, &forged), (&a, &old), (&b, &old[..40])] {
            fs::write(path, damage).unwrap();
            assert_eq!(raise(folder.path(), 1, 0).unwrap(), 5);
            assert_eq!(fs::read(&a).unwrap(), fs::read(&b).unwrap());
        }
        fs::write(&a, forged).unwrap();
        fs::remove_file(&b).unwrap();
        assert!(matches!(raise(folder.path(), 1, 0), Err(FloorsError::Lost(_))));
    }

    #[test]
    fn a_newer_format_is_refused_and_kept() {
        let folder = tempfile::tempdir().unwrap();
        let content = "rekindle-floors 2\n[]\n";
        let newer = format!("{content}{}\n", Digest::of(content.as_bytes()));
        fs::write(folder.path().join("floors.b"), &newer).unwrap();
        assert!(matches!(raise(folder.path(), 1, 1), Err(FloorsError::Version(_))));
        assert_eq!(fs::read_to_string(folder.path().join("floors.b")).unwrap(), newer);
    }
}
