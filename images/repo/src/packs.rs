//! Finds and reads a release's packs, which may be another image's.

use std::ops::Range;

use rekindle_format::{Hasher, ImageName, Pack, layout};

use crate::Repository;
use crate::error::{RepositoryError, Result};

const PIECE: u64 = 8 << 20;

impl Repository {
    /// The image under which a release of `name` has `pack`. A registry keeps a blob only where a
    /// manifest names it, so there each image has all of its own.
    pub(crate) fn holder<'a>(&self, name: &'a ImageName, pack: &'a Pack) -> &'a ImageName {
        if self.store.collects_packs() { name } else { pack.owner(name) }
    }

    pub(crate) fn pack_path(&self, name: &ImageName, pack: &Pack) -> String {
        layout::pack(self.holder(name, pack), &pack.sha256)
    }

    /// At its full size.
    pub(crate) fn has_pack(&self, name: &ImageName, pack: &Pack) -> Result<bool> {
        Ok(self.store.size(&self.pack_path(name, pack))? == Some(pack.size))
    }

    /// Whether a new release may rely on it. A server has checked its digest, and a folder has not.
    pub fn has_sound_pack(&self, name: &ImageName, pack: &Pack) -> Result<bool> {
        Ok(self.has_pack(name, pack)?
            && (!self.store.is_local() || self.matches_name(name, pack, |_| ())?))
    }

    /// May return fewer bytes, but only if the pack is cut short.
    pub fn read_pack_range(
        &self,
        name: &ImageName,
        pack: &Pack,
        range: Range<u64>,
    ) -> Result<Vec<u8>> {
        self.store.read_range(&self.pack_path(name, pack), range)
    }

    /// Gives `take` the bytes from `offset` on, as far as the file has them.
    pub(crate) fn read_pack(
        &self,
        name: &ImageName,
        pack: &Pack,
        mut offset: u64,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let most = if self.store.is_local() { PIECE / 32 } else { PIECE };
        while offset < pack.size {
            let piece = self.read_pack_range(name, pack, offset..pack.size.min(offset + most))?;
            if piece.is_empty() {
                break;
            }
            offset += piece.len() as u64;
            take(&piece)?;
        }
        Ok(())
    }

    /// `count` is told how many more bytes have been read.
    pub(crate) fn matches_name(
        &self,
        name: &ImageName,
        pack: &Pack,
        mut count: impl FnMut(u64),
    ) -> Result<bool> {
        let mut hasher = Hasher::default();
        let read = self.read_pack(name, pack, 0, |piece| {
            count(piece.len() as u64);
            hasher.update(piece);
            Ok(())
        });
        match read {
            // A bad sector is damage too.
            Err(RepositoryError::Io { .. }) => Ok(false),
            read => read.map(|()| hasher.finish() == pack.sha256),
        }
    }
}
