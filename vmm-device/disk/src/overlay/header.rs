//! An overlay's first sector: which release it lies over, and how large its drive is.

use std::io;

use rekindle_format::{Digest, ImageName};

use super::map::{self, Payload, SECTOR};
use super::{OverlayError, drive_size};
use crate::Storage;

const MAGIC: &[u8; 16] = b"rekindle-overlay";
const VERSION: u32 = 1;

const VERSION_AT: usize = 16;
const FEATURES_AT: usize = 20;
const ID_AT: usize = 24;
const SIZE_AT: usize = 40;
const IMAGE_SIZE_AT: usize = 48;
const ROOT_HASH_AT: usize = 56;
const RELEASE_VERSION_AT: usize = 88;
const NAME_AT: usize = 96;

/// The release under an overlay. Its content binds; its name and version say where to find it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub root_hash: Digest,
    pub image_size: u64,
    pub name: ImageName,
    pub version: u64,
}

pub(super) struct Header {
    pub(super) binding: Binding,
    pub(super) size: u64,
    /// Part of every checksum, so that a sector of another overlay does not pass.
    pub(super) id: [u8; 16],
}

impl Header {
    pub(super) fn write(&self, file: &dyn Storage) -> io::Result<()> {
        let fields: [(usize, &[u8]); 8] = [
            (0, MAGIC),
            (VERSION_AT, &VERSION.to_le_bytes()),
            (ID_AT, &self.id),
            (SIZE_AT, &self.size.to_le_bytes()),
            (IMAGE_SIZE_AT, &self.binding.image_size.to_le_bytes()),
            (ROOT_HASH_AT, &self.binding.root_hash.0),
            (RELEASE_VERSION_AT, &self.binding.version.to_le_bytes()),
            (NAME_AT, self.binding.name.as_str().as_bytes()),
        ];
        let mut payload: Payload = [0; _];
        for (at, field) in fields {
            payload[at..at + field.len()].copy_from_slice(field);
        }
        file.write(&map::seal(&payload, &self.id, 0), 0)
    }

    pub(super) fn read(file: &dyn Storage) -> Result<Self, OverlayError> {
        let mut sector = [0; SECTOR];
        let length = file.read(&mut sector, 0)?;
        if length < SECTOR && MAGIC.starts_with(&sector[..length.min(MAGIC.len())]) {
            return Err(OverlayError::CutShort(length as u64));
        }
        if !sector.starts_with(MAGIC) {
            return Err(OverlayError::NotAnOverlay);
        }
        let version = u32::from_le_bytes(field(&sector, VERSION_AT));
        if version != VERSION {
            return Err(OverlayError::Version(version));
        }
        let id = field(&sector, ID_AT);
        let payload = map::unseal(&sector, &id, 0).ok_or(OverlayError::NotAnOverlay)?;
        let features = u32::from_le_bytes(field(&sector, FEATURES_AT));
        if features != 0 {
            return Err(OverlayError::Features(features));
        }
        let number = |at| u64::from_le_bytes(field(&sector, at));
        let name = payload[NAME_AT..].split(|&byte| byte == 0).next().unwrap_or_default();
        let binding = Binding {
            root_hash: Digest(field(&sector, ROOT_HASH_AT)),
            image_size: number(IMAGE_SIZE_AT),
            name: String::from_utf8_lossy(name).parse().map_err(|_| OverlayError::NotAnOverlay)?,
            version: number(RELEASE_VERSION_AT),
        };
        Ok(Self { size: drive_size(number(SIZE_AT), &binding)?, binding, id })
    }
}

fn field<const N: usize>(sector: &[u8; SECTOR], at: usize) -> [u8; N] {
    std::array::from_fn(|index| sector[at + index])
}
