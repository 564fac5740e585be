//! Decides which release a source becomes, and adds it to a repository.
//!
//! Versions and `min_version` only rise. Nothing is visible before every check has passed.
//! Repeating a publish finishes what a crash left undone, and otherwise changes nothing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rekindle_format::{
    BOOT_STREAM, Boot, Channel, ChannelName, Digest, ImageName, MAX_VERSION, Manifest, Packs,
    Signed, Stream,
};
use rekindle_repo::{ImageWriter, OriginOptions, Repository, RepositoryError, StagedPack};
use serde::Serialize;

use crate::channel::point;
use crate::contents::{Contents, Opened};
use crate::key_finder::KeyFinder;
use crate::packs::PackSink;
use crate::profile::Profiles;
use crate::watch::Watch;
use crate::{BootOptions, BuildError, FreeBlocks, Signer, has_expired, stream};

/// How many versions in a row may turn out to be reserved by other writers.
const MAX_SKIPPED_VERSIONS: usize = 1000;

#[derive(Clone, Debug)]
pub struct PublishOptions {
    /// A raw disk, a folder, a tar or a container image; `docs/publishing.md` has the forms.
    /// Or a patch, or a snapshot's state file.
    pub source: PathBuf,
    /// A snapshot's.
    pub memory: Option<PathBuf>,
    /// A folder, or an `s3://` or `oci://` URL.
    pub repo: PathBuf,
    pub access: OriginOptions,
    pub name: ImageName,
    /// By default, the next.
    pub version: Option<u64>,
    /// By default, that of the release before.
    pub min_version: Option<u64>,
    /// Seconds since 1970, UTC.
    pub expires: Option<u64>,
    pub channel: ChannelName,
    pub free_blocks: FreeBlocks,
    /// The bytes of the disk that files become. By default, enough with room to spare.
    pub size: Option<u64>,
    pub boot: BootOptions,
    /// Recordings of what a start reads, which become the streams' boot profiles.
    pub profiles: Vec<PathBuf>,
}

impl PublishOptions {
    pub fn new(source: impl Into<PathBuf>, repo: impl Into<PathBuf>, name: ImageName) -> Self {
        Self {
            source: source.into(),
            memory: None,
            repo: repo.into(),
            access: OriginOptions::default(),
            name,
            version: None,
            min_version: None,
            expires: None,
            channel: ChannelName::default(),
            free_blocks: FreeBlocks::default(),
            size: None,
            boot: BootOptions::default(),
            profiles: Vec::new(),
        }
    }
}

/// What a publish is doing, in the order of its steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Another publisher is at work on this image.
    Waiting,
    Unpacking,
    MakingFileSystem,
    /// In bytes of the source, not counting its holes.
    Packing {
        done: u64,
        total: u64,
    },
    Storing,
}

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
    let mut watch = Watch::default();
    publish_watched(options, key, &mut watch, &mut progress).map_err(|error| match error {
        // A source that is being written looks damaged in all sorts of ways.
        BuildError::Source { .. } | BuildError::Boot(_) => watch.check().err().unwrap_or(error),
        other => other,
    })
}

fn publish_watched(
    options: &PublishOptions,
    key: &Signer,
    watch: &mut Watch,
    progress: &mut impl FnMut(Progress),
) -> Result<PublishReport, BuildError> {
    let name = &options.name;
    let repository = Repository::new(&options.repo, &options.access)?;
    let source = Opened::new(options, &repository, watch)?;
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
        let stream = stream::pack(disk, profiles.of(name), &finder, &mut sink, progress)?;
        streams.insert(name.clone(), stream);
    }
    let Stream { root_hash, size, .. } = streams[&sources[0].0];
    warnings.extend(profiles.check(&streams)?);
    let staged = sink.finish()?;
    watch.check()?;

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
    // A repeat may have packed the same blocks otherwise. Where it did not, it mends lost packs.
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
        let (expires, streams, packs) = (options.expires, Default::default(), Packs::default());
        return Ok(Manifest {
            name,
            version,
            min_version,
            expires,
            base: None,
            streams,
            packs,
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
