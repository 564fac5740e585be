//! A raw disk, in a file, on a block device or in layers, and the extents of it that may hold data.
//! Everything outside them counts as zeros and is never read, so holes cost no time.

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rekindle_format::{BLOCK_BYTES, Block, Digest, Geometry, is_zero};
use rustix::fs::OFlags;

use super::extents::{data_extents, merge, subtract, within};
use super::layered::Layered;
use crate::BuildError;

const SECTOR: u64 = 512;
const SEARCH_BYTES: u64 = 1 << 20;

enum Backing {
    File(File),
    Layered(Box<Layered>),
}

impl Backing {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Self::File(file) => file.read_exact_at(bytes, offset),
            Self::Layered(layered) => layered.read_exact_at(bytes, offset),
        }
    }
}

pub(crate) struct Disk {
    path: PathBuf,
    backing: Backing,
    geometry: Geometry,
    /// In bytes; in order, apart and not empty.
    extents: Vec<Range<u64>>,
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self, BuildError> {
        Self::of_file(Self::open_file(path)?, path)
    }

    /// A plain file, or a block device that nobody has mounted.
    pub fn open_file(path: &Path) -> Result<File, BuildError> {
        let refuse = |error: io::Error| match error.kind() {
            ErrorKind::ResourceBusy => {
                BuildError::bad_source(path, "it is mounted or in use; unmount it first")
            }
            _ => BuildError::bad_source(path, error),
        };
        let kind = path.metadata().map_err(refuse)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            let why =
                "it is not a file, a block device, a pipe or a folder; copy it into a file first";
            return Err(BuildError::bad_source(path, why));
        }
        // An exclusive open fails on a mounted device, and keeps others from mounting it.
        let flags = if kind.is_block_device() { OFlags::EXCL } else { OFlags::empty() };
        let file = File::options().read(true).custom_flags(flags.bits().cast_signed()).open(path);
        file.map_err(refuse)
    }

    /// `path` is what errors call it.
    pub fn of_file(mut file: File, path: &Path) -> Result<Self, BuildError> {
        let refuse = |why| BuildError::bad_source(path, why);
        let size = file.seek(io::SeekFrom::End(0)).map_err(refuse)?;
        let geometry = Geometry::new(size).map_err(|why| BuildError::bad_source(path, why))?;
        let extents = data_extents(&file, size).map_err(refuse)?;
        Ok(Self { path: path.to_owned(), backing: Backing::File(file), geometry, extents })
    }

    pub fn layered(layered: Layered, path: &Path) -> Result<Self, BuildError> {
        let size = layered.changes.size;
        let geometry = Geometry::new(size).map_err(|why| BuildError::bad_source(path, why))?;
        let bytes = |run: Range<u64>| run.start * BLOCK_BYTES..size.min(run.end * BLOCK_BYTES);
        let extents = merge(layered.blocks().runs().map(bytes)).collect();
        let backing = Backing::Layered(layered.into());
        Ok(Self { path: path.to_owned(), backing, geometry, extents })
    }

    /// Whether some of it lies in a repository, and is dear to read.
    pub fn is_on_stored_stream(&self) -> bool {
        matches!(&self.backing, Backing::Layered(layered) if layered.under.is_some())
    }

    /// The digest of a block that lies in a repository.
    pub fn known_digest(&self, block: u64) -> Option<Digest> {
        let Backing::Layered(layered) = &self.backing else { return None };
        let whole = block * BLOCK_BYTES..self.geometry.size().min((block + 1) * BLOCK_BYTES);
        let is_whole = || within(&self.extents, whole.clone()).next() == Some(whole.clone());
        layered.unchanged(block).filter(|_| is_whole())
    }

    /// Those of [`Disk::data_blocks`] that are at hand.
    pub fn own_blocks(&self) -> Vec<Range<u64>> {
        match &self.backing {
            Backing::File(_) => self.data_blocks().collect(),
            Backing::Layered(layered) => layered.changes.data.runs().collect(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// Has these bytes, which come in order, count as zeros.
    pub fn leave_out(&mut self, bytes: impl Iterator<Item = Range<u64>>) {
        self.extents = subtract(&self.extents, bytes);
    }

    /// The runs of blocks that may hold data, in order.
    pub fn data_blocks(&self) -> impl Iterator<Item = Range<u64>> {
        let blocks =
            |bytes: &Range<u64>| bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES);
        merge(self.extents.iter().map(blocks))
    }

    pub fn data_bytes(&self) -> u64 {
        let blocks: u64 = self.data_blocks().map(|run| run.end - run.start).sum();
        self.geometry.size().min(blocks * BLOCK_BYTES)
    }

    pub fn read(&self, first: u64, blocks: &mut [Block]) -> Result<(), BuildError> {
        let offset = first * BLOCK_BYTES;
        self.read_bytes(offset, blocks.as_flattened_mut()).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => BuildError::changed(&self.path),
            _ => BuildError::bad_source(&self.path, format!("reading at byte {offset}: {error}")),
        })
    }

    /// Bytes past the end are zeros.
    pub fn read_bytes(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.fill(0);
        let end = offset + bytes.len() as u64;
        for part in within(&self.extents, offset..end) {
            let place = (part.start - offset) as usize..(part.end - offset) as usize;
            self.backing.read_exact_at(&mut bytes[place], part.start)?;
        }
        Ok(())
    }

    pub fn is_zero_in(&self, ranges: impl Iterator<Item = Range<u64>>) -> io::Result<bool> {
        for bytes in ranges {
            if self.find_sector(bytes, |sector| !is_zero(sector))?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The offset of the first sector in `bytes` that is wanted. Those in holes are not asked about.
    pub fn find_sector(
        &self,
        bytes: Range<u64>,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> io::Result<Option<u64>> {
        let mut buffer = Vec::new();
        for part in within(&self.extents, bytes) {
            for offset in part.clone().step_by(SEARCH_BYTES as usize) {
                buffer.resize(SEARCH_BYTES.min(part.end - offset) as usize, 0);
                self.backing.read_exact_at(&mut buffer, offset)?;
                if let Some(index) = buffer.chunks(SECTOR as usize).position(&is_wanted) {
                    return Ok(Some(offset + index as u64 * SECTOR));
                }
            }
        }
        Ok(None)
    }
}

impl rekindle_boot::Disk for Disk {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), String> {
        // What lies past the end reads as zeros, and the offset must not overflow.
        self.read_bytes(offset.min(self.geometry.size()), bytes).map_err(|why| why.to_string())
    }
}
