//! The releases that a VM makes: an overlay on its image, and a checkpoint on the one before.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use rekindle_format::overlay::Binding;
use rekindle_format::snapshot::{MEMORY_STREAM, STATE_STREAM};
use rekindle_format::{
    Ancestor, BOOT_STREAM, BlockSet, BootProfile, DISK_STREAM, Digest, FILES_STREAM, Manifest,
    Process, ReleaseKind, Stream,
};
use rekindle_repo::Repository;

use super::base::BaseRelease;
use super::contents::Contents;
use crate::source::{Changes, Disk, Frames, Layered, StoredStream, prepare};
use crate::{BaseChoice, BuildError, PublishOptions, Signer, boot};

/// Memory, devices and the root drive from one instant.
pub struct Checkpoint {
    pub state: File,
    pub memory: Changes,
    /// The stream that the drive becomes.
    pub drive_stream: String,
    pub drive: Changes,
    /// What the drive's changes lie on, and the name of that stream. Without it, they are all of it.
    pub base: Option<(BaseRelease, String)>,
    /// Whether the memory's changes lie on the memory of `base`.
    pub continues_base: bool,
    /// The pages that a resumed guest needs first. By default, those of `base`.
    pub profile: Option<BootProfile>,
    pub ancestors: Vec<Ancestor>,
    pub process: Option<Process>,
}

impl Checkpoint {
    pub(super) fn open(
        self,
        options: &PublishOptions,
        repository: &Repository,
    ) -> Result<Contents, BuildError> {
        let layer = |changes, under| layer(options, repository, changes, under).map(Arc::new);
        let under_drive = self.base.as_ref().map(|(base, stream)| (base, stream.as_str()));
        let under_memory = under_drive.filter(|_| self.continues_base);
        let under_memory = under_memory.map(|(base, _)| (base, MEMORY_STREAM));
        let profile = match (self.profile, under_memory) {
            (None, Some((base, _))) => inherited_profile(repository, &base.manifest),
            (profile, _) => profile,
        };
        // The drive comes first, so that the page cache in the memory finds its blocks stored.
        let streams = vec![
            (self.drive_stream.clone(), layer(self.drive, under_drive)?),
            (MEMORY_STREAM.to_owned(), layer(self.memory, under_memory)?),
            (STATE_STREAM.to_owned(), Disk::of_file(self.state, &options.source)?.into()),
        ];
        let renamed = under_drive.map(|(_, old)| (self.drive_stream, old.to_owned()));
        Ok(Contents {
            streams,
            ancestors: self.ancestors,
            process: self.process,
            made_on: self.base.map(|(base, _)| base),
            parent_names: renamed.into_iter().collect(),
            profiles: profile.map(|it| (MEMORY_STREAM.to_owned(), it)).into_iter().collect(),
            shares_dictionary: true,
            ..Contents::default()
        })
    }
}

/// A profile only saves time, so one that cannot be read is done without.
fn inherited_profile(repository: &Repository, base: &Manifest) -> Option<BootProfile> {
    let pointer = base.streams.get(MEMORY_STREAM)?.profile?;
    let frame = Frames::new(repository, base).read(&[pointer.location]).ok()?.concat();
    let frame = Some(frame).filter(|frame| Digest::of(frame) == pointer.sha256)?;
    let mut profile = BootProfile::default();
    for entry in BootProfile::decode(&frame).ok()? {
        BlockSet::from_iter([entry]).runs().for_each(|run| _ = profile.add(run));
    }
    Some(profile)
}

/// An overlay, with the release that it lies on.
pub(super) struct Overlaid {
    disk: Disk,
    image: BaseRelease,
    ancestor: Ancestor,
}

impl Overlaid {
    pub fn open(
        options: &PublishOptions,
        key: &Signer,
        repository: &Repository,
        binding: &Binding,
        changes: Changes,
    ) -> Result<Self, BuildError> {
        let Binding { name, version, root_hash, release, image_size } = binding;
        let refuse = |why: &str| {
            BuildError::bad_source(&options.source, format!("it lies on {name}:{version}, {why}"))
        };
        if options.size.is_some() || options.memory.is_some() {
            return Err(refuse("and takes neither --size nor --memory"));
        }
        let missing = || refuse(&format!("which {repository} lacks; mirror that there first"));
        let (signed, sealed) = repository.release(name, *version)?.ok_or_else(missing)?;
        // The new release takes over its program and its kernel, which the root hash does not bind.
        if *release != Some(signed.id()) && !BaseRelease::is_trusted(&signed, options, key) {
            return Err(BuildError::UntrustedBase(format!("{name}:{version}")));
        }
        let manifest = options.identities.unseal(&sealed).map_err(|cause| {
            BuildError::Encrypted { release: format!("{name}:{version}"), cause }
        })?;
        let is_bound = |it: &Stream| (it.root_hash, it.size) == (*root_hash, *image_size);
        let stream = manifest.disks().find(|(_, stream)| is_bound(stream));
        let other = || refuse(&format!("and the one in {repository} is another build"));
        let stream = stream.ok_or_else(other)?.0.clone();
        let image = BaseRelease::made_on(signed.id(), manifest);
        let disk = layer(options, repository, changes, Some((&image, &stream)))?;
        let ancestor = Ancestor {
            name: name.clone(),
            version: *version,
            release: signed.id(),
            root_hash: *root_hash,
            superseded: false,
        };
        Ok(Self { disk: prepare(disk, options.free_blocks)?, image, ancestor })
    }

