//! [`Storage`] on a real file or block device. Files are never mapped: one that is cut short or
//! goes bad must give an error, not a signal.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, MemfdFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags};

use crate::Storage;

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
const SECTOR: u64 = 512;
/// Unless it is set, a fiftieth of a file system is kept free, and no more than this.
const MOST_KEPT_FREE: u64 = 1 << 30;

#[derive(Debug)]
pub struct HostFile {
    file: File,
    is_device: bool,
    in_memory: bool,
    /// Why it could not be opened for writing. Each write then says so.
    unwritable: Option<String>,
}

impl HostFile {
    pub fn new(file: File) -> Self {
        let is_device = file.metadata().is_ok_and(|meta| meta.file_type().is_block_device());
        // A device's node lies on a file system in memory, but its data does not.
        let in_memory =
            !is_device && rustix::fs::fstatfs(&file).is_ok_and(|fs| fs.f_type == TMPFS_MAGIC);
        Self { file, is_device, in_memory, unwritable: None }
    }

    /// The `writable` file, or else the `read_only` one, or else an empty one.
    pub fn best_of(
        writable: io::Result<File>,
        read_only: impl FnOnce() -> Option<File>,
    ) -> io::Result<Arc<Self>> {
        let unwritable = writable.as_ref().err().map(io::Error::to_string);
        let file = match writable.ok().or_else(read_only) {
            Some(file) => file,
            None => rustix::fs::memfd_create("absent", MemfdFlags::CLOEXEC)?.into(),
        };
        Ok(Arc::new(Self { unwritable, ..Self::new(file) }))
    }

    pub fn read_only(file: Option<File>) -> io::Result<Arc<Self>> {
        Self::best_of(Err(ErrorKind::PermissionDenied.into()), || file)
    }

    pub fn is_writable(&self) -> bool {
        self.unwritable.is_none()
    }

    /// The same file, read-only, with a position and locks of its own.
    pub fn reopen(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn is_device(&self) -> bool {
        self.is_device
    }

    /// The bytes that it takes on its file system.
    pub fn allocated(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.blocks() * SECTOR)
    }

    /// The free bytes of its file system, less those that are to stay free.
    pub fn room_above(&self, keep_free: Option<u64>) -> io::Result<u64> {
        let system = rustix::fs::fstatvfs(&self.file)?;
        let bytes = |blocks: u64| blocks.saturating_mul(system.f_frsize);
        let kept = keep_free.unwrap_or((bytes(system.f_blocks) / 50).min(MOST_KEPT_FREE));
        // Some file systems, such as a tmpfs with no limit, give no figures.
        Ok(if system.f_blocks == 0 {
            u64::MAX
        } else {
            bytes(system.f_bavail).saturating_sub(kept)
        })
    }

    fn writable(&self) -> io::Result<&File> {
        self.unwritable.as_deref().map_or(Ok(&self.file), |why| Err(io::Error::other(why)))
    }

    fn write_zeros(&self, offset: u64, len: u64) -> io::Result<()> {
        let zeros = vec![0; len.min(64 << 10) as usize];
        (0..len).step_by(zeros.len().max(1)).try_for_each(|done| {
            self.write(&zeros[..(len - done).min(zeros.len() as u64) as usize], offset + done)
        })
    }
}

fn fill(
    buffer: &mut [u8],
    offset: u64,
    read: impl Fn(&mut [u8], u64) -> io::Result<usize>,
) -> io::Result<usize> {
    let mut done = 0;
    while done < buffer.len() {
        match read(&mut buffer[done..], offset + done as u64) {
            Ok(0) => break,
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}

impl Storage for HostFile {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        fill(buffer, offset, |buffer, offset| self.file.read_at(buffer, offset))
    }

    fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if self.in_memory {
            return self.read(buffer, offset);
        }
        fill(buffer, offset, |buffer, offset| {
            let buffers = &mut [IoSliceMut::new(buffer)];
            rustix::io::preadv2(&self.file, buffers, offset, ReadWriteFlags::NOWAIT).map_err(
                |errno| match errno {
                    Errno::OPNOTSUPP | Errno::NOSYS => ErrorKind::Unsupported.into(),
                    errno => errno.into(),
                },
            )
        })
    }

    fn read_together(&self, buffer: &mut [u8], ranges: &[Range<u64>]) -> u64 {
        if self.in_memory { 0 } else { crate::os::ring::read(&self.file, buffer, ranges) }
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.writable()?.write_all_at(data, offset)
    }

    fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        if self.is_device && !(offset | len).is_multiple_of(SECTOR) {
            return self.write_zeros(offset, len);
        }
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match rustix::fs::fallocate(self.writable()?, punch, offset, len) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL) => self.write_zeros(offset, len),
            result => Ok(result?),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.writable().map_or(Ok(()), File::sync_data)
    }

    fn is_deleted(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.nlink() == 0)
    }

    fn next_data(&self, offset: u64) -> u64 {
        match rustix::fs::seek(&self.file, SeekFrom::Data(offset)) {
            Ok(next) => next,
            Err(Errno::NXIO) => u64::MAX,
            Err(_) => offset,
        }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(rustix::fs::seek(&self.file, SeekFrom::End(0))?)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        let file = self.writable()?;
        if self.is_device { Ok(()) } else { file.set_len(size) }
    }
}
