//! Reads boot files into guest memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use vm_memory::bitmap::BitmapSlice;
use vm_memory::{ReadVolatile, VolatileMemoryError, VolatileSlice};

/// Fills each buffer or fails. Guest memory takes a short read for the end of the file, but network
/// file systems give short reads all the time.
pub struct WholeReads<'a>(pub &'a File);

impl ReadVolatile for WholeReads<'_> {
    fn read_volatile<B: BitmapSlice>(
        &mut self,
        buffer: &mut VolatileSlice<B>,
    ) -> Result<usize, VolatileMemoryError> {
        self.0.read_exact_volatile(buffer).map(|()| buffer.len())
    }
}

impl Read for WholeReads<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Seek for WholeReads<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.seek(position)
    }
}
