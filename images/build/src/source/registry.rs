//! A container image in a registry, named as `docker://[HOST/]NAME[:TAG][@DIGEST]`.

use std::io::{self, Read};

use rekindle_repo::ImagePull;

use crate::PublishOptions;
use crate::container::{Image, MANIFEST_TYPES, Store};

/// `None` if the source is not in a registry. Fetches the image's description, and no layer yet.
pub(super) fn open(options: &PublishOptions) -> io::Result<Option<Image>> {
    let image = options.source.to_str().and_then(|source| source.strip_prefix("docker://"));
    let Some(image) = image else { return Ok(None) };
    let pull = ImagePull::new(image, &options.access)?;
    let reference = pull.reference().to_owned();
    Image::in_registry(pull, &reference).map(Some)
}

impl Store for ImagePull {
    fn blob(&self, digest: &str) -> io::Result<Box<dyn Read + '_>> {
        ImagePull::blob(self, digest)
    }

    fn manifest(&self, reference: &str) -> io::Result<Box<dyn Read + '_>> {
        ImagePull::manifest(self, reference, MANIFEST_TYPES)
    }
}
