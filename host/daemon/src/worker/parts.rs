//! Opens the files that a worker's [`Repairer`](rekindle_disk::repairer::Repairer) works on.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rekindle_disk::SharedStorage;
use rekindle_disk::congestion::Budget;
use rekindle_disk::protocol::Checkpoint;
use rekindle_disk::repairer::{Journal, RepairerParts};
use rekindle_disk::space::{Account, Area, Item};
use rekindle_format::{Digest, Stream};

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

/// Also returns the files of the state folder that could not be made.
pub(super) fn open(
    release: &Release,
    origins: &[OriginClient],
    disk: Option<&DiskFile>,
    host: &State,
    budget: Budget,
    waker: Waker,
) -> io::Result<(RepairerParts, Vec<ContentFile>)> {
    let Release { manifest, disk: stream, state, .. } = release;
    let content = content_id(stream);
    let tree = state.tree(content).open()?;
    let index = state.index(stream).open()?;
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
    let (store, journal): (_, Box<dyn Journal>) = match disk {
        Some(disk) => {
            let files = [disk.file.clone(), tree.clone(), index.clone()];
            let journal = FileJournal::open(state, stream, &disk.path, files);
            let metered = meter(disk, &account, host);
            (known_disks::join(state, &disk.path, metered, &account)?, Box::new(journal))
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
        tree: account.meter(tree, Area::Cache),
        index: account.meter(index, Area::Cache),
        store,
        journal,
        account: Some(account),
        seed: fastrand::u64(..),
    };
    Ok((parts, missing))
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
