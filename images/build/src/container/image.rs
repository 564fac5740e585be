//! Finds the linux/amd64 image in a layout, an archive or a registry, and unpacks it.
//!
//! Each part is checked against the digest that the part above it holds. After a failure the tree
//! may hold bytes that did not match, and must be thrown away.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rekindle_format::Process;
use serde::de::DeserializeOwned;

use super::digests::{BlobDigest, DigestReader};
use super::documents::{Config, Descriptor, DockerSaveManifest, Manifest, Platform};
use super::local::Files;
use super::{about, add_layer, invalid};
use crate::compression::decompress;
use crate::ext4::{MAX_BYTES, Tree};

/// What to accept from a registry.
pub(crate) const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// The size that registries accept for a manifest.
const MAX_DOCUMENT: u64 = 4 << 20;
const MAX_NESTED_INDEXES: usize = 4;

/// Where the parts of an image are. Nothing that it returns is trusted.
pub trait Store {
    fn blob(&self, digest: &str) -> io::Result<Box<dyn Read + '_>>;

    /// `reference` is a digest, or the tag that [`Image::in_registry`] was given.
    fn manifest(&self, reference: &str) -> io::Result<Box<dyn Read + '_>>;
}

/// Here a part is named by a digest or by a path.
impl Store for Files {
    fn blob(&self, name: &str) -> io::Result<Box<dyn Read + '_>> {
        match BlobDigest::try_from(name.to_owned()) {
            Ok(_) => self.open(&format!("blobs/{}", name.replace(':', "/"))),
            Err(_) => self.open(name),
        }
    }

    fn manifest(&self, name: &str) -> io::Result<Box<dyn Read + '_>> {
        self.blob(name)
    }
}

/// A part, as it is stored.
struct Blob {
    name: String,
    digest: Option<BlobDigest>,
    max_size: u64,
}

impl Blob {
    fn described(descriptor: Descriptor) -> Self {
        let Descriptor { digest, size, .. } = descriptor;
        Self { name: digest.to_string(), digest: Some(digest), max_size: size.min(MAX_BYTES) }
    }

    /// A name that is a digest is checked as one.
    fn named(name: &str) -> Self {
        Self { name: name.to_owned(), digest: name.to_owned().try_into().ok(), max_size: MAX_BYTES }
    }

    fn parse<T: DeserializeOwned>(&self, data: io::Result<impl Read>) -> io::Result<T> {
        let parse = || {
            let mut data = DigestReader::new(data?.take(self.max_size), self.digest.as_ref());
            let mut bytes = Vec::new();
            if data.by_ref().take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)? as u64 > MAX_DOCUMENT {
                return Err(invalid("it is larger than 4 MiB"));
            }
            data.finish()?;
            serde_json::from_slice(&bytes).map_err(about("it is not part of a container image"))
        };
        parse().map_err(about(&self.name))
    }
}

pub struct Image {
    store: Box<dyn Store>,
    /// Each with the digest of its tar archive.
    layers: Vec<(Blob, BlobDigest)>,
    process: Process,
}

impl Image {
    /// `reference` is a tag or a digest.
    pub fn in_registry(registry: impl Store + 'static, reference: &str) -> io::Result<Self> {
        Self::from_manifest(Box::new(registry), Blob::named(reference))
    }

    /// `None` if the folder is not an OCI layout. `tag` chooses among several images.
    pub fn in_folder(folder: &Path, tag: Option<&str>) -> io::Result<Option<Self>> {
        Self::from_layout(Files::Folder(folder.to_owned()), tag)
    }