    pub fn into_contents(
        self,
        options: &PublishOptions,
        repository: &Repository,
        scratch: &Path,
    ) -> Result<Contents, BuildError> {
        let Self { disk, image, ancestor } = self;
        let old = &image.manifest;
        let disk = Arc::new(disk);
        let mut streams = vec![(DISK_STREAM.to_owned(), disk.clone())];
        let mut warnings = Vec::new();
        let keeps_boot = !options.boot.skip && !options.boot.names_any();
        let boot = match (old.streams.get(BOOT_STREAM), &old.boot) {
            (Some(_), _) if keeps_boot && old.streams.contains_key(FILES_STREAM) => {
                let why = "its image is attestable, and the list of files would be the old one; \
                           add --attestable, with --kernel and --initrd unless the disk has them";
                return Err(BuildError::bad_source(&options.source, why));
            }
            // Boot files that are not on the disk go on as they are.
            (Some(stream), Some(boot)) if keeps_boot => {
                let none = Changes {
                    size: stream.size,
                    blocks: BlockSet::default(),
                    data: BlockSet::default(),
                    read: Arc::new(|_, _| Ok(())),
                };
                let files = layer(options, repository, none, Some((&image, BOOT_STREAM)))?;
                streams.push((BOOT_STREAM.to_owned(), files.into()));
                Some(boot.clone())
            }
            (_, None) if keeps_boot && old.kind() == ReleaseKind::Disk => None,
            (_, old) => {
                let mut wanted = options.boot.clone();
                wanted.cmdline = wanted.cmdline.or(old.as_ref().and_then(|it| it.cmdline.clone()));
                let plan = boot::plan(&wanted, &disk, scratch)?;
                warnings = plan.warnings;
                streams.extend(plan.streams.into_iter().map(|(name, it)| (name.into(), it.into())));
                plan.boot
            }
        };
        let parent = old.disks().find(|(_, stream)| stream.root_hash == ancestor.root_hash);
        let renamed = parent.map(|(name, _)| (DISK_STREAM.to_owned(), name.clone()));
        Ok(Contents {
            streams,
            boot,
            warnings,
            process: old.process.clone(),
            ancestors: old.ancestors.iter().cloned().chain([ancestor]).collect(),
            parent_names: renamed.into_iter().collect(),
            made_on: (options.base == BaseChoice::Last).then_some(image),
            ..Contents::default()
        })
    }
}

fn layer(
    options: &PublishOptions,
    repository: &Repository,
    changes: Changes,
    under: Option<(&BaseRelease, &str)>,
) -> Result<Disk, BuildError> {
    let under = under.map(|(BaseRelease { manifest, .. }, name)| {
        let failed = |why: String| BuildError::Base {
            base: format!("{}:{}", manifest.name, manifest.version),
            why,
        };
        let stream =
            manifest.streams.get(name).ok_or_else(|| failed(format!("it has no {name}")))?;
        StoredStream::load(Frames::new(repository, manifest), stream)
            .map_err(|why| failed(why.to_string()))
    });
    Disk::layered(Layered { changes, under: under.transpose()? }, &options.source)
}

/// Only a `--min-version` that is asked for retires an ancestor. One that was carried over means
/// that no host would start `release`.
pub(super) fn settle_ancestors(
    options: &PublishOptions,
    release: &Manifest,
    ancestors: &mut [Ancestor],
) -> Result<(), BuildError> {
    let Manifest { name, version, min_version, .. } = release;
    for ancestor in ancestors.iter_mut().filter(|it| it.name == *name && it.version < *min_version)
    {
        ancestor.superseded |= options.min_version.is_some();
        if !ancestor.superseded {
            let why = format!(
                "it is made from {ancestor}, which its min_version of {min_version} has retired; \
                 make it again from a newer release"
            );
            return Err(BuildError::Release { name: name.clone(), version: *version, why });
        }
    }
    Ok(())
}
