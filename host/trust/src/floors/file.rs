//! One copy of the floors. It is overwritten in place, with room to spare, so that a full file
//! system does not stop a floor from rising.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rekindle_format::Digest;

use super::{FloorsError, Table};

const MAGIC: &str = "rekindle-floors ";
/// Without shards and with them. An older reader must not take a part of the floors for all.
const VERSIONS: [&str; 2] = ["1", "2"];
const PADDING: usize = 16 << 10;
const SHARD_PADDING: usize = 4 << 10;
const MAX_SIZE: u64 = 64 << 20;

pub(super) struct Replica {
    path: PathBuf,
    /// `None` if it is missing or damaged.
    pub(super) table: Option<Table>,
}

impl Table {
    /// What a TPM holds: the digest of the file's first two lines.
    pub fn digest(&self) -> Digest {
        Digest::of(self.head().as_bytes())
    }

    fn head(&self) -> String {
        format!("{MAGIC}{}\n{}\n", VERSIONS[usize::from(self.has_shards())], json(self))
    }
}

impl Replica {
    pub(super) fn absent(path: PathBuf) -> Self {
        Self { path, table: None }
    }

    pub(super) fn read(path: PathBuf) -> Result<Self, FloorsError> {
        let mut bytes = Vec::new();
        if is_file(&path) {
            // What could be read is judged by its checksum.
            let _ = File::open(&path).and_then(|file| file.take(MAX_SIZE).read_to_end(&mut bytes));
        }
        let text = bytes.trim_ascii_end();
        let end = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let (content, checksum) = text.split_at(end);
        let is_intact = Digest::of(content).to_string().as_bytes() == checksum;
        let mut lines = content.split(|&byte| byte == b'\n').filter(|_| is_intact);
        let table = match lines.next().and_then(|magic| magic.strip_prefix(MAGIC.as_bytes())) {
            Some(version) if !VERSIONS.map(str::as_bytes).contains(&version) => {
                return Err(FloorsError::Version(path));
            }
            Some(_) => lines.next().zip(lines.next()).and_then(|(head, sequences)| {
                let sequences = serde_json::from_slice(sequences).ok()?;
                let shards = lines.next().filter(|line| !line.is_empty());
                let shards =
                    shards.map(serde_json::from_slice).transpose().ok()?.unwrap_or_default();
                Some(Table { sequences, shards, ..serde_json::from_slice(head).ok()? })
            }),
            None => None,
        };
        Ok(Self { path, table })
    }

    /// Durably, unless it holds `table` already.
    pub(super) fn write(&self, table: &Table, folder: &File) -> io::Result<()> {
        self.write_padded(table, folder, PADDING)
    }

    /// The same, for a shard.
    pub(super) fn write_small(&self, table: &Table, folder: &File) -> io::Result<()> {
        self.write_padded(table, folder, SHARD_PADDING)
    }

    fn write_padded(&self, table: &Table, folder: &File, padding: usize) -> io::Result<()> {
        if self.table.as_ref() == Some(table) {
            return Ok(());
        }
        let mut content = format!("{}{}\n", table.head(), json(&table.sequences));
        if table.has_shards() {
            content += &format!("{}\n", json(&table.shards));
        }
        let mut bytes = format!("{content}{}\n", Digest::of(content.as_bytes())).into_bytes();
        if !is_file(&self.path) {
            let _ = fs::remove_file(&self.path).or_else(|_| fs::remove_dir_all(&self.path));
        }
        let file = File::options().write(true).create(true).truncate(false).open(&self.path)?;
        bytes.resize(bytes.len().next_multiple_of(padding), b' ');
        // New space first: running out of it halfway would spoil the copy.
        let old_len = (file.metadata()?.len() as usize).min(bytes.len());
        file.write_all_at(&bytes[old_len..], old_len as u64)?;
        file.write_all_at(&bytes[..old_len], 0)?;
        file.set_len(bytes.len() as u64)?;
        file.sync_data()?;
        folder.sync_all()
    }
}

fn is_file(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_file())
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("it holds only text and numbers")
}
