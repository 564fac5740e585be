//! Decides which release a source becomes, and adds it to a repository.
//!
//! Versions and `min_version` only rise. Nothing is visible before every check has passed.
//! Repeating a publish finishes what a crash left undone, and otherwise changes nothing.

mod base;
mod contents;
mod derived;
mod input;
mod packing;
mod profile;
mod secrecy;
mod snapshot;

use std::collections::BTreeMap;

use rekindle_format::overlay::Binding;
use rekindle_format::{
    BOOT_STREAM, Base, Boot, Channel, ChannelName, Digest, FormatError, ImageName, MAX_VERSION,
    Manifest, Secrets, Signed, Stream,
};
use rekindle_repo::{ImageWriter, Repository, RepositoryError, Tombstone};
use serde::Serialize;

pub use self::base::BaseRelease;
pub use self::derived::Checkpoint;
use self::derived::Overlaid;
use self::input::Input;
pub use self::input::PATCH_MAGIC;
use self::packing::Packing;
use self::profile::Profiles;
pub use self::secrecy::check_source as check_secrecy;
use crate::channel::{has_expired, point};
use crate::pack::Packed;
use crate::signing::KeyFinder;
use crate::source::{ChangeDetector, Changes};
use crate::{BaseChoice, BuildError, Progress, PublishOptions, Signer};

/// How many versions in a row may turn out to be reserved by other writers.
const MAX_SKIPPED_VERSIONS: usize = 1000;

#[derive(Clone, Debug, Serialize)]
pub struct PublishReport {
    pub name: ImageName,
    pub version: u64,
    pub min_version: u64,
    pub expires: Option<u64>,
    pub channel: ChannelName,
    /// The id of the signed manifest.
    pub release: Digest,
    pub root_hash: Digest,
    /// Of the disk, in bytes.
    pub size: u64,
    /// Of all its packs.
    pub packed_bytes: u64,
    /// Of those that came with it.
    pub added_bytes: u64,
    /// The release whose packs it shares.
    pub base: Option<Base>,
    pub encrypted: bool,
    pub boot: Option<Boot>,
    /// False if the repository held this release, and the channel was left as it was.
    pub changed: bool,
    /// Lines for the user.
    pub warnings: Vec<String>,
    /// Unsealed.
    #[serde(skip)]
    pub manifest: Manifest,
}

type Release = (Signed<Manifest>, Manifest);

/// `progress` is called on this thread, about once for each MiB.
pub fn publish(
    options: &PublishOptions,
    key: &Signer,
    mut progress: impl FnMut(Progress),
) -> Result<PublishReport, BuildError> {
    let mut changes = ChangeDetector::default();
    let repository = Repository::new(&options.repo, &options.access)?;
    let published = Input::new(options, &repository, &mut changes)
        .and_then(|input| add(options, key, &repository, input, &mut changes, &mut progress));
    published.map_err(|error| match error {
        // A source that is being written looks damaged in all sorts of ways.
        BuildError::Source { .. } | BuildError::Boot(_) => changes.check().err().unwrap_or(error),
        other => other,
    })
}

/// Publishes the release that `binding` names, with `changes`. `options.source` is what errors call
/// them. By default it shares packs with that release.
pub fn publish_overlay(
    options: &PublishOptions,
    key: &Signer,
    binding: &Binding,
    changes: Changes,
    mut progress: impl FnMut(Progress),
) -> Result<PublishReport, BuildError> {
    check_secrecy(options, Some("an overlay"))?;
    let repository = Repository::new(&options.repo, &options.access)?;
    let overlaid = Overlaid::open(options, key, &repository, binding, changes)?;
    let input = Input::Overlay(overlaid.into(), options);
    add(options, key, &repository, input, &mut ChangeDetector::default(), &mut progress)
}

pub fn publish_checkpoint(
    options: &PublishOptions,
    key: &Signer,
    checkpoint: Checkpoint,
    mut progress: impl FnMut(Progress),
) -> Result<PublishReport, BuildError> {
    check_secrecy(options, Some("a checkpoint"))?;
    let options = &PublishOptions { base: BaseChoice::None, ..options.clone() };
    let repository = Repository::new(&options.repo, &options.access)?;
    let input = Input::Ready(checkpoint.open(options, &repository)?.into());
    add(options, key, &repository, input, &mut ChangeDetector::default(), &mut progress)
}

