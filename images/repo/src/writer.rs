//! Changes one image of a repository, under its lock.
//!
//! Add the packs, then the release, then the channel, and remove them in the other order: then
//! nothing that a reader can find is incomplete. A release is created only where there is none, and
//! a channel is replaced only if it is still the one that was read, whatever became of the lock.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use rekindle_format::{
    Channel, ChannelName, Digest, FormatError, ImageName, Manifest, Pack, Signed, layout,
};

use crate::error::{RepositoryError, Result};
use crate::store::{Lock, LockWait};
use crate::{PackWriter, Repository, StagedPack, Tombstone};

/// For a writer that is at work. One that is dead or stopped is found out far sooner.
const LOCK_WAIT: Duration = Duration::from_secs(3600);
/// Two writers that each build on the other's image would otherwise wait for ever.
const BASE_WAIT: Duration = Duration::from_secs(600);

pub struct ImageWriter {
    repository: Repository,
    name: ImageName,
    lock: Box<dyn Lock>,
}

impl Repository {
    /// Takes the right to change `name`. If another writer has it, calls `waiting`, and waits.
    pub fn lock(&self, name: &ImageName, waiting: impl FnOnce()) -> Result<ImageWriter> {
        ImageWriter::new(self, name, LOCK_WAIT, waiting)
    }
}

impl ImageWriter {
    fn new(
        repository: &Repository,
        name: &ImageName,
        limit: Duration,
        waiting: impl FnOnce(),
    ) -> Result<Self> {
        let lock = repository.store.lock(name, &mut LockWait::new(name, limit, waiting))?;
        Ok(Self { repository: repository.clone(), name: name.clone(), lock })
    }

    /// See [`Repository::release`].
    pub fn release(&self, version: u64) -> Result<Option<(Signed<Manifest>, Manifest)>> {
        self.repository.release(&self.name, version)
    }

    pub fn channel(&self, channel: &ChannelName) -> Result<Option<(Signed<Channel>, Channel)>> {
        self.repository.channel(&self.name, channel)
    }

    /// A folder with room for large working files. Give them no name, so that no crash leaves one.
    /// For what `is_secret` it is not the repository's own, which may be another machine's.
    pub fn scratch(&self, is_secret: bool) -> PathBuf {
        if is_secret { crate::os::scratch_folder() } else { self.lock.scratch().to_owned() }
    }

    pub fn start_pack(&self) -> Result<PackWriter> {
        self.lock.start_pack()
    }

    /// Leaves an equal pack untouched.
    pub fn add_pack(&self, staged: StagedPack) -> Result<()> {
        self.repository.store.put_pack(&layout::pack(&self.name, &staged.pack().sha256), staged)
    }

    /// Makes a pack that a release of `lender` lists available to this image's releases.
    pub fn share_pack(&self, lender: &ImageName, pack: &Pack) -> Result<()> {
        let repository = &self.repository;
        if !repository.store.collects_packs() || repository.has_pack(&self.name, pack)? {
            return Ok(());
        }
        let path = repository.pack_path(&self.name, pack);
        repository.store.mount_pack(&path, &repository.pack_path(lender, pack))?;
        if repository.has_pack(&self.name, pack)? {
            return Ok(());
        }
        repository.store.put_pack(&path, self.copy_pack(repository, lender, pack, |_| ())?)
    }

    /// A checked copy of a pack that a release of `name` lists. `progress` gets the bytes so far.
    pub(crate) fn copy_pack(
        &self,
        from: &Repository,
        name: &ImageName,
        pack: &Pack,
        mut progress: impl FnMut(u64),
    ) -> Result<StagedPack> {
        let path = from.pack_path(name, pack);
        if from.store.size(&path)?.is_none() {
            return Err(from.missing(path));
        }
        let mut copy = self.start_pack()?;
        from.read_pack(name, pack, copy.size(), |piece| {
            progress(copy.size());
            copy.append(piece)
        })?;
        let copy = copy.finish()?;
        if copy.pack() != Pack::new(pack.sha256, pack.size) {
            let cause = FormatError::malformed("pack", "it does not match its name");
            return Err(from.damaged(&path, cause));
        }
        Ok(copy)
    }

    /// All zeros if nothing has been deleted.
    pub fn tombstone(&self) -> Result<Tombstone> {
        Ok(self.repository.tombstone(&self.name)?.unwrap_or_default())
    }

    pub(crate) fn add_to_tombstone(&self, more: Tombstone) -> Result<()> {
        self.write(&layout::tombstone(&self.name), &self.tombstone()?.merge(more).encode())
    }

    /// Makes sure that no other release than the one with this id is ever written as `version`.
    /// False if a writer that lost its lock may still do so, which only a registry would let it.
    pub fn reserve(&self, version: u64, release: Digest) -> Result<bool> {
        self.lock.reserve(version, release)
    }

    /// Fails if the version is another release's, or if what it needs of other images is not there.
    pub fn add_release(&self, (signed, manifest): (&Signed<Manifest>, &Manifest)) -> Result<()> {
        let _others = self.hold_others(manifest)?;
        let name = self.name.clone();
        let version = manifest.version;
        let path = layout::release(&name, version);
        match self.swap(&path, None, signed.as_bytes(), &manifest.packs.0)? {
            true => Ok(()),
            false => Err(RepositoryError::VersionTaken { name, version }),
        }
    }

