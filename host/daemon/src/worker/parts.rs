//! Opens the files that a worker's [`Repairer`](rekindle_disk::repairer::Repairer) works on.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rekindle_crypto::FrameKeys;
use rekindle_disk::congestion::Budget;
use rekindle_disk::os::TimeoutStorage;
use rekindle_disk::protocol::Checkpoint;
use rekindle_disk::repairer::{FrameCipher, Journal, RepairerParts};
use rekindle_disk::space::{Account, Area, Item};
use rekindle_disk::{MappedDisk, SharedStorage};
use rekindle_format::{Digest, Location, Stream};

use super::lenders::Lenders;
use super::relatives;
use crate::admission::{OriginClient, Release};
use crate::disk_file::DiskFile;
use crate::state::cache::{Content, Displaced};
use crate::state::journal::FileJournal;
use crate::state::{DomainState, State, StatePath, content_id, known_disks};

pub(super) type ContentFile = fn(&DomainState, Digest) -> StatePath;

/// For a worker that writes no disk.
struct NoJournal;

impl Journal for NoJournal {
    fn recall(&mut self) -> Checkpoint {
        Checkpoint::default()
    }

    fn record(&mut self, _: Checkpoint) -> io::Result<()> {
        Ok(())
    }
}

struct Cipher(FrameKeys);

impl FrameCipher for Cipher {
    fn is_encrypted(&self, location: Location) -> bool {
        self.0.is_encrypted(location)
    }

    fn open(&self, location: Location, frame: &[u8]) -> Option<Vec<u8>> {
        self.0.open(location, frame)
    }
}

pub(super) struct Opened {
    pub(super) parts: RepairerParts,
    /// The files of the state folder that could not be made.
    pub(super) missing: Vec<ContentFile>,
    pub(super) lenders: Arc<Lenders>,
    pub(super) tree: SharedStorage,
}

pub(super) fn open(
    release: &Release,
    origins: &[OriginClient],
    disk: Option<&DiskFile>,
    host: &State,
    budget: Budget,
    waker: Waker,
) -> io::Result<Opened> {
    let Release { manifest, disk: stream, state, public, .. } = release;
    let content = content_id(stream);
    let tree = state.tree(content).open()?;
    let index = state.index(&stream.tree_id()).open()?;
    let mut missing = Vec::<ContentFile>::new();
    if !tree.is_writable() {
        missing.push(DomainState::tree);
    }
    if disk.is_some_and(|disk| disk.is_managed && !disk.file.is_writable()) {
        missing.push(DomainState::disk);
    }

    let displaced = disk.map(|disk| Displaced::new(state, known_disks::id_of(&disk.path), false));
    let mut own = Vec::from_iter(displaced.map(|it| Box::new(it) as Box<dyn Item>));
    own.push(Box::new(Content::new(state, content)));
    let account = Account::new(Instant::now(), host.cache.clone(), own);
    let mapped =
        disk.map(|disk| MappedDisk::new(TimeoutStorage::wrap(meter(disk, &account, host))));
    let lenders = Arc::new(Lenders::new(release, mapped.clone().map(|it| (it, account.clone()))));
    let (store, journal): (_, Box<dyn Journal>) = match disk.zip(mapped) {
        Some((disk, mapped)) => {
            let files = [disk.file.clone(), tree.clone(), index.clone()];
            let journal = FileJournal::open(state, stream, &disk.path, files);
            let mut store = known_disks::join(state, public, &disk.path, mapped.clone(), &account)?;
            if disk.is_managed && disk.file.is_writable() {
                store = store.borrowing(mapped, lenders.clone());
            }
            (store, Box::new(journal))
        }
        None => (known_disks::none(state)?, Box::new(NoJournal)),
    };
    let parts = RepairerParts {
        // Without a disk, a boot profile's blocks would have nowhere to go.
        stream: Stream { profile: stream.profile.filter(|_| disk.is_some()), ..stream.clone() },
        packs: manifest.packs.clone(),
        origins: origins.iter().map(|it| (it.origin.to_string(), it.link.clone())).collect(),
        budget,
        waker,
        tree: account.meter(tree.clone(), Area::Cache),
        index: account.meter(index, Area::Cache),
        relatives: Some(relatives::of(release)),
        cipher: manifest.secrets.as_ref().map(|_| Box::new(Cipher(FrameKeys::of(manifest))) as _),
        store,
        journal,
        account: Some(account),
        seed: fastrand::u64(..),
    };
    Ok(Opened { parts, missing, lenders, tree })
}

fn meter(disk: &DiskFile, account: &Arc<Account>, host: &State) -> SharedStorage {
    let file = disk.file.clone();
    if !file.is_writable() || file.is_device() {
        file
    } else if disk.is_managed {
        account.meter(file, Area::Cache)
    } else if host.shares_volume(file.file()) {
        account.meter(file, Area::Beside)
    } else {
        file
    }
}
