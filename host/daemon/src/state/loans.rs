//! Which disk files borrow blocks from which, and what a lender must therefore keep.
//!
//! A borrower lists its lenders, and each lender has a note for each borrower. Both are durable
//! before the borrower's map names a block. A borrower holds the lender's lock, shared, from checking
//! a block to naming it; whoever takes blocks out of a lender holds it alone, and reads the maps first.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use rekindle_disk::os::HostFile;
use rekindle_disk::{MAP_SLOT, MAX_LENDERS, MapEntry};
use rekindle_format::{BLOCK_BYTES, Digest, FANOUT, ImageName, Slots};
use rustix::fs::OFlags;

use super::{DomainState, StatePath, locks};

/// A line of a list of lenders, padded with spaces.
const RECORD_SIZE: usize = 384;
const LOCK_ATTEMPTS: usize = 20;
const LOCK_RETRY: Duration = Duration::from_millis(5);

/// The disk file of one content in the state folder.
#[derive(Clone)]
pub(crate) struct StoredDisk {
    pub(crate) domain: DomainState,
    pub(crate) content: Digest,
}

pub(crate) struct Lender {
    pub(crate) slot: u32,
    pub(crate) disk: StoredDisk,
    /// An image that both it and the borrower were releases of.
    pub(crate) image: Option<ImageName>,
}

/// Blocks of one disk file, by span.
#[derive(Default)]
pub(crate) struct BlockSet(HashMap<u64, Slots>);

impl BlockSet {
    pub(crate) fn of_span(&self, span: u64) -> Slots {
        self.0.get(&span).copied().unwrap_or_default()
    }
}

/// What others need of a disk file. They can borrow no more while this is held.
pub(crate) struct Lent {
    pub(crate) has_borrowers: bool,
    pub(crate) blocks: BlockSet,
    _lock: Option<File>,
}

impl PartialEq for StoredDisk {
    fn eq(&self, other: &Self) -> bool {
        (self.content, self.domain.name()) == (other.content, other.domain.name())
    }
}

impl StoredDisk {
    pub(crate) fn file(&self) -> StatePath {
        self.domain.disk(self.content)
    }

    pub(crate) fn lenders(&self) -> Vec<Lender> {
        let bytes = self.domain.lenders(self.content).read().unwrap_or_default();
        let records = (MAP_SLOT + 1..).zip(bytes.chunks_exact(RECORD_SIZE).take(MAX_LENDERS));
        let parse = |(slot, record): (u32, &[u8])| {
            let mut words = str::from_utf8(record).ok()?.split_ascii_whitespace();
            let disk = self.parse_name(words.next()?)?;
            Some(Lender { slot, disk, image: words.next().and_then(|word| word.parse().ok()) })
        };
        records.filter_map(parse).collect()
    }

    /// Fails if it has as many as it may.
    pub(crate) fn add_lender(&self, lender: &Self, image: Option<&ImageName>) -> io::Result<()> {
        let mut list = self.domain.lenders(self.content).create()?;
        rustix::fs::fcntl_setfl(&list, OFlags::APPEND)?;
        let length = list.metadata()?.len() as usize;
        if length.div_ceil(RECORD_SIZE) >= MAX_LENDERS {
            return Err(ErrorKind::QuotaExceeded.into());
        }
        // After a crash, the last record may be a part of one.
        let rest = " ".repeat(length.next_multiple_of(RECORD_SIZE) - length);
        let line = format!("{} {}", lender.name(), image.map_or("", ImageName::as_str));
        list.write_all(format!("{rest}{line:0$}\n", RECORD_SIZE - 1).as_bytes())?;
        list.sync_all()
    }

    /// Has it keep what the map of `borrower` names, for as long as that lists it.
    pub(crate) fn note_borrower(&self, borrower: &Self) -> io::Result<()> {
        self.domain.borrowers(self.content).join(borrower.name()).replace(&[])
    }

    /// No block is taken out of it while the result is held.
    pub(crate) fn hold(&self) -> Option<File> {
        let catalog = self.domain.catalog().open_existing()?;
        retry(|| locks::lock_byte(&catalog, self.lock_byte()).is_ok()).then_some(catalog)
    }

    /// `None` if that cannot be told now, so that all of it has to stay.
    pub(crate) fn lent(&self) -> Option<Lent> {
        // Nobody borrows from a domain that has no catalog.
        let lock = self.domain.catalog().open_writable();
        let is_locked = |file| retry(|| locks::lock_byte_alone(file, self.lock_byte()).is_ok());
        lock.as_ref().is_none_or(is_locked).then_some(())?;
        let mut lent = Lent { has_borrowers: false, blocks: BlockSet::default(), _lock: lock };
        let end = self.file().path.metadata().map_or(0, |found| found.len()).div_ceil(BLOCK_BYTES);
        let folder = self.domain.borrowers(self.content);
        let is_absent =
            |why: io::Error| matches!(why.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
        let notes = match fs::read_dir(&folder.path) {
            Ok(notes) => notes.collect::<io::Result<Vec<_>>>().ok()?,
            Err(why) => return is_absent(why).then_some(lent),
        };
        for note in notes {
            let Some(borrower) = note.file_name().to_str().and_then(|it| self.parse_name(it))
            else {
                continue;
            };
            // A file that is there and cannot be opened may name anything.
            let open = |file: StatePath| match file.open_existing() {
                None if file.path.symlink_metadata().is_ok_and(|it| it.is_file()) => None,
                opened => Some(opened),
            };
            let map = open(borrower.domain.map(borrower.content))?.map(HostFile::new);
            open(borrower.domain.lenders(borrower.content))?;
            let lenders = borrower.lenders().into_iter().filter(|lender| lender.disk == *self);
            let slots = Vec::from_iter(lenders.map(|lender| lender.slot));
            if slots.is_empty() {
                let _ = fs::remove_file(note.path());
                continue;
            }
            lent.has_borrowers = true;
            for entry in map.iter().flat_map(|map| MapEntry::scan(map, 0)) {
                let (_, MapEntry { slot, block }) = entry.ok()?;
                let block = u64::from(block);
                if slots.contains(&slot) && block < end {
                    lent.blocks
                        .0
                        .entry(block / FANOUT)
                        .or_default()
                        .insert((block % FANOUT) as usize);
                }
            }
        }
        // It goes only if it is empty.
        let _ = fs::remove_dir(&folder.path);
        Some(lent)
    }

    /// `CONTENT.DOMAIN`.
    fn name(&self) -> String {
        format!("{}.{}", self.content, self.domain.name())
    }

    fn parse_name(&self, name: &str) -> Option<Self> {
        let (content, domain) = name.split_once('.')?;
        Some(Self { domain: self.domain.sibling(domain)?, content: content.parse().ok()? })
    }

    /// In the domain's catalog, of which no client has a descriptor.
    fn lock_byte(&self) -> i64 {
        (self.content.words()[0] >> 2) as i64
    }
}

fn retry(attempt: impl Fn() -> bool) -> bool {
    (0..LOCK_ATTEMPTS).any(|count| {
        std::thread::sleep(if count == 0 { Duration::ZERO } else { LOCK_RETRY });
        attempt()
    })
}
