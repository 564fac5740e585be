//! How far the healing of a disk file has come, across restarts.
//!
//! The record counts only while the files are exactly as they were when it was made. So after a
//! crash, or a change behind the daemon's back, the next healer looks at the whole disk again,
//! which costs reads but no fetches.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_disk::Storage;
use rekindle_disk::os::HostFile;
use rekindle_disk::protocol::{Checkpoint, Pass};
use rekindle_disk::repairer::Journal;
use rekindle_format::{Digest, Manifest, Stream};
use serde::{Deserialize, Serialize};

use super::loans::StoredDisk;
use super::{DomainState, StatePath, content_id, known_disks};

#[derive(Serialize, Deserialize)]
struct Record {
    pass: usize,
    span: u64,
    /// Covers the two above, the content, and the inode, size and times of each file.
    stamp: Digest,
}

pub(crate) struct FileJournal {
    record: StatePath,
    /// Exists if blocks were taken from the files after a healer began to look them over.
    trimmed: StatePath,
    content: Digest,
    disk_path: PathBuf,
    /// If the disk file is one that may borrow.
    stored: Option<StoredDisk>,
    /// The disk, the tree and the index.
    files: [Arc<HostFile>; 3],
    /// What a healer has reported and the record does not hold.
    unsaved: Option<Checkpoint>,
    /// Damage has been found since the disk was last whole.
    is_damaged: bool,
}

/// Whether the disk file that the daemon placed for `stream` is on record as whole.
pub(crate) fn is_whole(state: &DomainState, stream: &Stream) -> bool {
    let content = content_id(stream);
    let paths = [state.disk(content), state.tree(content), state.index(&stream.tree_id())];
    let [Ok(disk), Ok(tree), Ok(index)] =
        paths.each_ref().map(|file| HostFile::read_only(file.open_existing()))
    else {
        return false;
    };
    let journal = FileJournal::at(state, stream, &paths[0].path, [disk, tree, index]);
    journal.load().is_some_and(|checkpoint| checkpoint.pass == Pass::Whole)
}

/// Blocks have been taken from the files of `content`, perhaps behind a healer's back.
pub(crate) fn note_trimmed(state: &DomainState, content: Digest) {
    let _ = state.disk_record(known_disks::id_of(&state.disk(content).path), "trimmed").create();
}

impl FileJournal {
    pub(crate) fn open(
        state: &DomainState,
        stream: &Stream,
        disk: &Path,
        files: [Arc<HostFile>; 3],
    ) -> Self {
        let mut journal = Self::at(state, stream, disk, files);
        // From here on guests' repairs change the files, which must not void an unfinished record.
        journal.unsaved = journal.load().filter(|checkpoint| checkpoint.pass != Pass::Whole);
        journal
    }

    fn at(state: &DomainState, stream: &Stream, disk: &Path, files: [Arc<HostFile>; 3]) -> Self {
        let stored = StoredDisk { domain: state.clone(), content: content_id(stream) };
        Self {
            stored: Some(stored).filter(|stored| stored.file().path == disk),
            record: state.disk_record(known_disks::id_of(disk), "progress"),
            trimmed: state.disk_record(known_disks::id_of(disk), "trimmed"),
            content: content_id(stream),
            disk_path: disk.to_owned(),
            files,
            unsaved: None,
            is_damaged: false,
        }
    }

    fn load(&self) -> Option<Checkpoint> {
        let record: Record = self.record.read_json()?;
        let checkpoint = Checkpoint { pass: *Pass::ALL.get(record.pass)?, span: record.span };
        (self.stamp(checkpoint)? == record.stamp && !self.is_trimmed()).then_some(checkpoint)
    }

    fn is_trimmed(&self) -> bool {
        self.trimmed.path.is_file()
    }

    /// Failing to costs the next healer another look, no more.
    fn save(&self, checkpoint: Checkpoint) -> Option<()> {
        self.files.iter().try_for_each(|file| file.sync()).ok()?;
        let stamp = self.stamp(checkpoint)?;
        let record = Record { pass: checkpoint.pass as usize, span: checkpoint.span, stamp };
        self.record.replace(&serde_json::to_vec(&record).ok()?).ok()
    }

    /// `None` for a device, whose times say nothing of its content.
    fn stamp(&self, checkpoint: Checkpoint) -> Option<Digest> {
        let mut text = format!("{} {} {}", self.content, checkpoint.pass as u8, checkpoint.span);
        for file in &self.files {
            let found = file.file().metadata().ok().filter(|found| found.is_file())?;
            text += &format!(
                " {} {} {}.{}",
                found.ino(),
                found.len(),
                found.ctime(),
                found.ctime_nsec()
            );
        }
        // A lender changes as it is healed or shrunk, and keeps what is borrowed all the same.
        for stored in self.stored.iter().filter(|it| it.domain.map(it.content).path.exists()) {
            let map = stored.domain.map(stored.content).path.metadata().ok()?;
            text += &format!(" {}.{}", map.ctime(), map.ctime_nsec());
            for lender in stored.lenders() {
                let found = lender.disk.file().path.metadata().ok();
                text += &format!(" {} {:?}", lender.slot, found.map(|it| (it.ino(), it.len())));
            }
        }
        Some(Digest::of(text.as_bytes()))
    }
}

impl Journal for FileJournal {
    fn recall(&mut self) -> Checkpoint {
        self.load().or(self.unsaved.filter(|_| !self.is_trimmed())).unwrap_or_default()
    }

    fn note_damage(&mut self) {
        // A bad sector changes no time of the file, so the stamp would not show it.
        if !std::mem::replace(&mut self.is_damaged, true) {
            self.record.remove();
        }
    }

    fn record(&mut self, checkpoint: Checkpoint) -> io::Result<()> {
        self.unsaved = Some(checkpoint).filter(|checkpoint| checkpoint.pass != Pass::Whole);
        if checkpoint == Checkpoint::default() {
            self.trimmed.remove();
        }
        if self.unsaved.is_some() {
            return Ok(());
        }
        if self.is_trimmed() {
            return Err(io::Error::other("the cache is full: guests have needed its room"));
        }
        let identity = |found: std::fs::Metadata| (found.dev(), found.ino());
        if self.disk_path.metadata().ok().map(identity)
            != Some(identity(self.files[0].file().metadata()?))
        {
            let path = &self.disk_path;
            return Err(io::Error::other(format!("{path:?} was deleted or replaced while in use")));
        }
        self.is_damaged = false;
        self.save(checkpoint);
        Ok(())
    }
}

impl Drop for FileJournal {
    fn drop(&mut self) {
        self.unsaved.and_then(|checkpoint| self.save(checkpoint));
    }
}

/// A checkpoint has its drive beside its memory.
pub(crate) fn is_release_whole(state: &DomainState, manifest: &Manifest) -> bool {
    let Some(main) = manifest.main_stream() else { return false };
    let drives = manifest.disks().map(|(_, disk)| disk).filter(|disk| *disk != main);
    drives.chain([main]).all(|stream| is_whole(state, stream))
}
