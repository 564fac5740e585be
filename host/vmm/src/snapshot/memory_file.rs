//! A snapshot's memory file: the regions of guest RAM, end to end, as in Firecracker.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rekindle_devices::virtio::GuestRam;
use rekindle_disk::Storage;
use rekindle_disk::os::HostFile;
use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, is_zero};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::config::{BootFile, HugePages, MachineConfig};
use crate::error::{Context, Error, ensure};
use crate::memory::{allocate_ram, detach_from_file, map_ram};

/// A word of a dirty log stands for this much.
const CHUNK: usize = 64 * BLOCK_SIZE;
/// Each is one more mapping of the process.
const MAX_DETACHED_HOLES: usize = 1024;

#[derive(Clone, Copy)]
pub struct Region {
    /// In the file.
    pub offset: u64,
    pub size: u64,
    pub guest_address: u64,
    pub host_address: u64,
}

impl Region {
    pub fn of(memory: &GuestRam) -> Vec<Self> {
        let regions = memory.iter().scan(0, |end, region| {
            let offset = std::mem::replace(end, *end + region.len());
            let guest_address = region.start_addr().0;
            let host_address = region.as_ptr() as u64;
            Some(Self { offset, size: region.len(), guest_address, host_address })
        });
        regions.collect()
    }

    pub fn in_file(&self) -> Range<u64> {
        self.offset..self.offset + self.size
    }
}

pub fn size(memory: &GuestRam) -> u64 {
    memory.iter().map(GuestMemoryRegion::len).sum()
}

/// Which pages a snapshot writes.
pub enum Pages<'a> {
    /// The others are holes.
    NotZeros,
    /// A diff, in which a hole means "as before". It has a bit for each page of each region.
    Changed(&'a [Vec<u64>]),
    /// A diff, when nobody knows what has changed.
    All,
}

/// `unplugged` lists, in order, the guest's addresses that hold nothing and must not be touched.
pub fn write(
    memory: &GuestRam,
    pages: &Pages,
    unplugged: &[Range<u64>],
    file: &File,
) -> io::Result<()> {
    file.set_len(size(memory))?;
    let mut buffer = vec![0; CHUNK];
    for (index, region) in Region::of(memory).into_iter().enumerate() {
        // RAM comes in whole MiB, and so in whole chunks.
        for (word, at) in (0..region.size).step_by(CHUNK).enumerate() {
            let address = region.guest_address + at;
            if is_within(unplugged, address) {
                continue;
            }
            let chosen = if let Pages::Changed(log) = pages { log[index][word] } else { u64::MAX };
            for run in runs(chosen) {
                let at = at + run.start * BLOCK_BYTES;
                let data = &mut buffer[..run.count() * BLOCK_SIZE];
                memory
                    .read_slice(data, GuestAddress(region.guest_address + at))
                    .map_err(io::Error::other)?;
                match pages {
                    Pages::NotZeros => write_sparsely(data, region.offset + at, file)?,
                    _ => file.write_all_at(data, region.offset + at)?,
                }
            }
        }
    }
    Ok(())
}

/// `ranges` are in order.
pub fn is_within(ranges: &[Range<u64>], address: u64) -> bool {
    let next = ranges.get(ranges.partition_point(|range| range.end <= address));
    next.is_some_and(|range| range.contains(&address))
}

fn runs(bits: u64) -> impl Iterator<Item = Range<u64>> {
    rekindle_format::Slots(bits.into()).runs().map(|run| run.start as u64..run.end as u64)
}

/// Of one chunk at most.
fn write_sparsely(data: &[u8], offset: u64, file: &File) -> io::Result<()> {
    let used =
        data.chunks(BLOCK_SIZE).rev().fold(0, |bits, page| bits << 1 | u64::from(!is_zero(page)));
    runs(used).map(|run| run.start * BLOCK_BYTES..run.end * BLOCK_BYTES).try_for_each(|bytes| {
        file.write_all_at(&data[bytes.start as usize..bytes.end as usize], offset + bytes.start)
    })
}

/// Copies all but the holes of the memory file at `path`, so that a diff can be written over it.
/// Returns false if there is none of that `size`.
pub fn copy_earlier(path: &Path, size: u64, to: &File) -> io::Result<bool> {
    if path.metadata().map_or(true, |found| found.len() != size) {
        return Ok(false);
    }
    visit_data(File::open(path)?, size, |offset, data| to.write_all_at(data, offset)).map(|()| true)
}

/// Visits all but the holes, in pieces of which none crosses the end of a chunk.
fn visit_data(
    file: File,
    size: u64,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let file = HostFile::new(file);
    let mut buffer = vec![0; CHUNK];
    let mut offset = 0;
    while let Some(start) = Some(file.next_data(offset)).filter(|&start| start < size) {
        let hole = rustix::fs::seek(file.file(), SeekFrom::Hole(start)).unwrap_or(size);
        let end = hole.clamp(start + 1, size);
        offset = start;
        while offset < end {
            let len = end.min((offset + 1).next_multiple_of(CHUNK as u64)) - offset;
            let data = &mut buffer[..len as usize];
            file.file().read_exact_at(data, offset)?;
            visit(offset, data)?;
            offset += len;
        }
    }
    Ok(())
}

/// RAM that holds the file at `path`. Unless it needs huge pages, it is mapped and not read.
pub fn load(path: &Path, machine: &MachineConfig) -> Result<GuestRam, Error> {
    let file = BootFile::open("memory file", path.into())?.file;
    let has = file.metadata().context(path.display())?.len();
    let needs = machine.ram_bytes();
    ensure!(
        has == needs,
        "{} has {has} bytes, and the snapshot's memory has {needs}",
        path.display()
    );
    if machine.huge_pages == HugePages::None {
        let memory = map_ram(machine, file.clone()).context(path.display())?;
        // To touch a hole of a fork's memfd, even through a private mapping, would fill it in.
        if file.metadata().is_ok_and(|found| found.nlink() == 0) {
            let mut holes = largest_holes(&file, needs).into_iter();
            holes.try_for_each(|hole| detach_from_file(&memory, &hole)).context(path.display())?;
        }
        return Ok(memory);
    }
    let memory = allocate_ram(machine)?;
    let copy = |file| visit_data(file, needs, |offset, data| store(&memory, offset, data));
    file.try_clone().and_then(copy).context(path.display())?;
    Ok(memory)
}

fn largest_holes(file: &File, size: u64) -> Vec<Range<u64>> {
    let next = |what| rustix::fs::seek(file, what).unwrap_or(size);
    let mut holes = Vec::new();
    let mut start = next(SeekFrom::Hole(0));
    while start < size {
        let end = match rustix::fs::seek(file, SeekFrom::Data(start)) {
            Err(Errno::NXIO) => size,
            Ok(end) if end > start => end,
            _ => break,
        };
        holes.extend(Some(start..end).filter(|_| end - start >= CHUNK as u64));
        start = next(SeekFrom::Hole(end));
    }
    holes.sort_by_key(|hole| Reverse(hole.end - hole.start));
    holes.truncate(MAX_DETACHED_HOLES);
    holes
}

/// Puts `data`, which lies at `offset` of the file and in one region, into RAM.
pub fn store(memory: &GuestRam, offset: u64, data: &[u8]) -> io::Result<()> {
    let region = Region::of(memory).into_iter().find(|region| region.in_file().contains(&offset));
    let address = region.map(|region| region.guest_address + offset - region.offset);
    let address = address.ok_or(io::ErrorKind::InvalidInput)?;
    memory.write_slice(data, GuestAddress(address)).map_err(io::Error::other)
}
