//! A file and a pack, in memory.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Mutex;

use rekindle_disk::Storage;
use rekindle_format::layout::PACK_HEADER;
use rekindle_format::{FrameSink, Location};

pub const SECTOR: usize = 512;

#[derive(Default)]
struct Contents {
    sectors: BTreeMap<u64, [u8; SECTOR]>,
    size: u64,
}

/// A sparse file.
#[derive(Default)]
pub struct Sparse(Mutex<Contents>);

impl Sparse {
    pub fn holding(bytes: &[u8]) -> Self {
        let file = Self::default();
        file.write(bytes, 0).unwrap();
        file
    }

    pub fn sector(&self, offset: u64) -> [u8; SECTOR] {
        self.0.lock().unwrap().sectors.get(&offset).copied().unwrap_or([0; SECTOR])
    }

    /// The offsets of those that are not holes.
    pub fn written_sectors(&self) -> Vec<u64> {
        self.0.lock().unwrap().sectors.keys().copied().collect()
    }
}

/// Splits `len` bytes from `offset` by sector: its offset, the range in it, and the range in all.
fn pieces(offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = offset + done as u64;
        let (start, within) = (done, at as usize % SECTOR);
        done = len.min(done + SECTOR - within);
        (start < len).then(|| (at - within as u64, within..within + done - start, start..done))
    })
}

impl Storage for Sparse {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.size()?.saturating_sub(offset).min(buffer.len() as u64) as usize;
        for (sector, within, part) in pieces(offset, len) {
            buffer[part].copy_from_slice(&self.sector(sector)[within]);
        }
        Ok(len)
    }

    fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read(buffer, offset)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        let Contents { sectors, size } = &mut *self.0.lock().unwrap();
        for (sector, within, part) in pieces(offset, data.len()) {
            sectors.entry(sector).or_insert([0; SECTOR])[within].copy_from_slice(&data[part]);
        }
        *size = (*size).max(offset + data.len() as u64);
        Ok(())
    }

    fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        let sectors = &mut self.0.lock().unwrap().sectors;
        for (sector, within, _) in pieces(offset, len as usize) {
            sectors.entry(sector).and_modify(|bytes| bytes[within].fill(0));
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn next_data(&self, offset: u64) -> u64 {
        let sectors = &self.0.lock().unwrap().sectors;
        let next = sectors.range(offset - offset % SECTOR as u64..).next();
        next.map_or(u64::MAX, |(at, _)| offset.max(*at))
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.0.lock().unwrap().size)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.zero(size, size.wrapping_neg() % SECTOR as u64)?;
        let contents = &mut *self.0.lock().unwrap();
        contents.sectors.retain(|at, _| *at < size);
        contents.size = size;
        Ok(())
    }
}

/// A release's only pack.
pub struct Pack(pub Vec<u8>);

impl Default for Pack {
    fn default() -> Self {
        Self(PACK_HEADER.into())
    }
}

impl FrameSink for Pack {
    fn append(&mut self, frame: &[u8]) -> io::Result<Location> {
        let location = Location { offset: self.0.len() as u64, length: frame.len() as u32 };
        self.0.extend(frame);
        Ok(location)
    }
}

/// For a parser that wants a path.
pub struct MemoryFile(std::fs::File);

impl MemoryFile {
    pub fn new(content: &[u8]) -> Self {
        let file = rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        let mut file = std::fs::File::from(file);
        std::io::Write::write_all(&mut file, content).unwrap();
        Self(file)
    }

    pub fn path(&self) -> std::path::PathBuf {
        format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&self.0)).into()
    }
}
