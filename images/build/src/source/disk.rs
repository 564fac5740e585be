//! A raw disk, in a file or on a block device, and the extents of it that may hold data.
//! Everything outside them counts as zeros and is never read, so holes cost no time.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rekindle_format::{BLOCK_BYTES, Block, Geometry};
use rustix::fs::{OFlags, SeekFrom, seek};
use rustix::io::Errno;

use crate::BuildError;

pub(crate) struct Disk {
    path: PathBuf,
    file: File,
    at_open: Metadata,
    geometry: Geometry,
    /// In bytes; in order, apart and not empty.
    extents: Vec<Range<u64>>,
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self, BuildError> {
        let refuse = |error: io::Error| match error.kind() {
            ErrorKind::ResourceBusy => {
                BuildError::bad_source(path, "it is mounted or in use; unmount it first")
            }
            _ => BuildError::bad_source(path, error),
        };
        let kind = path.metadata().map_err(refuse)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            let why = "it is not a file, a block device or a folder; copy it into a file first";
            return Err(BuildError::bad_source(path, why));
        }
        // An exclusive open fails on a mounted device, and keeps others from mounting it.
        let flags = if kind.is_block_device() { OFlags::EXCL } else { OFlags::empty() };
        let file = File::options().read(true).custom_flags(flags.bits().cast_signed()).open(path);
        let mut file = file.map_err(refuse)?;
        let at_open = file.metadata().map_err(refuse)?;
        let size = file.seek(io::SeekFrom::End(0)).map_err(refuse)?;
        let geometry = Geometry::new(size).map_err(|why| BuildError::bad_source(path, why))?;
        let extents = data_extents(&file, size).map_err(refuse)?;
        Ok(Self { path: path.to_owned(), file, at_open, geometry, extents })
    }

    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// Replaces each extent with the parts of it, in order, that `keep` returns.
    pub fn restrict<I: Iterator<Item = Range<u64>>>(&mut self, keep: impl Fn(Range<u64>) -> I) {
        self.extents = merge(self.extents.iter().cloned().flat_map(keep)).collect();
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
            ErrorKind::UnexpectedEof => self.changed(),
            _ => BuildError::bad_source(&self.path, format!("reading at byte {offset}: {error}")),
        })
    }

    /// Bytes past the end are zeros.
    pub fn read_bytes(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.fill(0);
        let end = offset + bytes.len() as u64;
        let first = self.extents.partition_point(|extent| extent.end <= offset);
        for extent in self.extents[first..].iter().take_while(|extent| extent.start < end) {
            let (from, to) = (extent.start.max(offset), extent.end.min(end));
            let part = &mut bytes[(from - offset) as usize..(to - offset) as usize];
            self.file.read_exact_at(part, from)?;
        }
        Ok(())
    }

    /// A disk that was written to while it was read would be signed in a state that it never had.
    pub fn check_unchanged(&self) -> Result<(), BuildError> {
        let now = self.file.metadata().map_err(|why| BuildError::bad_source(&self.path, why))?;
        let state = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
        if state(&now) == state(&self.at_open) { Ok(()) } else { Err(self.changed()) }
    }

    fn changed(&self) -> BuildError {
        let why = "it changed while it was read; stop what writes to it, and publish again";
        BuildError::bad_source(&self.path, why)
    }
}

fn data_extents(file: &File, size: u64) -> io::Result<Vec<Range<u64>>> {
    let mut extents = Vec::new();
    let mut position = 0;
    while position < size {
        let extent = match seek(file, SeekFrom::Data(position)) {
            Ok(start) if start >= size => break,
            Ok(start) => start..seek(file, SeekFrom::Hole(start))?.min(size),
            Err(Errno::NXIO) => break,
            // Block devices, and some file systems, cannot tell.
            Err(Errno::INVAL | Errno::OPNOTSUPP) => position..size,
            Err(error) => return Err(error.into()),
        };
        let sensible = extent.start >= position && !extent.is_empty();
        let extent = if sensible { extent } else { position..size };
        position = extent.end;
        extents.push(extent);
    }
    Ok(extents)
}

/// Joins ranges that touch or overlap. They must come in order.
fn merge(ranges: impl Iterator<Item = Range<u64>>) -> impl Iterator<Item = Range<u64>> {
    let mut ranges = ranges.filter(|range| !range.is_empty()).peekable();
    std::iter::from_fn(move || {
        let mut run = ranges.next()?;
        while let Some(next) = ranges.next_if(|next| next.start <= run.end) {
            run.end = run.end.max(next.end);
        }
        Some(run)
    })
}