    /// Replaces a release's file by one that differs only in its signatures.
    pub fn set_signatures(
        &self,
        old: &Signed<Manifest>,
        (signed, manifest): (&Signed<Manifest>, &Manifest),
    ) -> Result<()> {
        assert_eq!(old.id(), signed.id(), "a version stands for one manifest for ever");
        let path = layout::release(&self.name, manifest.version);
        self.replace(&path, Some(old.as_bytes()), signed.as_bytes(), &manifest.packs.0)
    }

    /// `old` is the channel as [`ImageWriter::channel`] gave it.
    pub fn set_channel(
        &self,
        old: Option<&(Signed<Channel>, Channel)>,
        (signed, new): (&Signed<Channel>, &Channel),
    ) -> Result<()> {
        // First, so that no crash leaves a release just out of use beside an old date.
        if let Some((_, old)) = old.filter(|(_, old)| old.version != new.version) {
            self.retire(old.version, crate::os::now())?;
        }
        let old = old.map(|(signed, _)| signed.as_bytes());
        self.replace(&layout::channel(&self.name, &new.channel), old, signed.as_bytes(), &[])
    }

    /// Keeps a release from being pruned, or stops doing so. Returns whether that was a change.
    pub fn set_pinned(&self, version: u64, pinned: bool) -> Result<bool> {
        let path = layout::pin(&self.name, version);
        let was_pinned = self.repository.store.read(&path)?.is_some();
        if was_pinned && !pinned {
            self.retire(version, crate::os::now())?;
            self.delete(&path)?;
        } else if self.release(version)?.is_none() {
            return Err(self.repository.missing(format!("{}:{version}", self.name)));
        } else if pinned && !was_pinned {
            self.replace(&path, None, layout::PIN.as_bytes(), &[])?;
        }
        Ok(was_pinned != pinned)
    }

    /// Notes that a release was in use until `time`.
    pub(crate) fn retire(&self, version: u64, time: u64) -> Result<()> {
        let note = format!("{}{time}\n", layout::RETIREMENT_HEADER);
        self.write(&layout::retirement(&self.name, version), &note)
    }

    /// Replaces a signed file that is damaged. `packs` are those that `new` names.
    pub(crate) fn mend(&self, path: &str, new: &[u8], packs: &[Pack]) -> Result<()> {
        self.replace(path, self.repository.store.read(path)?.as_deref(), new, packs)
    }

    pub(crate) fn delete(&self, path: &str) -> Result<()> {
        self.lock.confirm()?;
        self.repository.store.delete(path)
    }

    /// For an image that holds nothing.
    pub(crate) fn remove_lock(self) {
        self.lock.remove();
    }

    /// Keeps a prune of the other images that `manifest` relies on away until the release exists,
    /// and tells it where to look from then on.
    fn hold_others(&self, manifest: &Manifest) -> Result<Vec<Self>> {
        let repository = &self.repository;
        let holders = manifest.packs.0.iter().map(|pack| repository.holder(&self.name, pack));
        let mut names = BTreeSet::from_iter(holders.chain(manifest.base.iter().map(|it| &it.name)));
        names.remove(&self.name);
        let lock = |name| Self::new(repository, name, BASE_WAIT, || {});
        let others = names.into_iter().map(lock).collect::<Result<Vec<_>>>()?;
        if let Some(base) = &manifest.base {
            let found = repository.release(&base.name, base.version)?;
            if found.is_none_or(|(signed, _)| signed.id() != base.release) {
                return Err(repository.missing(format!("{base}, the base of this release")));
            }
        }
        for other in &others {
            other.write(&layout::dependent(&other.name, &self.name), layout::DEPENDENT)?;
        }
        for pack in manifest.packs.0.iter().filter(|pack| pack.image.is_some()) {
            if !repository.has_pack(&self.name, pack)? {
                return Err(RepositoryError::PackGone(repository.pack_path(&self.name, pack)));
            }
        }
        // A lease may have run out during the wait for the next.
        others.iter().try_for_each(|other| other.lock.confirm()).map(|()| others)
    }

    fn write(&self, path: &str, text: &str) -> Result<()> {
        match self.repository.store.read(path)? {
            Some(old) if old == text.as_bytes() => Ok(()),
            old => self.replace(path, old.as_deref(), text.as_bytes(), &[]),
        }
    }

    fn replace(&self, path: &str, old: Option<&[u8]>, new: &[u8], packs: &[Pack]) -> Result<()> {
        let swapped = self.swap(path, old, new, packs)?;
        swapped.then_some(()).ok_or_else(|| RepositoryError::Overtaken(self.name.clone()))
    }

    fn swap(&self, path: &str, old: Option<&[u8]>, new: &[u8], packs: &[Pack]) -> Result<bool> {
        self.lock.confirm()?;
        let swapped = self.repository.store.swap(path, old, new, packs)?;
        // A writer that lost the lock meanwhile may have crossed another's change.
        self.lock.confirm().map(|()| swapped)
    }
}
