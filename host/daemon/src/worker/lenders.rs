//! The lenders of one worker's disk file: which it may have, and their open files.
//!
//! A client reads borrowed blocks from the lender's own file, and so could read all of that. So the
//! disk borrows only what each of the worker's clients may read, and other blocks are copied.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, OnceLock};

use rekindle_disk::os::{HostFile, TimeoutStorage};
use rekindle_disk::repairer::{DiskId, Loan, Loans};
use rekindle_disk::space::{Account, Area};
use rekindle_disk::worker::{LenderFiles, Sharing};
use rekindle_disk::{MAP_SLOT, MappedDisk};
use rekindle_format::{Digest, ImageName};

use crate::admission::Release;
use crate::lock;
use crate::state::cache::Content;
use crate::state::loans::{Lender, StoredDisk};
use crate::state::{DomainState, StatePath, content_id, content_of, known_disks};

/// Of the image's stored releases, so many are looked at, the newest first.
const MAX_RELEASES: usize = 64;

pub(super) struct Lenders {
    own: StoredDisk,
    public: Vec<DomainState>,
    image: ImageName,
    parent: Option<Digest>,
    /// The contents of the image's releases.
    same_image: OnceLock<BTreeSet<Digest>>,
    /// `None` for a worker that writes no disk.
    writer: Option<(Arc<MappedDisk>, Arc<Account>)>,
    open: Mutex<Open>,
}

struct Open {
    sharing: Sharing,
    files: LenderFiles,
    ids: BTreeMap<u32, DiskId>,
}

impl Lenders {
    pub(super) fn new(release: &Release, writer: Option<(Arc<MappedDisk>, Arc<Account>)>) -> Self {
        let open = Open { sharing: Sharing::Domain, files: Arc::default(), ids: BTreeMap::new() };
        Self {
            own: StoredDisk { domain: release.state.clone(), content: content_id(&release.disk) },
            public: release.public.clone(),
            image: release.manifest.name.clone(),
            parent: release.disk.parent.as_ref().map(content_of),
            same_image: OnceLock::new(),
            writer,
            open: Mutex::new(open),
        }
    }

    pub(super) fn files(&self) -> LenderFiles {
        lock(&self.open).files.clone()
    }

    /// Also takes up the lenders that other workers have added.
    pub(super) fn restrict(&self, sharing: Sharing) {
        let open = &mut *lock(&self.open);
        open.sharing = open.sharing.min(sharing);
        for lender in self.own.lenders() {
            if !self.may_read(open.sharing, &lender.disk, lender.image.as_ref()) {
                self.set(open, lender.slot, None);
            } else if self.open_lender(open, &lender).is_some() && self.writer.is_some() {
                // In case the note was lost.
                let _ = lender.disk.note_borrower(&self.own);
            }
        }
        self.open_map(open, false);
    }

    /// `image` is one that it is on record as a release of.
    fn may_read(&self, sharing: Sharing, lender: &StoredDisk, image: Option<&ImageName>) -> bool {
        match sharing {
            Sharing::Nothing => false,
            // The list of lenders is stored state, and may name any.
            _ if lender.domain.name() != self.own.domain.name() => !lender.domain.has_decrypted(),
            Sharing::OwnName => image == Some(&self.image) || self.is_of_same_image(lender),
            Sharing::Domain => true,
        }
    }

    fn is_of_same_image(&self, lender: &StoredDisk) -> bool {
        let domain = &self.own.domain;
        let contents = self.same_image.get_or_init(|| {
            let versions = domain.versions(&self.image).into_iter().rev().take(MAX_RELEASES);
            let releases = versions.filter_map(|version| domain.release(&self.image, version));
            releases.flat_map(|manifest| Vec::from_iter(Content::ids_of(&manifest))).collect()
        });
        lender.domain.name() == domain.name() && contents.contains(&lender.content)
    }

    fn open_lender(&self, open: &mut Open, lender: &Lender) -> Option<()> {
        let file = lender.disk.file();
        if !is_open(open, lender.slot, &file) {
            self.set(open, lender.slot, Some(Arc::new(HostFile::new(file.open_existing()?))));
            open.ids.insert(lender.slot, known_disks::id_of(&file.path));
        }
        Some(())
    }

    fn open_map(&self, open: &mut Open, creates: bool) -> Option<()> {
        let map = self.own.domain.map(self.own.content);
        if !is_open(open, MAP_SLOT, &map) {
            let file = match self.writer {
                Some(_) if creates || map.path.exists() => map.open().ok()?,
                _ => Arc::new(HostFile::new(map.open_existing()?)),
            };
            self.set(open, MAP_SLOT, Some(file));
        }
        Some(())
    }

    fn set(&self, open: &mut Open, slot: u32, file: Option<Arc<HostFile>>) {
        if let Some((disk, account)) = &self.writer {
            let wrap = |file: Arc<HostFile>| match slot {
                MAP_SLOT => account.meter(file, Area::Cache),
                _ => TimeoutStorage::wrap(file),
            };
            disk.set(slot, file.clone().map(wrap));
        }
        let mut files = (*open.files).clone();
        match file {
            Some(file) => files.insert(slot, file),
            None => files.remove(&slot),
        };
        open.files = Arc::new(files);
    }
}

impl Loans for Lenders {
    fn borrow_from(&self, id: DiskId, has_many: bool) -> Option<Loan> {
        let disk = known_disks::find_stored(&self.own.domain, &self.public, id)?;
        let open = &mut *lock(&self.open);
        let listed = || self.own.lenders().into_iter().find(|lender| lender.disk == disk);
        let known = listed();
        let image = known.as_ref().and_then(|lender| lender.image.as_ref());
        self.may_read(open.sharing, &disk, image).then_some(())?;
        let guard = disk.hold()?;
        let lender = known.or_else(|| {
            let image = self.is_of_same_image(&disk).then_some(&self.image);
            (has_many || image.is_some() || self.parent == Some(disk.content)).then_some(())?;
            self.own.add_lender(&disk, image).ok().and_then(|()| listed())
        })?;
        disk.note_borrower(&self.own).ok()?;
        self.open_lender(open, &lender)?;
        self.open_map(open, true)?;
        Some(Loan { slot: lender.slot, guard: Box::new(guard) })
    }

    fn lender(&self, slot: u32) -> Option<DiskId> {
        lock(&self.open).ids.get(&slot).copied()
    }
}

/// Whether `slot` has the file that is at this path now.
fn is_open(open: &Open, slot: u32, file: &StatePath) -> bool {
    let held = open.files.get(&slot).and_then(|held| held.file().metadata().ok());
    held.zip(file.path.metadata().ok()).is_some_and(|(held, named)| held.ino() == named.ino())
}
