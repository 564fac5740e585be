//! What a publish is told, and what it tells while it works.

use std::path::{Path, PathBuf};

use rekindle_crypto::{Identities, Recipient};
use rekindle_format::{ChannelName, ImageName, Labels, PublicKey, Selector};
use rekindle_repo::OriginOptions;

#[derive(Clone, Debug)]
pub struct PublishOptions {
    /// A disk image, a folder, a tar or a container image; `docs/publishing.md` has the forms.
    /// Or a patch, or a snapshot's state file. `-` is standard input.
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
    pub labels: Labels,
    pub base: BaseChoice,
    /// Keys that may have signed the base, beside the one that signs.
    pub trust: Vec<PublicKey>,
    /// With any, the release is encrypted.
    pub recipients: Vec<Recipient>,
    /// Without any, publish even a snapshot, or a name that was encrypted.
    pub plaintext: bool,
    /// For a base that is encrypted.
    pub identities: Identities,
}

/// The release whose packs a new one shares.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum BaseChoice {
    /// The name's newest, if it can be used.
    #[default]
    Last,
    /// Without a selector, that name's newest.
    Named(ImageName, Option<Selector>),
    None,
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
            labels: Labels::default(),
            base: BaseChoice::default(),
            trust: Vec::new(),
            recipients: Vec::new(),
            plaintext: false,
            identities: Identities::default(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct BootOptions {
    /// With it, the disk's own initrd is not used either, since that belongs to another kernel.
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    pub cmdline: Option<String>,
    /// The release names no kernel, whatever its disk holds.
    pub skip: bool,
    /// The program that makes a release attestable.
    pub witness: Option<PathBuf>,
}

impl BootOptions {
    pub(crate) fn names_any(&self) -> bool {
        self.cmdline.is_some() || self.needs_stream()
    }

    /// Those that are named.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.kernel, &self.initrd, &self.witness].into_iter().filter_map(Option::as_deref)
    }

    pub(crate) fn needs_stream(&self) -> bool {
        self.files().next().is_some()
    }
}

/// What becomes of the free blocks of a raw disk's ext4 file systems.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FreeBlocks {
    #[default]
    Zero,
    /// The same, and a disk that has no such file system is refused.
    MustZero,
    /// The release has the source's exact bytes.
    Keep,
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
