//! The disk files of a trust domain, by the numbers under which its catalog knows them.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_disk::SharedStorage;
use rekindle_disk::os::{HostFile, TimeoutStorage};
use rekindle_disk::repairer::{BlockStore, DiskId, LocalDisk, OtherDisks};
use rekindle_disk::space::{Account, Area};
use rekindle_format::{Digest, MAX_STREAM_SIZE};

use super::loans::StoredDisk;
use crate::state::DomainState;

/// Two paths with one number only miss each other's blocks.
pub(crate) fn id_of(path: &Path) -> DiskId {
    Digest::of(path.as_os_str().as_bytes()).words()[0] as DiskId
}

/// Enters `disk` among the domain's disks, and returns its view of them and of the `public` domains'.
pub(crate) fn join(
    state: &DomainState,
    public: &[DomainState],
    path: &Path,
    disk: SharedStorage,
    account: &Arc<Account>,
) -> io::Result<BlockStore> {
    let id = id_of(path);
    let cache = state.disk_record(id, "cache").open()?;
    // It shows that the disk's files are in use.
    let _ = cache.file().try_lock_shared();
    // Without this entry others fetch its blocks again, no more.
    let _ = state.disk_record(id, "path").replace(path.as_os_str().as_bytes());
    let own = LocalDisk { disk, cache: account.meter(cache, Area::Cache) };
    let catalog = account.meter(state.catalog().open()?, Area::Cache);
    let catalogs = public.iter().filter_map(|domain| domain.catalog().open_existing());
    let catalogs = catalogs.map(|file| Arc::new(HostFile::new(file)) as _).collect();
    let others = Others { own: state.clone(), public: public.to_vec() };
    Ok(BlockStore::new(catalog, id, own, Arc::new(others)).with_public_catalogs(catalogs))
}

/// The disk file `id`, if it lies in the state folder under `own` or a `public` domain.
pub(crate) fn find_stored(
    own: &DomainState,
    public: &[DomainState],
    id: DiskId,
) -> Option<StoredDisk> {
    let public = public.iter().filter(|domain| !domain.has_decrypted());
    [own].into_iter().chain(public).find_map(|domain| {
        let path = path(domain, id)?;
        let content = path.file_prefix()?.to_str()?.parse().ok()?;
        Some(StoredDisk { domain: domain.clone(), content }).filter(|it| it.file().path == path)
    })
}

pub(crate) fn path(state: &DomainState, id: DiskId) -> Option<PathBuf> {
    state.disk_record(id, "path").read().map(|bytes| OsString::from_vec(bytes).into())
}

/// `None` if its disk file is gone. A device counts as large.
pub(crate) fn disk_size(state: &DomainState, id: DiskId) -> Option<u64> {
    let found = path(state, id)?.metadata().ok()?;
    Some(if found.is_file() { found.len() } else { MAX_STREAM_SIZE })
}

/// The view of one who writes no disk and needs no block.
pub(crate) fn none(state: &DomainState) -> io::Result<BlockStore> {
    let nothing = HostFile::read_only(None)?;
    let own = LocalDisk { disk: nothing.clone(), cache: nothing.clone() };
    Ok(BlockStore::new(
        nothing,
        0,
        own,
        Arc::new(Others { own: state.clone(), public: Vec::new() }),
    ))
}

struct Others {
    own: DomainState,
    public: Vec<DomainState>,
}

impl Others {
    /// A public domain lends only what lies in the state folder: a named file may hold anything.
    fn path(&self, id: DiskId) -> Option<PathBuf> {
        path(&self.own, id).or_else(|| Some(find_stored(&self.own, &self.public, id)?.file().path))
    }
}

impl OtherDisks for Others {
    fn exists(&self, id: DiskId) -> bool {
        self.path(id).is_some_and(|path| path.exists())
    }

    fn open(&self, id: DiskId) -> Option<LocalDisk> {
        let path = self.path(id)?;
        // The path is a hint, and merely opening some devices does something.
        let kind = path.metadata().ok()?.file_type();
        let disk = (kind.is_file() || kind.is_block_device())
            .then(|| File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok());
        Some(LocalDisk {
            disk: TimeoutStorage::wrap(HostFile::read_only(disk.flatten()).ok()?),
            cache: HostFile::read_only(self.own.disk_record(id, "cache").open_existing()).ok()?,
        })
    }
}
