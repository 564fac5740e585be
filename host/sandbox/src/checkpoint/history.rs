//! Finds the release in a repository that a VM's next checkpoint can build on.

use std::fs::{self, File, TryLockError};

use rekindle_build::{BaseRelease, PublishOptions, PublishReport};
use rekindle_disk::overlay::Binding;
use rekindle_disk::protocol::Refusal;
use rekindle_format::snapshot::MEMORY_STREAM;
use rekindle_format::{Base, Digest, Manifest};
use rekindle_repo::Repository;
use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::provenance::Provenance;

const LAST: &str = "checkpoint.json";

#[derive(Serialize, Deserialize)]
struct Last {
    /// What the monitor calls that instant.
    capture: Digest,
    release: Base,
    /// What an encrypted one hides, so that the next needs no identity. The VM's folder is private,
    /// and this goes when the VM ends. Its digest keeps a damaged key from being handed down.
    hidden: Option<(String, Digest)>,
}

/// A release, and the name of its stream that is the VM's drive.
pub type Ground = (BaseRelease, String);

/// One process at a time has it.
pub struct History<'a> {
    folder: &'a Folder,
    options: &'a PublishOptions,
    repository: Repository,
    _lock: File,
}

impl<'a> History<'a> {
    pub fn lock(folder: &'a Folder, options: &'a PublishOptions) -> Result<Self, Refusal> {
        let repository =
            Repository::new(&options.repo, &options.access).map_err(Refusal::failed)?;
        let lock = File::open(folder.path(".")).map_err(Refusal::failed)?;
        lock.try_lock().map_err(|why| match why {
            TryLockError::WouldBlock => Refusal::failed("another checkpoint of it is under way"),
            TryLockError::Error(why) => Refusal::failed(why),
        })?;
        Ok(Self { folder, options, repository, _lock: lock })
    }

    /// The VM's last checkpoint, or else the one that it was resumed from, and its capture.
    pub fn last(&self, vm: &Provenance) -> Result<Option<(Digest, Ground)>, Refusal> {
        let own = fs::read(self.folder.path(LAST)).ok();
        let own = own.and_then(|json| serde_json::from_slice::<Last>(&json).ok());
        let last = match (own, &vm.resumed_from) {
            // Whoever may read a release may read its base's packs, so names never share unasked.
            (Some(own), _) if own.release.name != self.options.name => return Ok(None),
            (Some(own), _) => own,
            (None, Some(it)) => {
                let release =
                    Base { name: it.name.clone(), version: it.version, release: it.release };
                Last { capture: it.root_hash, release, hidden: None }
            }
            (None, None) => return Ok(None),
        };
        let hidden = last.hidden.filter(|(text, digest)| Digest::of(text.as_bytes()) == *digest);
        let found = self.find(&last.release, hidden.as_ref().map(|(text, _)| text.as_str()))?;
        Ok(found.and_then(|base| {
            base.manifest().streams.get(MEMORY_STREAM)?;
            let stream = base.manifest().disks().next()?.0.clone();
            Some((last.capture, (base, stream)))
        }))
    }

    /// The release that the VM's drive lies on.
    pub fn image(&self, binding: &Binding) -> Result<Option<Ground>, Refusal> {
        let Some(release) = binding.release else { return Ok(None) };
        let wanted = Base { name: binding.name.clone(), version: binding.version, release };
        Ok(self.find(&wanted, None)?.and_then(|base| {
            let stream = base.manifest().disks().find(|(_, it)| it.root_hash == binding.root_hash);
            let stream = stream?.0.clone();
            Some((base, stream))
        }))
    }

    /// If that fails, the next checkpoint builds on the one before.
    pub fn remember(&self, capture: Digest, report: &PublishReport) {
        let reveal = |hidden: &[u8]| Ok(String::from_utf8_lossy(hidden).into_owned());
        let hidden = report.encrypted.then(|| report.manifest.seal(reveal).ok()?.sealed).flatten();
        let hidden = hidden.map(|text| (text.clone(), Digest::of(text.as_bytes())));
        let release =
            Base { name: report.name.clone(), version: report.version, release: report.release };
        let new = self.folder.path("checkpoint.new");
        let json = serde_json::to_vec(&Last { capture, release, hidden }).map_err(Into::into);
        let _ = (json.and_then(|json| fs::write(&new, json)))
            .and_then(|()| fs::rename(new, self.folder.path(LAST)));
    }

    fn find(&self, wanted: &Base, hidden: Option<&str>) -> Result<Option<BaseRelease>, Refusal> {
        let found = self.repository.release(&wanted.name, wanted.version);
        let found = found.map_err(Refusal::failed)?.filter(|(it, _)| it.id() == wanted.release);
        let Some((_, manifest)) = found else { return Ok(None) };
        let whole = match hidden {
            Some(hidden) => manifest.unseal(hidden.as_bytes()).ok(),
            None => self.options.identities.unseal(&manifest).ok(),
        };
        // Those who could not read the name's earlier checkpoints get none of their packs, and
        // whoever begins to encrypt it expects to be rid of the plain ones.
        let has_same_readers = |whole: &Manifest| {
            let could_read =
                |it: String| whole.secrets.iter().any(|old| old.recipients.contains(&it));
            self.options.recipients.iter().map(ToString::to_string).all(could_read)
        };
        let whole = whole.filter(|it| wanted.name != self.options.name || has_same_readers(it));
        Ok(whole.map(|whole| BaseRelease::made_on(wanted.release, whole)))
    }
}
