//! A container image in a registry, a folder or an archive, and how it is unpacked.
//!
//! Each part is checked against the digest that the part above it holds. After a failure the tree
//! may hold bytes that did not match, and must be thrown away.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rekindle_format::Process;

use super::blob::{Blob, Store};
use super::digests::{BlobDigest, DigestReader};
use super::local::Files;
use super::resolve::{Resolved, Resolver};
use super::{about, add_layer, saved};
use crate::compression::decompress;
use crate::ext4::{MAX_BYTES, Tree};

pub struct Image {
    store: Box<dyn Store>,
    resolved: Resolved,
}

impl Image {
    /// `reference` is a tag or a digest.
    pub fn in_registry(registry: impl Store + 'static, reference: &str) -> io::Result<Self> {
        let mut resolver = Resolver::new(&registry);
        let resolved = resolver.manifest(&Blob::named(reference))?;
        let resolved = resolved.ok_or_else(|| resolver.refusal())?;
        Ok(Self { store: Box::new(registry), resolved })
    }

    /// `None` if the folder is no saved image. `tag` chooses among several.
    pub fn in_folder(folder: &Path, tag: Option<&str>) -> io::Result<Option<Self>> {
        Self::among(Files::Folder(folder.to_owned()), tag)
    }

    /// The same for a tar archive.
    pub fn in_archive(archive: File, tag: Option<&str>) -> io::Result<Option<Self>> {
        Files::of_archive(archive)?.map_or(Ok(None), |files| Self::among(files, tag))
    }

    fn among(files: Files, tag: Option<&str>) -> io::Result<Option<Self>> {
        Ok(saved::find(&files, tag)?.map(|resolved| Self { store: Box::new(files), resolved }))
    }

    pub fn process(&self) -> &Process {
        &self.resolved.process
    }

    pub fn unpack(&self, tree: &mut Tree) -> io::Result<()> {
        for (number, (part, tar_digest)) in (1..).zip(&self.resolved.layers) {
            self.unpack_layer(tree, part, tar_digest.as_ref())
                .map_err(about(format_args!("layer {number} ({})", part.name)))?;
        }
        Ok(())
    }

    fn unpack_layer(
        &self,
        tree: &mut Tree,
        part: &Blob,
        tar_digest: Option<&BlobDigest>,
    ) -> io::Result<()> {
        let stored = self.store.blob(&part.name)?.take(part.max_size);
        let mut stored = DigestReader::new(stored, part.digest.as_ref());
        let outcome = decompress(&mut stored).and_then(|tar| {
            let mut tar = DigestReader::new(tar.allowing_trailer().take(MAX_BYTES), tar_digest);
            add_layer(tree, &mut tar)?;
            tar.finish()
        });
        // Damage explains whatever else went wrong.
        stored.finish().and(outcome)
    }
}