fn add(
    options: &PublishOptions,
    key: &Signer,
    repository: &Repository,
    source: Input,
    changes: &mut ChangeDetector,
    progress: &mut impl FnMut(Progress),
) -> Result<PublishReport, BuildError> {
    let name = &options.name;
    options.labels.check().map_err(|why| FormatError::malformed("label", why))?;
    let profiles = Profiles::read(&options.profiles)?;
    let writer = repository.lock(name, || progress(Progress::Waiting))?;

    let versions = repository.versions(name)?;
    let deleted = writer.tombstone()?;
    let read = |version: Option<u64>| version.map_or(Ok(None), |version| writer.release(version));
    let newest = read(versions.last().copied())?;
    secrecy::check_history(options, newest.as_ref().map(|(_, manifest)| manifest), &deleted)?;
    // The release that this one may turn out to repeat: the one that it names, or the newest.
    let taken = options.version.filter(|version| versions.contains(version));
    let before = if taken.is_some() { read(taken)? } else { newest };
    let deleted = if taken.is_some() { Tombstone::default() } else { deleted };
    let mut manifest = plan(options, before.as_ref().map(|(_, manifest)| manifest), &deleted)?;
    let channel = writer.channel(&options.channel)?;
    let mut warnings = Vec::new();
    let last = before.as_ref().filter(|_| !matches!(source, Input::Overlay(..)));
    let chosen = BaseRelease::choose(options, key, repository, last, &mut warnings)?;

    let finder = KeyFinder::new(key.public());
    let scratch = writer.scratch(!options.recipients.is_empty());
    let mut contents = source.into_contents(repository, &scratch, &finder, progress)?;
    derived::settle_ancestors(options, &manifest, &mut contents.ancestors)?;
    // What is not encrypted cannot share what is.
    let may_share = |it: &BaseRelease| it.manifest.sealed.is_none() || manifest.secrets.is_some();
    let base = contents.made_on.take().filter(may_share).or(chosen);
    warnings.append(&mut contents.warnings);
    let packing = Packing {
        repository,
        writer: &writer,
        base: base.as_ref(),
        profiles: &profiles,
        finder: &finder,
    };
    let mut packed = packing.fill(&mut manifest, contents, &mut warnings, progress)?;
    warnings.extend(profiles.check(&manifest.streams)?);
    changes.check()?;
    warnings.extend(base.as_ref().and_then(|base| base.exposure(&manifest)));

    if before.as_ref().is_some_and(|(signed, _)| !key.has_signed(signed)) {
        warnings.push(format!("another key signed {name} before; hosts must trust the new one"));
    }
    let before =
        before.and_then(|(signed, it)| Some((signed, options.identities.unseal(&it).ok()?)));
    let mut repeated = before.filter(|before| repeats(options, key, &manifest, before));
    if let Some((_, before)) = &repeated
        && !can_be_made_whole(repository, before, &packed)?
    {
        warnings
            .push(format!("{name}:{} has lost packs; a new version restores them", before.version));
        repeated.take_if(|_| taken.is_none());
    } else if let (None, Some(version)) = (&repeated, taken) {
        return Err(RepositoryError::VersionTaken { name: name.clone(), version }.into());
    }
    let is_new = repeated.is_none();
    let (mut signed, whole) = match repeated {
        Some(release) => release,
        None if options.recipients.is_empty() => (key.sign(&manifest)?, manifest),
        None => (key.sign(&rekindle_crypto::seal(&manifest, &options.recipients)?)?, manifest),
    };
    let (mut manifest, _) = signed.verify(|_| true)?;

    progress(Progress::Storing);
    // A repeat may have packed the same blocks otherwise. Where it did not, it restores lost packs.
    for (pack, _) in std::mem::take(&mut packed.staged) {
        if manifest.packs.get(&pack.pack().sha256).is_some() {
            writer.add_pack(pack)?;
        }
    }
    if is_new {
        base.iter().try_for_each(|base| base.share_packs(&packed, &writer))?;
        let planned = manifest.version;
        reserve_version(&writer, options, &mut manifest)?;
        if manifest.version != planned {
            warnings.push(format!("{name}:{planned} is skipped: another writer has reserved it"));
            signed = key.sign(&manifest)?;
        }
        writer.add_release((&signed, &manifest))?;
    }
    let moved = match &channel {
        Some((_, Channel { version, channel, .. })) if *version > manifest.version && !is_new => {
            warnings.push(format!("{name}:{channel} stays at {version}; promote moves it back"));
            false
        }
        _ => point(&writer, &options.channel, channel.as_ref(), &manifest, signed.id(), key)?.1,
    };
    if has_expired(manifest.expires) {
        warnings.push(format!("{name}:{} has expired already", manifest.version));
    }
    let Stream { root_hash, size, .. } = whole.streams[whole.kind().main_stream()];
    Ok(PublishReport {
        added_bytes: manifest.added_bytes(),
        encrypted: manifest.sealed.is_some(),
        base: manifest.parent.map(|parent| parent.release),
        packed_bytes: manifest.packs.total_size(),
        name: manifest.name,
        version: manifest.version,
        min_version: manifest.min_version,
        expires: manifest.expires,
        channel: options.channel.clone(),
        release: signed.id(),
        root_hash,
        size,
        boot: whole.boot.clone(),
        manifest: Manifest { version: manifest.version, sealed: manifest.sealed, ..whole },
        changed: is_new || moved,
        warnings,
    })
}

