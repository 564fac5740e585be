//! Chooses the release that a new one shares packs with, and which of its packs are worth it.
//!
//! The new release vouches for all that it shares. So its base must be signed by a key that the
//! publisher trusts, and each frame of the base's tree is checked as it is read.

use std::collections::{BTreeMap, HashMap, HashSet};

use rekindle_crypto::KeyError;
use rekindle_format::{
    Base, Digest, ImageName, Location, Manifest, Pack, Parent, ParentRelease, Selector, Signed,
};
use rekindle_repo::{ImageWriter, Repository, RepositoryError};

use crate::pack::Packed;
use crate::source::Frames;
use crate::{BaseChoice, BuildError, PublishOptions, Signer};

/// A release keeps no more small packs of earlier ones than this, and no more of any size than that.
const MAX_SMALL_PACKS: usize = 64;
const MAX_PACKS: usize = 512;
const SMALL_PACK: u64 = 16 << 20;
/// A pack with less dead weight is not worth storing its live frames again.
const TOLERATED_DEAD_BYTES: u64 = 1 << 20;

pub struct BaseRelease {
    id: Digest,
    /// Unsealed.
    pub(super) manifest: Manifest,
    is_named: bool,
}

impl BaseRelease {
    /// The release that a VM ran on, which is believed because its `id` is the one that a host admitted.
    pub fn made_on(id: Digest, manifest: Manifest) -> Self {
        Self { id, manifest, is_named: true }
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub(super) fn is_trusted(
        signed: &Signed<Manifest>,
        options: &PublishOptions,
        key: &Signer,
    ) -> bool {
        signed.signers().iter().any(|it| *it == key.public() || options.trust.contains(it))
    }

    /// `last` is the release before the new one. Only a base that was named has to be usable.
    pub(super) fn choose(
        options: &PublishOptions,
        key: &Signer,
        repository: &Repository,
        last: Option<&(Signed<Manifest>, Manifest)>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Self>, BuildError> {
        let (signed, manifest) = match (&options.base, last) {
            (BaseChoice::Named(name, selector), _) => find(repository, name, selector.as_ref())?,
            (BaseChoice::Last, Some(last)) => last.clone(),
            _ => return Ok(None),
        };
        let is_named = matches!(options.base, BaseChoice::Named(..));
        let base = format!("{}:{}", manifest.name, manifest.version);
        let is_encrypting = !options.recipients.is_empty();
        match (Self::is_trusted(&signed, options, key), manifest.sealed.is_some()) {
            (false, _) if is_named => return Err(BuildError::UntrustedBase(base)),
            (_, true) if is_named && !is_encrypting => {
                let why = "it is encrypted, so what shares its packs must be too; add --encrypt-to";
                return Err(BuildError::Base { base, why: why.to_owned() });
            }
            // Whoever begins to encrypt a name expects to be rid of the plain packs with the old releases.
            (trusted, sealed) if !is_named && (!trusted || sealed != is_encrypting) => {
                return Ok(None);
            }
            _ => {}
        }
        match options.identities.unseal(&manifest) {
            Ok(manifest) => Ok(Some(Self { id: signed.id(), manifest, is_named })),
            Err(KeyError::NoKey) if !is_named => {
                warnings
                    .push(format!("nothing is shared with {base}; add --decrypt-with for that"));
                Ok(None)
            }
            Err(cause) => Err(BuildError::Key { release: base, cause }),
        }
    }

    /// The trees of its streams of these names, with only the frames that may be shared.
    pub(super) fn parents<'a>(
        &self,
        repository: &Repository,
        streams: impl Iterator<Item = &'a String>,
        data_bytes: u64,
        warnings: &mut Vec<String>,
    ) -> Result<BTreeMap<String, Parent>, BuildError> {
        let Manifest { name, version, packs, .. } = &self.manifest;
        let mut parents = BTreeMap::new();
        // Addresses are never used again, and have run out.
        if packs.end() + 2 * data_bytes >= Location::LIMIT - (Location::LIMIT >> 4) {
            return Ok(parents);
        }
        let base = format!("{name}:{version}");
        let stored = Frames::new(repository, &self.manifest);
        for (stream, found) in streams.filter_map(|it| self.manifest.streams.get_key_value(it)) {
            match Parent::load(found, |frames| stored.read(frames)) {
                Ok(parent) => drop(parents.insert(stream.clone(), parent)),
                Err(why) if self.is_named => {
                    return Err(BuildError::Base { base, why: why.to_string() });
                }
                Err(why) => warnings.push(format!("the {stream} of {base} is not shared: {why}")),
            }
        }
        let mut live = HashMap::<_, u64>::new();
        for location in parents.values().flat_map(Parent::frames) {
            if let Some((pack, _)) = packs.find(location) {
                *live.entry(pack).or_default() += u64::from(location.length);
            }
        }
        let mut usable = HashSet::new();
        for pack in worth_keeping(&packs.0, &live) {
            if repository.has_sound_pack(name, pack)? {
                usable.insert(pack.sha256);
            } else {
                let pack = pack.sha256;
                warnings.push(format!("{base} has lost its pack {pack:.12}, which is not shared"));
            }
        }
        let is_usable = |location| packs.find(location).is_some_and(|it| usable.contains(&it.0));
        parents.values_mut().for_each(|parent| parent.retain(is_usable));
        Ok(parents)
    }

    /// Lists the packs that `packed` shares in `new`, which has none yet, with their keys.
    pub(super) fn hand_down(&self, packed: &Packed, new: &mut Manifest) {
        let Manifest { name, version, packs, secrets, .. } = &self.manifest;
        for (pack, covers) in packs.placed().filter(|(it, _)| packed.shared.contains(&it.sha256)) {
            let image = Some(pack.owner(name).clone()).filter(|owner| *owner != new.name);
            new.packs.push(Pack { image, ..pack.clone() }, covers.start);
            if let (Some(old), Some(new)) = (secrets, &mut new.secrets) {
                new.keys.extend(old.keys.get_key_value(&pack.sha256));
            }
        }
        new.parent = (!new.packs.0.is_empty()).then(|| ParentRelease {
            release: Base { name: name.clone(), version: *version, release: self.id },
            packs: new.packs.0.len(),
            shared_bytes: packed.shared_bytes,
        });
    }

    /// A warning if `new` hands keys of this release to someone who did not have them.
    pub fn exposure(&self, new: &Manifest) -> Option<String> {
        let Manifest { name, version, secrets, .. } = &self.manifest;
        let (old, new) = secrets.as_ref().zip(new.secrets.as_ref())?;
        let shares_keys = new.keys.keys().any(|pack| old.keys.contains_key(pack));
        let has_more = new.recipients.iter().any(|it| !old.recipients.contains(it));
        (shares_keys && has_more).then(|| {
            format!(
                "a new recipient can also read what {name}:{version} and earlier releases left in \
                 the packs that this one shares; --no-base shares none"
            )
        })
    }

    /// Lets the releases of `writer`'s image reach the packs that `packed` shares.
    pub(super) fn share_packs(
        &self,
        packed: &Packed,
        writer: &ImageWriter,
    ) -> Result<(), RepositoryError> {
        let mut shared =
            self.manifest.packs.0.iter().filter(|it| packed.shared.contains(&it.sha256));
        shared.try_for_each(|pack| writer.share_pack(&self.manifest.name, pack))
    }
}

/// Without a `selector`, the newest.
fn find(
    repository: &Repository,
    name: &ImageName,
    selector: Option<&Selector>,
) -> Result<(Signed<Manifest>, Manifest), BuildError> {
    let version = match selector {
        None => repository.versions(name)?.pop(),
        Some(Selector::Version(version)) => Some(*version),
        Some(Selector::Channel(channel)) => {
            repository.channel(name, channel)?.map(|it| it.1.version)
        }
    };
    let found = version.map(|version| repository.release(name, version)).transpose()?;
    found.flatten().ok_or_else(|| BuildError::Base {
        base: selector.map_or(name.to_string(), |selector| format!("{name}:{selector}")),
        why: format!("{repository} has no such release; mirror it there first"),
    })
}

/// Leaves out the packs that are mostly dead, and then those with the least in them while there are
/// too many. So history costs a bounded share of the repository, and a bounded manifest.
fn worth_keeping<'a>(packs: &'a [Pack], live: &HashMap<Digest, u64>) -> Vec<&'a Pack> {
    let live = |pack: &Pack| live.get(&pack.sha256).copied().unwrap_or(0);
    let mut kept = Vec::from_iter(packs.iter().filter(|pack| {
        let dead = pack.size.saturating_sub(live(pack));
        live(pack) > 0 && dead <= live(pack).max(TOLERATED_DEAD_BYTES)
    }));
    kept.sort_by_key(|pack| std::cmp::Reverse(live(pack)));
    let large = kept.partition_point(|pack| live(pack) >= SMALL_PACK);
    kept.truncate(MAX_PACKS.min(large + MAX_SMALL_PACKS));
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a size, and how much of that is live.
    fn kept(sizes: &[(u64, u64)]) -> Vec<u64> {
        let digest = |at: usize| Digest::of(&at.to_le_bytes());
        let packs =
            Vec::from_iter(sizes.iter().enumerate().map(|(at, it)| Pack::new(digest(at), it.0)));
        let live = sizes.iter().enumerate().map(|(at, it)| (digest(at), it.1)).collect();
        worth_keeping(&packs, &live).iter().map(|pack| pack.size).collect()
    }

    #[test]
    fn packs_that_are_mostly_dead_or_too_many_are_let_go() {
        let mib = 1 << 20;
        let sizes = [(64 * mib, 33 * mib), (63 * mib, 31 * mib), (mib, 1), (100, 0)];
        assert_eq!(kept(&sizes), [64 * mib, mib]);
        let many = Vec::from_iter((1..=100).chain([SMALL_PACK; 70]).map(|size| (size, size)));
        assert_eq!(
            kept(&many)[69..],
            Vec::from_iter([SMALL_PACK].into_iter().chain((37..=100).rev()))
        );
        assert_eq!(kept(&[(SMALL_PACK, SMALL_PACK); 600]).len(), MAX_PACKS);
    }
}
