//! The parts of an image, and where they are kept.

use std::io::{self, Read};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::digests::{BlobDigest, DigestReader};
use super::documents::{self, Descriptor};
use super::local::Files;
use super::{about, invalid};
use crate::ext4::MAX_BYTES;
use crate::files::head;

/// What to accept from a registry.
pub(crate) const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// The size that registries accept for a manifest.
const MAX_DOCUMENT: u64 = 4 << 20;

/// Where the parts of an image are. Nothing that it returns is trusted.
pub trait Store {
    fn blob(&self, digest: &str) -> io::Result<Box<dyn Read + '_>>;

    /// `reference` is a digest, or the tag that the image was asked for by.
    fn manifest(&self, reference: &str) -> io::Result<Box<dyn Read + '_>>;

    /// A saved index also lists the platforms that were never pulled.
    fn lacks(&self, _digest: &str) -> bool {
        false
    }
}

/// Here a part is named by a digest or by a path.
impl Store for Files {
    fn blob(&self, name: &str) -> io::Result<Box<dyn Read + '_>> {
        let digest = name.split_once(':').filter(|_| BlobDigest::try_from(name.to_owned()).is_ok());
        let Some((algorithm, hex)) = digest else { return self.open(name) };
        // As in an OCI layout, in crane's archives, and in skopeo's folders.
        self.open(&format!("blobs/{algorithm}/{hex}"))
            .or_else(|_| self.open(name))
            .or_else(|_| self.open(hex))
            .or_else(|_| self.open(&format!("{hex}.manifest.json")))
    }

    fn manifest(&self, name: &str) -> io::Result<Box<dyn Read + '_>> {
        self.blob(name)
    }

    fn lacks(&self, digest: &str) -> bool {
        self.blob(digest).is_err()
    }
}

/// A part, as it is stored.
pub(super) struct Blob {
    pub name: String,
    pub digest: Option<BlobDigest>,
    pub max_size: u64,
}

impl Blob {
    pub fn described(descriptor: Descriptor) -> Self {
        let Descriptor { digest, size, .. } = descriptor;
        Self { name: digest.to_string(), digest: Some(digest), max_size: size.min(MAX_BYTES) }
    }

    /// A name that is a digest is checked as one.
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), digest: name.to_owned().try_into().ok(), max_size: MAX_BYTES }
    }

    pub fn parse<T: DeserializeOwned>(&self, data: io::Result<impl Read>) -> io::Result<T> {
        documents::parse(self.json(data)?).map_err(unusable).map_err(about(&self.name))
    }

    pub fn json(&self, data: io::Result<impl Read>) -> io::Result<Value> {
        let parse = || {
            let mut data = DigestReader::new(data?.take(self.max_size), self.digest.as_ref());
            let bytes = head(&mut data, MAX_DOCUMENT + 1)?;
            if bytes.len() as u64 > MAX_DOCUMENT {
                return Err(invalid("it is larger than 4 MiB"));
            }
            data.finish()?;
            serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0).map_err(unusable)
        };
        parse().map_err(about(&self.name))
    }
}

pub(super) fn unusable(why: serde_json::Error) -> io::Error {
    about("it is not part of a container image")(why)
}