    /// `None` if the tar archive is neither an OCI layout nor from `docker save`.
    pub fn in_archive(archive: File, tag: Option<&str>) -> io::Result<Option<Self>> {
        let Some(files) = Files::of_archive(archive)? else { return Ok(None) };
        // A root file system may have a file of that name too, with something else in it.
        let list = Blob::named("manifest.json");
        let saved: Vec<DockerSaveManifest> = list.parse(files.open(&list.name)).unwrap_or_default();
        if saved.is_empty() {
            return Self::from_layout(files, tag);
        }
        let image = choose(saved, tag, |image| {
            image.repo_tags.iter().flatten().map(String::as_str).collect()
        })?;
        let Some(image) = image.into_iter().next() else { return Ok(None) };
        // The configuration is named after its digest, and holds those of the layers.
        let stem = image.config.rsplit('/').next().unwrap_or_default().trim_end_matches(".json");
        let digest = format!("sha256:{stem}").try_into().ok();
        let config = Blob { digest, ..Blob::named(&image.config) };
        let layers = image.layers.iter().flatten().map(|path| Blob::named(path)).collect();
        Self::new(Box::new(files), &config, layers).map(Some)
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    pub fn unpack(&self, tree: &mut Tree) -> io::Result<()> {
        for (number, (part, tar_digest)) in (1..).zip(&self.layers) {
            self.unpack_layer(tree, part, tar_digest)
                .map_err(about(format_args!("layer {number} ({})", part.name)))?;
        }
        Ok(())
    }

    fn unpack_layer(
        &self,
        tree: &mut Tree,
        part: &Blob,
        tar_digest: &BlobDigest,
    ) -> io::Result<()> {
        let stored = self.store.blob(&part.name)?.take(part.max_size);
        let mut stored = DigestReader::new(stored, part.digest.as_ref());
        let outcome = decompress(&mut stored).and_then(|tar| {
            let mut tar = DigestReader::new(tar.take(MAX_BYTES), Some(tar_digest));
            add_layer(tree, &mut tar)?;
            tar.finish()
        });
        // Damage explains whatever else went wrong.
        stored.finish().and(outcome)
    }

    fn from_layout(files: Files, tag: Option<&str>) -> io::Result<Option<Self>> {
        if files.open("oci-layout").is_err() {
            return Ok(None);
        }
        let index = Blob::named("index.json");
        let index: Manifest = index.parse(files.open(&index.name))?;
        let entries = choose(index.manifests.unwrap_or_default(), tag, Descriptor::names)?;
        Self::from_manifest(Box::new(files), for_our_platform(entries)?).map(Some)
    }

    fn from_manifest(store: Box<dyn Store>, mut part: Blob) -> io::Result<Self> {
        for _ in 0..=MAX_NESTED_INDEXES {
            let manifest: Manifest = part.parse(store.manifest(&part.name))?;
            match manifest {
                Manifest { manifests: Some(entries), .. } => part = for_our_platform(entries)?,
                Manifest { config: Some(config), layers, .. } => {
                    let layers = layers.into_iter().flatten().map(Blob::described).collect();
                    return Self::new(store, &Blob::described(config), layers);
                }
                _ => return Err(invalid("its manifest is of a kind that is obsolete or unknown")),
            }
        }
        Err(invalid("its indexes are nested too deeply"))
    }

    fn new(store: Box<dyn Store>, config: &Blob, layers: Vec<Blob>) -> io::Result<Self> {
        let config: Config = config.parse(store.blob(&config.name))?;
        if !config.platform.is_ours() {
            return Err(other_platforms([&config.platform].into_iter()));
        }
        let tar_digests = config.rootfs.diff_ids.unwrap_or_default();
        if tar_digests.len() != layers.len() {
            return Err(invalid("its manifest and its configuration disagree about its layers"));
        }
        let process = Process::from(config.config.unwrap_or_default());
        process.validate().map_err(invalid)?;
        Ok(Self { store, layers: layers.into_iter().zip(tar_digests).collect(), process })
    }
}

/// The entries that `tag` names, which is a whole name or the part after its colon. They must be
/// one image: several entries with the same names are its platforms.
fn choose<T>(
    mut entries: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<&str>,
) -> io::Result<Vec<T>> {
    let known = entries.iter().flat_map(&names).take(8).map(|name| format!("{name:.80}"));
    let known = known.collect::<Vec<_>>().join(", ");
    if let Some(tag) = tag {
        let fits = |name: &&str| {
            name.strip_suffix(tag).is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '/']))
        };
        entries.retain(|entry| names(entry).iter().any(fits));
    }
    let why = match (entries.first(), tag) {
        (None, None) => return Err(invalid("it holds no image")),
        (None, Some(tag)) => format!("it holds no image {tag:?}"),
        (Some(first), _) if entries.iter().all(|entry| names(entry) == names(first)) => {
            return Ok(entries);
        }
        _ => "it holds several images".to_owned(),
    };
    Err(invalid(format!("{why}; add :TAG to its path, with one of: {known}")))
}

/// The first that runs on any amd64 host, or else on some. An entry with no platform may be ours.
fn for_our_platform(mut entries: Vec<Descriptor>) -> io::Result<Blob> {
    let rank = |(index, entry): (usize, &Descriptor)| match &entry.platform {
        Some(platform) if platform.is_ours() => Some((u8::from(platform.is_demanding()), index)),
        Some(_) => None,
        None => Some((2, index)),
    };
    match entries.iter().enumerate().filter_map(rank).min() {
        Some((_, index)) => Ok(Blob::described(entries.swap_remove(index))),
        None => Err(other_platforms(entries.iter().filter_map(|entry| entry.platform.as_ref()))),
    }
}

fn other_platforms<'a>(platforms: impl Iterator<Item = &'a Platform>) -> io::Error {
    let platforms = platforms.take(8).map(Platform::to_string).collect::<Vec<_>>().join(", ");
    invalid(format!("it is for [{platforms}]; build or fetch it with --platform linux/amd64"))
}
