//! A release's packs, and the address space that they make up.
//!
//! A pack keeps its addresses in every release that draws on it. So a node whose blocks have not
//! changed is the same frame in all of them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::layout::PACK_HEADER;
use crate::{Digest, ImageName, Location};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pack {
    pub sha256: Digest,
    pub size: u64,
    /// The address of its first byte. By default, the end of the pack before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// The image in whose folder it lies. By default, the release's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageName>,
}

impl Pack {
    pub fn new(sha256: Digest, size: u64) -> Self {
        Self { sha256, size, offset: None, image: None }
    }

    /// The image in whose folder it lies, if a release of `name` lists it.
    pub fn owner<'a>(&'a self, name: &'a ImageName) -> &'a ImageName {
        self.image.as_ref().unwrap_or(name)
    }
}

/// In the order of their addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packs(pub Vec<Pack>);

impl Packs {
    /// Each pack, with the addresses that it covers.
    pub fn placed(&self) -> impl Iterator<Item = (&Pack, Range<u64>)> {
        self.0.iter().scan(0, |end: &mut u64, pack| {
            let start = pack.offset.unwrap_or(*end);
            *end = start.saturating_add(pack.size);
            Some((pack, start..*end))
        })
    }

    /// Adds a pack at an address that is not before [`Packs::end`].
    pub fn push(&mut self, pack: Pack, offset: u64) {
        let offset = Some(offset).filter(|offset| *offset != self.end());
        self.0.push(Pack { offset, ..pack });
    }

    pub fn end(&self) -> u64 {
        self.placed().last().map_or(0, |(_, covers)| covers.end)
    }

    /// The pack that holds the whole of `location`, and the range that this pack covers.
    pub fn find(&self, location: Location) -> Option<(Digest, Range<u64>)> {
        let (pack, covers) = self.placed().find(|(_, covers)| location.offset < covers.end)?;
        let inside = location.offset.checked_sub(covers.start)? >= PACK_HEADER.len() as u64;
        (inside && location.end() <= covers.end).then_some((pack.sha256, covers))
    }

    pub fn get(&self, sha256: &Digest) -> Option<&Pack> {
        self.0.iter().find(|pack| pack.sha256 == *sha256)
    }

    pub fn total_size(&self) -> u64 {
        self.0.iter().fold(0, |total, pack| total.saturating_add(pack.size))
    }

    /// Whether a reader of format 1 would find each of them.
    pub(crate) fn are_plain(&self) -> bool {
        self.0.iter().all(|pack| pack.offset.is_none() && pack.image.is_none())
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let mut end = 0;
        for (_, covers) in self.placed() {
            if covers.start < std::mem::replace(&mut end, covers.end) {
                return Err("its packs overlap");
            }
        }
        if end < Location::LIMIT { Ok(()) } else { Err("its packs are too large") }
    }
}
