//! Releases that a host refuses, whoever signed them.

use rekindle_format::{Ancestor, Digest, ImageName, ImageRef, Manifest, Selector};
use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Denial {
    Version(ImageName, u64),
    /// The id of one signed manifest, or a root hash, whichever releases carry it.
    Digest(Digest),
}

impl TryFrom<String> for Denial {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match (text.trim().parse(), text.trim().to_ascii_lowercase().parse()) {
            (_, Ok(digest)) => Ok(Self::Digest(digest)),
            (Ok(ImageRef { name, selector: Selector::Version(version) }), _) => {
                Ok(Self::Version(name, version))
            }
            _ => Err(format!("{text:?} is neither NAME:VERSION nor a release's id or root hash")),
        }
    }
}

impl Denial {
    pub fn matches_ancestor(&self, ancestor: &Ancestor) -> bool {
        match self {
            Self::Version(name, version) => (name, *version) == (&ancestor.name, ancestor.version),
            Self::Digest(denied) => [ancestor.release, ancestor.root_hash].contains(denied),
        }
    }

    pub fn matches(&self, id: Digest, manifest: &Manifest) -> bool {
        match self {
            Self::Version(name, version) => (name, *version) == (&manifest.name, manifest.version),
            Self::Digest(denied) => {
                *denied == id || manifest.streams.values().any(|stream| stream.root_hash == *denied)
            }
        }
    }
}
