//! Files that an attested guest may run, by the digests of their contents.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Digest, Document, FormatError, ImageName};

/// The stream that holds a release's [`FileList`].
pub const FILES_STREAM: &str = "files";
const MAGIC: &[u8] = b"rekindle-files 1\n";

/// Every file of a release's disk and initrd.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileList(pub BTreeSet<Digest>);

impl FileList {
    pub const MAX_FILES: usize = 1 << 19;
    pub const MAX_SIZE: usize = MAGIC.len() + Self::MAX_FILES * size_of::<Digest>();

    pub fn encode(&self) -> Vec<u8> {
        MAGIC.iter().copied().chain(self.0.iter().flat_map(|digest| digest.0)).collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let what = "list of files";
        match bytes.strip_prefix(MAGIC).map(<[u8]>::as_chunks) {
            Some((digests, [])) if digests.len() <= Self::MAX_FILES => {
                Ok(Self(digests.iter().copied().map(Digest).collect()))
            }
            None if bytes.starts_with(b"rekindle-files ") => {
                Err(FormatError::Unsupported { what, feature: "a later format version".into() })
            }
            _ => Err(FormatError::malformed(what, "its magic line or its size is wrong")),
        }
    }
}

/// A signer's word that VMs of an image may run these files too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    pub name: ImageName,
    pub files: BTreeSet<Digest>,
    /// For people.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub label: String,
    /// In seconds since 1970, as is the next. It sets a new permit apart from a revoked one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issued: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<u64>,
}

/// A signer's word that these permits, named by their IDs, hold no longer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    pub name: ImageName,
    pub permits: BTreeSet<Digest>,
}

impl Permit {
    /// So many fit in a signed file.
    pub const MAX_FILES: usize = 3000;
    pub const MAX_LABEL: usize = 200;
}

impl Document for Permit {
    const KIND: &str = "permit";

    fn validate(&self) -> Result<(), FormatError> {
        let is_plain =
            self.label.len() <= Self::MAX_LABEL && !self.label.contains(char::is_control);
        let why = match (self.files.len() <= Self::MAX_FILES, is_plain) {
            (true, true) => return Ok(()),
            (false, _) => "it lists more than 3,000 files",
            (_, false) => "its label is not one line of at most 200 bytes",
        };
        Err(FormatError::malformed(Self::KIND, why))
    }
}

impl Document for Revocation {
    const KIND: &str = "revocation";

    fn validate(&self) -> Result<(), FormatError> {
        Ok(())
    }
}
