//! An overlay's first sector: which release it lies over, and how large its drive is.

use super::OverlayError;
use super::layout::{self, Layout, MAX_DRIVE_SIZE, Payload, SECTOR, Sector};
use crate::{Digest, ImageName};

pub const MAGIC: &[u8; 16] = b"rekindle-overlay";

const VERSION_AT: usize = 16;
const FEATURES_AT: usize = 20;
const ID_AT: usize = 24;
const SIZE_AT: usize = 40;
const IMAGE_SIZE_AT: usize = 48;
const ROOT_HASH_AT: usize = 56;
const RELEASE_VERSION_AT: usize = 88;
const NAME_AT: usize = 96;
const RELEASE_AT: usize = 224;

/// The release under an overlay. Its content binds; its name and version say where to find it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub root_hash: Digest,
    pub image_size: u64,
    pub name: ImageName,
    pub version: u64,
    /// The id of its manifest, which an overlay of version 1 does not have.
    pub release: Option<Digest>,
}

pub struct Header {
    pub layout: Layout,
    pub binding: Binding,
    pub size: u64,
    /// Part of every checksum, so that a sector of another overlay does not pass.
    pub id: [u8; 16],
}

impl Header {
    pub fn encode(&self) -> Sector {
        let version: u32 = if self.layout == Layout::Checked { 2 } else { 1 };
        let fields: [(usize, &[u8]); 9] = [
            (0, MAGIC),
            (VERSION_AT, &version.to_le_bytes()),
            (ID_AT, &self.id),
            (SIZE_AT, &self.size.to_le_bytes()),
            (IMAGE_SIZE_AT, &self.binding.image_size.to_le_bytes()),
            (ROOT_HASH_AT, &self.binding.root_hash.0),
            (RELEASE_VERSION_AT, &self.binding.version.to_le_bytes()),
            (NAME_AT, self.binding.name.as_str().as_bytes()),
            (RELEASE_AT, &self.binding.release.map_or([0; 32], |id| id.0)),
        ];
        let mut payload: Payload = [0; _];
        for (at, field) in fields {
            payload[at..at + field.len()].copy_from_slice(field);
        }
        layout::seal(&payload, &self.id, 0)
    }

    /// `head` is the start of the file: a sector or more, unless the file is shorter.
    pub fn decode(head: &[u8]) -> Result<Self, OverlayError> {
        let Some(&sector) = head.first_chunk::<SECTOR>() else {
            return Err(match MAGIC.starts_with(&head[..head.len().min(MAGIC.len())]) {
                true => OverlayError::CutShort(head.len() as u64),
                false => OverlayError::NotAnOverlay,
            });
        };
        if !sector.starts_with(MAGIC) {
            return Err(OverlayError::NotAnOverlay);
        }
        let layout = match u32::from_le_bytes(field(&sector, VERSION_AT)) {
            1 => Layout::Unchecked,
            2 => Layout::Checked,
            version => return Err(OverlayError::Version(version)),
        };
        let id = field(&sector, ID_AT);
        let payload = layout::unseal(&sector, &id, 0).ok_or(OverlayError::NotAnOverlay)?;
        let features = u32::from_le_bytes(field(&sector, FEATURES_AT));
        if features != 0 {
            return Err(OverlayError::Features(features));
        }
        let number = |at| u64::from_le_bytes(field(&sector, at));
        let name = payload[NAME_AT..RELEASE_AT].split(|&byte| byte == 0).next().unwrap_or_default();
        let binding = Binding {
            root_hash: Digest(field(&sector, ROOT_HASH_AT)),
            image_size: number(IMAGE_SIZE_AT),
            name: String::from_utf8_lossy(name).parse().map_err(|_| OverlayError::NotAnOverlay)?,
            version: number(RELEASE_VERSION_AT),
            release: Some(field(&sector, RELEASE_AT)).filter(|id| *id != [0; 32]).map(Digest),
        };
        Ok(Self { layout, size: drive_size(number(SIZE_AT), &binding)?, binding, id })
    }

    /// Tells this overlay from every other.
    pub fn identity(&self) -> Digest {
        Digest::of(&self.id)
    }

    pub fn file_size(&self) -> u64 {
        self.layout.file_size(self.size)
    }

    /// Checks that a file of `file_size` bytes is whole, and returns the directory of its map.
    /// `head` is its first [`layout::HEAD_BYTES`] bytes.
    pub fn directory(&self, head: &[u8], file_size: u64) -> Result<Vec<Payload>, OverlayError> {
        if file_size < self.file_size() {
            return Err(OverlayError::CutShort(file_size));
        }
        let unseal =
            |at: u64| layout::unseal(head.get(at as usize..)?.first_chunk()?, &self.id, at);
        let directory =
            (0..self.layout.directory_sectors()).map(layout::directory_offset).map(unseal);
        (directory.collect::<Option<_>>())
            .ok_or(OverlayError::Damaged("the directory of its map has a wrong checksum"))
    }
}

/// `size` in whole sectors, if a drive over `binding` can have it.
pub fn drive_size(size: u64, binding: &Binding) -> Result<u64, OverlayError> {
    if !(binding.image_size.max(1)..=MAX_DRIVE_SIZE).contains(&size) {
        return Err(OverlayError::Size(size));
    }
    Ok(size.next_multiple_of(SECTOR as u64))
}

fn field<const N: usize>(sector: &[u8; SECTOR], at: usize) -> [u8; N] {
    std::array::from_fn(|index| sector[at + index])
}