/// The manifest of a new release, still without contents.
fn plan(
    options: &PublishOptions,
    before: Option<&Manifest>,
    deleted: &Tombstone,
) -> Result<Manifest, BuildError> {
    let (last, floor) = before.map_or((0, 0), |before| (before.version, before.min_version));
    let floor = floor.max(deleted.min_version);
    let version = options.version.unwrap_or(last.max(deleted.version) + 1);
    let min_version = options.min_version.unwrap_or(floor);
    let name = options.name.clone();
    let why = if version > MAX_VERSION {
        "a version must be below 2^53".to_owned()
    } else if version < last {
        format!("versions only rise, and the newest is {last}; choose a higher one")
    } else if deleted.version > 0 && version <= deleted.version {
        let last = deleted.version;
        format!("hosts may remember version {last}, which was deleted; choose a higher one")
    } else if min_version < floor {
        format!("min_version cannot be lowered from {floor}; leave it out to carry it over")
    } else if min_version > version {
        format!("its min_version, {min_version}, is above its version; lower it")
    } else {
        let recipients = options.recipients.iter().map(ToString::to_string).collect();
        let secrets = Secrets { recipients, ..Secrets::default() };
        return Ok(Manifest {
            min_version,
            expires: options.expires,
            labels: options.labels.clone(),
            secrets: (!options.recipients.is_empty()).then_some(secrets),
            ..Manifest::new(name, version)
        });
    };
    Err(BuildError::Release { name, version, why })
}

/// Raises the version past those that a writer who lost the lock may still write.
fn reserve_version(
    writer: &ImageWriter,
    options: &PublishOptions,
    manifest: &mut Manifest,
) -> Result<(), BuildError> {
    for _ in 0..MAX_SKIPPED_VERSIONS {
        if writer.reserve(manifest.version, Signed::unsigned(manifest)?.id())? {
            return Ok(());
        }
        if options.version.is_some() || manifest.version == MAX_VERSION {
            break;
        }
        manifest.version += 1;
    }
    let why = "another writer has reserved that version; choose a higher one with --version".into();
    Err(BuildError::Release { name: manifest.name.clone(), version: manifest.version, why })
}

/// Whether each pack of `release` is sound, or has just been made again.
fn can_be_made_whole(
    repository: &Repository,
    release: &Manifest,
    packed: &Packed,
) -> Result<bool, RepositoryError> {
    for pack in &release.packs.0 {
        let is_staged = packed.staged.iter().any(|(it, _)| it.pack().sha256 == pack.sha256);
        let is_known = packed.shared.contains(&pack.sha256) || is_staged && pack.image.is_none();
        if !is_known && !repository.has_sound_pack(&release.name, pack)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn repeats(
    options: &PublishOptions,
    key: &Signer,
    new: &Manifest,
    (signed, before): &Release,
) -> bool {
    // An expiry is usually counted from now, so a retry of one version never has the same one.
    // Without a version, a later expiry is a renewal.
    let same_expiry = match options.version {
        Some(_) => options.expires.is_some() == before.expires.is_some(),
        None => options.expires == before.expires,
    };
    // The boot files are compared by their own digests.
    let contents = |streams: &BTreeMap<String, Stream>| {
        let others = streams.iter().filter(|(name, _)| *name != BOOT_STREAM);
        let profile = |it: &Stream| it.profile.map(|profile| profile.sha256);
        Vec::from_iter(others.map(|(name, it)| (name.clone(), it.size, it.root_hash, profile(it))))
    };
    let recipients = |it: &Manifest| it.secrets.as_ref().map(|secrets| secrets.recipients.clone());
    same_expiry
        && (&before.process, &before.boot, &before.labels) == (&new.process, &new.boot, &new.labels)
        && before.ancestors == new.ancestors
        && recipients(before) == recipients(new)
        && (options.base != BaseChoice::None || before.parent.is_none())
        && options.version.is_none_or(|version| version == before.version)
        && options.min_version.is_none_or(|floor| floor == before.min_version)
        && contents(&before.streams) == contents(&new.streams)
        && key.has_signed(signed)
}
