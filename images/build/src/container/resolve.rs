//! Follows indexes and manifests to the image for linux/amd64.

use std::io;

use rekindle_format::Process;

use super::blob::{Blob, Store};
use super::digests::BlobDigest;
use super::documents::{Config, Descriptor, Fit, Manifest, Platform};
use super::invalid;

const MAX_NESTED_INDEXES: usize = 4;
/// Manifests and configurations that are read to find one image.
const MAX_DOCUMENTS: usize = 256;
const MAX_LISTED: usize = 8;

/// An image that hosts can run.
pub(super) struct Resolved {
    /// The name of its configuration.
    pub id: String,
    pub fit: Fit,
    /// Each with the digest of its tar archive, which only Docker's first layout lacks.
    pub layers: Vec<(Blob, Option<BlobDigest>)>,
    pub process: Process,
}

/// Each method returns `None` for an image of another platform.
pub(super) struct Resolver<'a> {
    store: &'a dyn Store,
    documents: usize,
    other_platforms: Vec<String>,
    lacks_ours: bool,
}

impl<'a> Resolver<'a> {
    pub fn new(store: &'a dyn Store) -> Self {
        Self { store, documents: 0, other_platforms: Vec::new(), lacks_ours: false }
    }

    pub fn manifest(&mut self, part: &Blob) -> io::Result<Option<Resolved>> {
        self.manifest_within(part, MAX_NESTED_INDEXES)
    }

    /// An entry of the outermost index.
    pub fn entry(&mut self, entry: Descriptor) -> io::Result<Option<Resolved>> {
        self.entry_within(entry, MAX_NESTED_INDEXES)
    }

    pub fn config(&mut self, part: &Blob, layers: Vec<Blob>) -> io::Result<Option<Resolved>> {
        self.count_document()?;
        let mut config: Config = part.parse(self.store.blob(&part.name))?;
        let rootfs = config.rootfs.take();
        let rootfs = rootfs.ok_or_else(|| invalid("it is an artifact, not a container image"))?;
        if rootfs.diff_ids.len() != layers.len() {
            return Err(invalid("its manifest and its configuration disagree about its layers"));
        }
        let layers = layers.into_iter().zip(rootfs.diff_ids.into_iter().map(Some)).collect();
        self.image(&part.name, config, layers)
    }

    pub fn image(
        &mut self,
        id: &str,
        config: Config,
        layers: Vec<(Blob, Option<BlobDigest>)>,
    ) -> io::Result<Option<Resolved>> {
        let Some(fit) = self.fit(&config.platform) else { return Ok(None) };
        let process = Process::from(config.config);
        process.validate().map_err(invalid)?;
        Ok(Some(Resolved { id: id.to_owned(), fit, layers, process }))
    }

    /// Why there was no image.
    pub fn refusal(&self) -> io::Error {
        let advice = "build or fetch it with --platform linux/amd64";
        invalid(match self.lacks_ours {
            true => format!("its manifest for linux/amd64 is missing; {advice}, and save it again"),
            false => format!("it is for [{}]; {advice}", self.other_platforms.join(", ")),
        })
    }

    fn entry_within(&mut self, entry: Descriptor, depth: usize) -> io::Result<Option<Resolved>> {
        let Some(fit) = self.fit(&entry.platform) else { return Ok(None) };
        let part = Blob::described(entry);
        if self.store.lacks(&part.name) {
            self.lacks_ours = true;
            return Ok(None);
        }
        // The index may know more than the configuration does.
        let found = self.manifest_within(&part, depth)?;
        Ok(found.map(|found| Resolved {
            fit: if fit == Fit::Unknown { found.fit } else { fit },
            ..found
        }))
    }

    fn manifest_within(&mut self, part: &Blob, depth: usize) -> io::Result<Option<Resolved>> {
        self.count_document()?;
        match part.parse(self.store.manifest(&part.name))? {
            Manifest { manifests: Some(mut entries), .. } => {
                let too_deep = || invalid("its indexes are nested too deeply");
                let depth = depth.checked_sub(1).ok_or_else(too_deep)?;
                entries.sort_by_key(|entry| entry.platform.fit());
                let found = |entry| self.entry_within(entry, depth).transpose();
                entries.into_iter().find_map(found).transpose()
            }
            Manifest { config: Some(config), layers, .. } => {
                let layers = layers.into_iter().map(Blob::described).collect();
                self.config(&Blob::described(config), layers)
            }
            _ => Err(invalid("its manifest is of a kind that is obsolete or unknown")),
        }
    }

    fn fit(&mut self, platform: &Platform) -> Option<Fit> {
        let fit = platform.fit();
        let name = platform.to_string();
        let others = &mut self.other_platforms;
        if fit.is_none() && others.len() < MAX_LISTED && !others.contains(&name) {
            others.push(name);
        }
        fit
    }

    fn count_document(&mut self) -> io::Result<()> {
        self.documents += 1;
        if self.documents > MAX_DOCUMENTS {
            return Err(invalid("it has more than 256 manifests and configurations to look at"));
        }
        Ok(())
    }
}
