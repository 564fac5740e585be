//! A file that the daemon writes, which is usable even if it could not be made.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rekindle_disk::Storage;
use rekindle_disk::os::HostFile;
use rustix::fs::MemfdFlags;

/// A file that may be read-only, or absent and therefore empty. Then each write says why.
pub(crate) struct StateFile {
    host: HostFile,
    unwritable: Option<String>,
}

impl StateFile {
    pub(crate) fn new(
        writable: io::Result<File>,
        read_only: impl FnOnce() -> Option<File>,
    ) -> io::Result<Arc<Self>> {
        let unwritable = writable.as_ref().err().map(io::Error::to_string);
        let file = match writable.ok().or_else(read_only) {
            Some(file) => file,
            None => rustix::fs::memfd_create("absent", MemfdFlags::CLOEXEC)?.into(),
        };
        Ok(Arc::new(Self { host: HostFile::new(file), unwritable }))
    }

    pub(crate) fn read_only(file: Option<File>) -> io::Result<Arc<Self>> {
        Self::new(Err(ErrorKind::PermissionDenied.into()), || file)
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.unwritable.is_none()
    }

    pub(crate) fn file(&self) -> &File {
        self.host.file()
    }

    pub(crate) fn is_device(&self) -> bool {
        self.host.is_device()
    }

    /// The same file, read-only, with a position and locks of its own.
    pub(crate) fn reopen(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", self.file().as_raw_fd()))
    }

    fn writable(&self) -> io::Result<&HostFile> {
        self.unwritable.as_deref().map_or(Ok(&self.host), |why| Err(io::Error::other(why)))
    }
}

impl Storage for StateFile {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.host.read(buffer, offset)
    }

    fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.host.read_ready(buffer, offset)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.writable()?.write(data, offset)
    }

    fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        self.writable()?.zero(offset, len)
    }

    fn sync(&self) -> io::Result<()> {
        self.writable().map_or(Ok(()), Storage::sync)
    }

    fn next_data(&self, offset: u64) -> u64 {
        self.host.next_data(offset)
    }

    fn size(&self) -> io::Result<u64> {
        self.host.size()
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.writable()?.resize(size)
    }
}
