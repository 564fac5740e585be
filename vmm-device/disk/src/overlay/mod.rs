//! One VM's writes, in a sparse file laid over the image. `docs/state.md` has the layout.
//!
//! A block is in the overlay once its bit is set in the map, and bits are never cleared. A bit
//! reaches the disk only after the data that it points to, so a crash shows either the write or
//! what was there before. A damaged map gives errors, never the block from underneath.

mod header;
mod layer;
mod map;

use std::io;

use rekindle_format::{BLOCK_BYTES, FANOUT, Slots};

pub use header::Binding;
use header::Header;
use map::{BLOCKS_PER_GROUP, Map};

use crate::SharedStorage;

pub const MAX_DRIVE_SIZE: u64 = 4 << 40;

#[derive(Debug, thiserror::Error)]
pub enum OverlayError {
    #[error("it is not a Rekindle overlay, or its header is damaged")]
    NotAnOverlay,
    #[error("it needs a newer Rekindle: it has format version {0}")]
    Version(u32),
    #[error("it needs a newer Rekindle: it uses features {0:#x}")]
    Features(u32),
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("a drive of {0} bytes is smaller than its image or larger than 4 TiB")]
    Size(u64),
    #[error("it already has {has} bytes, and cannot shrink to {asked}")]
    Shrink { has: u64, asked: u64 },
    #[error(transparent)]
    Io(#[from] io::Error),
}

type Guard = Box<dyn FnMut(u64, u64) -> io::Result<()> + Send>;

pub struct Overlay {
    file: SharedStorage,
    header: Header,
    map: Map,
    durable: bool,
    /// After a failed sync the kernel may have dropped writes, and would not say so twice.
    sync_failed: bool,
    guard: Option<Guard>,
    /// A snapshot's frozen overlay, which shows where this one has nothing.
    beneath: Option<Box<Overlay>>,
}

impl Overlay {
    /// Lays out an empty `file`. The drive's `size` is rounded up to whole sectors, and `id` is
    /// random. Unless the overlay is `durable`, flushes do nothing.
    pub fn create(
        file: SharedStorage,
        binding: Binding,
        size: u64,
        id: [u8; 16],
        durable: bool,
    ) -> Result<Self, OverlayError> {
        let header = Header { size: drive_size(size, &binding)?, binding, id };
        file.resize(map::file_size(header.size))?;
        let map = Map::create(&*file, id)?;
        header.write(&*file)?;
        let mut overlay =
            Self { file, header, map, durable, sync_failed: false, guard: None, beneath: None };
        overlay.sync()?;
        Ok(overlay)
    }

    pub fn open(file: SharedStorage) -> Result<Self, OverlayError> {
        let header = Header::read(&*file)?;
        if file.size()? < map::file_size(header.size) {
            return Err(OverlayError::Damaged("it is cut short"));
        }
        let map = Map::open(&*file, header.id)?;
        Ok(Self {
            file,
            header,
            map,
            durable: true,
            sync_failed: false,
            guard: None,
            beneath: None,
        })
    }

    /// Has `guard` approve each write of data, by its offset in the file and its length. The map is
    /// exempt, so that what was written can always be flushed.
    pub fn guard_writes(&mut self, guard: impl FnMut(u64, u64) -> io::Result<()> + Send + 'static) {
        self.guard = Some(Box::new(guard));
    }

    pub fn binding(&self) -> &Binding {
        &self.header.binding
    }

    /// The size of the drive.
    pub fn size(&self) -> u64 {
        self.header.size
    }

    pub fn grow(&mut self, size: u64) -> Result<(), OverlayError> {
        let size = drive_size(size, self.binding())?;
        if size < self.size() {
            return Err(OverlayError::Shrink { has: self.size(), asked: size });
        }
        if size > self.size() {
            // The file is long enough before the header says so.
            self.file.resize(map::file_size(size))?;
            self.sync()?;
            self.header.size = size;
            self.header.write(&*self.file)?;
            self.sync()?;
        }
        Ok(())
    }

    /// The blocks of `span` that the overlay holds, or the layer beneath it.
    pub fn held(&mut self, span: u64) -> io::Result<Slots> {
        let beneath = self.beneath.as_mut().map_or(Ok(Slots::NONE), |layer| layer.held(span))?;
        Ok(self.own(span)? | beneath)
    }

    fn own(&mut self, span: u64) -> io::Result<Slots> {
        self.check()?;
        self.map.get(&*self.file, span)
    }

    /// Reads from blocks of one span that the overlay holds.
    pub(crate) fn read(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self.beneath {
            Some(_) => self.read_stacked(buffer, offset),
            None => self.read_own(buffer, offset),
        }
    }

    fn read_own(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        if self.file.read(buffer, map::data_offset(offset))? < buffer.len() {
            return Err(io::Error::other("the overlay has been cut short"));
        }
        Ok(())
    }

    /// Writes within one span. A block that the overlay does not hold must be written whole.
    pub(crate) fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        if let Some(guard) = &mut self.guard {
            guard(map::data_offset(offset), data.len() as u64)?;
        }
        self.change(offset, data.len() as u64, |file, at| file.write(data, at))
    }

    /// Like [`Overlay::write`], of zeros that take no space.
    pub(crate) fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.change(offset, len, |file, at| file.zero(at, len))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if self.durable { self.store_map() } else { Ok(()) }
    }

    fn change(
        &mut self,
        offset: u64,
        len: u64,
        apply: impl FnOnce(&SharedStorage, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.map.is_full() {
            self.store_map()?;
        }
        let (first, end) = (offset / BLOCK_BYTES, (offset + len).div_ceil(BLOCK_BYTES));
        debug_assert_eq!(first / BLOCKS_PER_GROUP, (end - 1) / BLOCKS_PER_GROUP);
        let span = first / FANOUT;
        // A damaged map stops the write before it changes anything.
        self.own(span)?;
        if self.beneath.is_some() {
            for edge in [offset, offset + len].into_iter().filter(|at| at % BLOCK_BYTES != 0) {
                self.copy_up(edge / BLOCK_BYTES)?;
            }
        }
        apply(&self.file, map::data_offset(offset))?;
        let slot = |block: u64| (block - span * FANOUT) as usize;
        self.map.set(&*self.file, span, Slots::range(slot(first)..slot(end)))
    }

    fn store_map(&mut self) -> io::Result<()> {
        self.check()?;
        // 1. The data, and the map sectors that nothing points to yet.
        self.map.write_new_sectors(&*self.file)?;
        self.sync()?;
        // 2. What makes them count: sectors that were there before, and the directory.
        if self.map.is_dirty() {
            self.map.write_pointers(&*self.file)?;
            self.sync()?;
            self.map.mark_clean();
        }
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        if !self.durable {
            return Ok(());
        }
        self.file.sync().inspect_err(|_| self.sync_failed = true)
    }

    fn check(&self) -> io::Result<()> {
        if self.sync_failed {
            return Err(io::Error::other("the overlay lost writes in an earlier flush"));
        }
        Ok(())
    }
}

fn drive_size(size: u64, binding: &Binding) -> Result<u64, OverlayError> {
    if !(binding.image_size.max(1)..=MAX_DRIVE_SIZE).contains(&size) {
        return Err(OverlayError::Size(size));
    }
    Ok(size.next_multiple_of(map::SECTOR as u64))
}

#[cfg(test)]
mod tests;
