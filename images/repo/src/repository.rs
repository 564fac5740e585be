//! Reads a repository as its keeper does, whichever store holds it. Every call blocks.
//!
//! A signed file is returned only if its signature is sound and it lies where it says that it does.
//! The signature may be anyone's: whom to trust is for hosts to decide.

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use derive_more::Display;
use rekindle_format::{
    Channel, ChannelName, Document, FormatError, ImageName, MAX_VERSION, Manifest, Signed, layout,
};

use crate::address::{redact, scheme};
use crate::error::{RepositoryError, Result};
use crate::store::{Folder, LockingStore, Remote};
use crate::{Origin, OriginOptions};

#[derive(Clone, Display)]
pub struct Repository {
    pub(crate) store: Arc<dyn LockingStore>,
}

impl Repository {
    /// `address` is a folder, which need not exist yet, or an `s3://` or `oci://` URL.
    pub fn new(address: impl AsRef<Path>, options: &OriginOptions) -> Result<Self> {
        let text = address.as_ref().to_string_lossy();
        let store: Arc<dyn LockingStore> = match scheme(&text).as_deref() {
            None if !text.is_empty() => Arc::new(Folder(address.as_ref().to_owned())),
            Some("s3" | "oci" | "oci+http") => Arc::new(Remote::new(Origin::new(&text, options)?)?),
            _ => return Err(RepositoryError::Address(redact(&text))),
        };
        Ok(Self { store })
    }

    /// The images that have a release: all of them, or those `named`, which must exist.
    pub fn images(&self, named: &[ImageName]) -> Result<Vec<ImageName>> {
        self.select(named, |name| Ok(!self.versions(name)?.is_empty()))
    }

    /// The same, and those too that have packs and no release: they were deleted, or only lend their
    /// packs, or their first publish or mirror never got that far.
    pub(crate) fn begun_images(&self, named: &[ImageName]) -> Result<Vec<ImageName>> {
        self.select(named, |name| {
            // A repository may share its folder or its registry with anything, readable or not.
            let read = |path: String| self.store.read(&path).ok().flatten();
            let has_lock = || {
                read(layout::lock(name)).is_some_and(|it| {
                    it.is_empty() || it.starts_with(layout::LOCK_HEADER.as_bytes())
                })
            };
            let has_tombstone = || {
                let header = layout::TOMBSTONE_HEADER.as_bytes();
                read(layout::tombstone(name)).is_some_and(|it| it.starts_with(header))
            };
            // With a channel it had releases, and its packs are needed when those are restored.
            Ok(!self.versions(name)?.is_empty()
                || (has_lock() || has_tombstone())
                    && self.store.list(&layout::channels(name))?.is_empty())
        })
    }

    fn select(
        &self,
        named: &[ImageName],
        exists: impl Fn(&ImageName) -> Result<bool>,
    ) -> Result<Vec<ImageName>> {
        let mut images = Vec::new();
        for name in if named.is_empty() { self.names("")? } else { named.to_vec() } {
            match exists(&name)? {
                true if !images.contains(&name) => images.push(name),
                false if !named.is_empty() => return Err(self.missing(format!("image {name}"))),
                _ => {}
            }
        }
        Ok(images)
    }

    /// The versions of `name`, in rising order.
    pub fn versions(&self, name: &ImageName) -> Result<Vec<u64>> {
        self.numbers(&layout::releases(name))
    }

    pub fn release(
        &self,
        name: &ImageName,
        version: u64,
    ) -> Result<Option<(Signed<Manifest>, Manifest)>> {
        self.read_signed(&layout::release(name, version), |found: &Manifest| {
            found.name == *name && found.version == version
        })
    }

    pub fn channel(
        &self,
        name: &ImageName,
        channel: &ChannelName,
    ) -> Result<Option<(Signed<Channel>, Channel)>> {
        self.read_signed(&layout::channel(name, channel), |found: &Channel| {
            found.name == *name && found.channel == *channel
        })
    }

    pub fn channels(&self, name: &ImageName) -> Result<Vec<(Signed<Channel>, Channel)>> {
        let channels = self.names(&layout::channels(name))?;
        channels.iter().filter_map(|channel| self.channel(name, channel).transpose()).collect()
    }

    /// When a channel or a pin last let go of a release. A note that is damaged counts as absent.
    pub(crate) fn retired(&self, name: &ImageName, version: u64) -> Result<Option<u64>> {
        let note = self.store.read(&layout::retirement(name, version))?.unwrap_or_default();
        let text = str::from_utf8(&note).ok();
        let rest = text.and_then(|text| text.strip_prefix(layout::RETIREMENT_HEADER));
        Ok(rest.and_then(|rest| rest.split_once('\n')?.0.parse().ok()))
    }

    /// What in `folder` is named as a `T` is written, in order. Anything else is not ours.
    pub(crate) fn names<T: FromStr + ToString + Ord>(&self, folder: &str) -> Result<Vec<T>> {
        let parse = |text: &String| text.parse().ok().filter(|name: &T| name.to_string() == *text);
        let mut names: Vec<T> = self.store.list(folder)?.iter().filter_map(parse).collect();
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    pub(crate) fn numbers(&self, folder: &str) -> Result<Vec<u64>> {
        Ok(self.names(folder)?.into_iter().filter(|version| *version <= MAX_VERSION).collect())
    }

    pub(crate) fn missing(&self, what: String) -> RepositoryError {
        RepositoryError::Missing { repository: self.to_string(), what }
    }

    pub(crate) fn damaged(&self, path: &str, cause: FormatError) -> RepositoryError {
        RepositoryError::Damaged { path: format!("{self}/{path}"), cause }
    }

    fn read_signed<T: Document>(
        &self,
        path: &str,
        belongs: impl FnOnce(&T) -> bool,
    ) -> Result<Option<(Signed<T>, T)>> {
        let Some(bytes) = self.store.read(path)? else { return Ok(None) };
        let parse = || {
            let signed = Signed::parse(&bytes)?;
            let (document, _) = signed.verify(|_| true)?;
            if !belongs(&document) {
                return Err(FormatError::malformed(T::KIND, "it belongs under another name"));
            }
            Ok(Some((signed, document)))
        };
        parse().map_err(|cause| self.damaged(path, cause))
    }
}
