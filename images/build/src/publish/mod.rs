//! Decides which release a source becomes, and adds it to a repository.
//!
//! Versions and `min_version` only rise. Nothing is visible before every check has passed.
//! Repeating a publish finishes what a crash left undone, and otherwise changes nothing.

mod contents;
mod input;
mod profile;
mod snapshot;

use std::collections::BTreeMap;

use rekindle_format::{
    BOOT_STREAM, Boot, Channel, ChannelName, Digest, ImageName, MAX_VERSION, Manifest, Packs,
    Signed, Stream,
};
use rekindle_repo::{ImageWriter, Repository, RepositoryError, StagedPack};
use serde::Serialize;

use self::contents::Contents;
use self::input::Input;
pub use self::input::PATCH_MAGIC;
use self::profile::Profiles;
use crate::channel::{has_expired, point};
use crate::pack::{PackSink, pack};
use crate::signing::KeyFinder;
use crate::source::ChangeDetector;
use crate::{BuildError, Progress, PublishOptions, Signer};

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
    pub boot: Option<Boot>,
    /// False if the repository held this release, and the channel was left as it was.
    pub changed: bool,
    /// Lines for the user.
    pub warnings: Vec<String>,
}

type Release = (Signed<Manifest>, Manifest);

/// `progress` is called on this thread, about once for each MiB.
pub fn publish(
    options: &PublishOptions,
    key: &Signer,
    mut progress: impl FnMut(Progress),
) -> Result<PublishReport, BuildError> {
    let mut changes = ChangeDetector::default();
    try_publish(options, key, &mut changes, &mut progress).map_err(|error| match error {
        // A source that is being written looks damaged in all sorts of ways.
        BuildError::Source { .. } | BuildError::Boot(_) => changes.check().err().unwrap_or(error),
        other => other,
    })
}

fn try_publish(
    options: &PublishOptions,
    key: &Signer,
    changes: &mut ChangeDetector,
    progress: &mut impl FnMut(Progress),
) -> Result<PublishReport, BuildError> {
    let name = &options.name;
    let repository = Repository::new(&options.repo, &options.access)?;
    let source = Input::new(options, &repository, changes)?;
    let profiles = Profiles::read(&options.profiles)?;
    let writer = repository.lock(name, || progress(Progress::Waiting))?;

    // The release that this one may turn out to repeat: the one that it names, or the newest.
    let versions = repository.versions(name)?;
    let taken = options.version.filter(|version| versions.contains(version));
    let before = match taken.or(versions.last().copied()) {
        Some(version) => writer.release(version)?,
        None => None,
    };
    let mut manifest = plan(options, before.as_ref().map(|(_, manifest)| manifest))?;
    let channel = writer.channel(&options.channel)?;

    let finder = KeyFinder::new(key.public());
    let Contents { streams: sources, base, process, boot, mut warnings } =
        source.into_contents(writer.scratch(), &finder, progress)?;
    (manifest.base, manifest.process, manifest.boot) = (base, process, boot);
    let mut sink = PackSink::new(&writer, sources.iter().map(|(_, disk)| disk.data_bytes()).sum());
    let mut streams = BTreeMap::new();
    for (name, disk) in &sources {
        let stream = pack(disk, profiles.of(name), &finder, &mut sink, progress)?;
        streams.insert(name.clone(), stream);
    }
    let Stream { root_hash, size, .. } = streams[&sources[0].0];
    warnings.extend(profiles.check(&streams)?);
    let staged = sink.finish()?;
    changes.check()?;

    if before.as_ref().is_some_and(|(signed, _)| !key.has_signed(signed)) {
        warnings.push(format!("another key signed {name} before; hosts must trust the new one"));
    }
    let repeated = before.filter(|before| {
        (&before.1.process, &before.1.boot) == (&manifest.process, &manifest.boot)
            && repeats(options, key, &streams, before)
    });
    if let (None, Some(version)) = (&repeated, taken) {
        return Err(RepositoryError::VersionTaken { name: name.clone(), version }.into());
    }
    let is_new = repeated.is_none();
    let (mut signed, mut manifest) = match repeated {
        Some(release) => release,
        None => {
            manifest.streams = streams;
            manifest.packs = Packs(staged.iter().map(StagedPack::pack).collect());
            (key.sign(&manifest)?, manifest)
        }
    };

    progress(Progress::Storing);
    // A repeat may have packed the same blocks otherwise. Where it did not, it restores lost packs.
    for pack in staged.into_iter().filter(|staged| manifest.packs.0.contains(&staged.pack())) {
        writer.add_pack(pack)?;
    }
    if is_new {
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
    Ok(PublishReport {
        packed_bytes: manifest.packs.total_size(),
        name: manifest.name,
        version: manifest.version,
        min_version: manifest.min_version,
        expires: manifest.expires,
        channel: options.channel.clone(),
        release: signed.id(),
        root_hash,
        size,
        boot: manifest.boot,
        changed: is_new || moved,
        warnings,
    })
}

/// The manifest of a new release, still without contents.
fn plan(options: &PublishOptions, before: Option<&Manifest>) -> Result<Manifest, BuildError> {
    let (last, floor) = before.map_or((0, 0), |before| (before.version, before.min_version));
    let version = options.version.unwrap_or(last + 1);
    let min_version = options.min_version.unwrap_or(floor);
    let name = options.name.clone();
    let why = if version > MAX_VERSION {
        "a version must be below 2^53".to_owned()
    } else if version < last {
        format!("versions only rise, and the newest is {last}; choose a higher one")
    } else if min_version < floor {
        format!("min_version cannot be lowered from {floor}; leave it out to carry it over")
    } else if min_version > version {
        format!("its min_version, {min_version}, is above its version; lower it")
    } else {
        return Ok(Manifest {
            name,
            version,
            min_version,
            expires: options.expires,
            base: None,
            streams: BTreeMap::new(),
            packs: Packs::default(),
            process: None,
            boot: None,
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

fn repeats(
    options: &PublishOptions,
    key: &Signer,
    streams: &BTreeMap<String, Stream>,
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
    same_expiry
        && options.version.is_none_or(|version| version == before.version)
        && options.min_version.is_none_or(|floor| floor == before.min_version)
        && contents(&before.streams) == contents(streams)
        && key.has_signed(signed)
}
