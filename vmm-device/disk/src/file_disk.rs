//! A plain drive: a file or a block device, read and written in place, and not verified.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use rekindle_format::Digest;
use rustix::fs::OFlags;

use crate::os::HostFile;
use crate::{Completed, Disk, DiskError, IoRequest, Op, SharedStorage, Storage};

const SECTOR: u64 = 512;
const CHUNK: u64 = 128 << 10;

/// Every request finishes within [`Disk::submit`].
pub struct FileDisk {
    file: HostFile,
    size: u64,
    read_only: bool,
    buffer: Vec<u8>,
    /// Linux reports a failed write-back once and forgets the data, so no later flush is honest.
    flush_failed: bool,
}

impl FileDisk {
    /// Bytes after the last whole sector are not part of the drive.
    pub fn open(path: &Path, read_only: bool) -> io::Result<Self> {
        // Without NONBLOCK, opening a FIFO would wait for its other end.
        let flags = OFlags::NONBLOCK.bits().cast_signed();
        let file = File::options().read(true).write(!read_only).custom_flags(flags).open(path)?;
        let kind = file.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            let cause = "it is neither a file nor a block device";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        let file = HostFile::new(file);
        let size = file.size()? / SECTOR * SECTOR;
        Ok(Self { file, size, read_only, buffer: Vec::new(), flush_failed: false })
    }

    fn execute(&mut self, request: &mut impl IoRequest) -> Result<(), DiskError> {
        match request.op() {
            Op::Write { .. } | Op::Zero { .. } if self.read_only => Err(DiskError::ReadOnly),
            Op::Read { offset, len } | Op::Write { offset, len } | Op::Zero { offset, len }
                if offset.checked_add(len).is_none_or(|end| end > self.size) =>
            {
                Err(DiskError::OutOfRange)
            }
            Op::Read { offset, len } => self.each_chunk(len, |file, at, chunk| {
                file.read_exact_at(chunk, offset + at).map_err(DiskError::Storage)?;
                request.put(at, chunk).map_err(DiskError::Buffer)
            }),
            Op::Write { offset, len } => self.each_chunk(len, |file, at, chunk| {
                request.get(at, chunk).map_err(DiskError::Buffer)?;
                file.write_all_at(chunk, offset + at).map_err(DiskError::Storage)
            }),
            Op::Zero { offset, len } => self.file.zero(offset, len).map_err(DiskError::Storage),
            Op::Flush => self.flush().map_err(DiskError::Storage),
        }
    }

    fn each_chunk(
        &mut self,
        len: u64,
        mut visit: impl FnMut(&File, u64, &mut [u8]) -> Result<(), DiskError>,
    ) -> Result<(), DiskError> {
        self.buffer.resize(self.buffer.len().max(len.min(CHUNK) as usize), 0);
        (0..len).step_by(CHUNK as usize).try_for_each(|at| {
            visit(self.file.file(), at, &mut self.buffer[..(len - at).min(CHUNK) as usize])
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.flush_failed {
            return Err(io::Error::other("an earlier flush failed, so writes may be lost"));
        }
        if self.read_only {
            return Ok(());
        }
        self.file.sync().inspect_err(|_| self.flush_failed = true)
    }
}

impl<R: IoRequest> Disk<R> for FileDisk {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_only(&self) -> bool {
        self.read_only
    }

    fn submit(&mut self, mut request: R, done: &mut Completed<R>) {
        let outcome = self.execute(&mut request);
        done.push((request, outcome));
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn poll(&mut self, _done: &mut Completed<R>) {}

    fn abandon(&mut self) {}

    fn freeze(&mut self, _layer: Option<SharedStorage>) -> io::Result<Option<Digest>> {
        self.flush().map(|()| None)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::Buffered;

    fn run(disk: &mut FileDisk, op: Op, data: Vec<u8>) -> Result<Vec<u8>, DiskError> {
        let mut request = Buffered(op, data);
        disk.execute(&mut request).map(|()| request.1)
    }

    #[test]
    fn it_behaves_as_an_array_of_bytes() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut model = vec![7; 1 << 20];
        fs::write(&file, &model).unwrap();
        let mut disk = FileDisk::open(file.path(), false).unwrap();
        for _ in 0..200 {
            let offset = rng.u64(..1024) * SECTOR;
            let len = rng.u64(..1024) * SECTOR;
            let part = &mut model[offset as usize..][..len as usize];
            if rng.bool() {
                rng.fill(part);
                run(&mut disk, Op::Write { offset, len }, part.to_vec()).unwrap();
            } else if rng.bool() {
                part.fill(0);
                run(&mut disk, Op::Zero { offset, len }, Vec::new()).unwrap();
            } else {
                let read = run(&mut disk, Op::Read { offset, len }, vec![1; part.len()]).unwrap();
                assert!(read == part);
            }
        }
        run(&mut disk, Op::Flush, Vec::new()).unwrap();
        assert!(fs::read(&file).unwrap() == model);
    }

    #[test]
    fn it_refuses_what_the_file_cannot_give() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, [7; 1500]).unwrap();
        let mut disk = FileDisk::open(file.path(), true).unwrap();
        let mut run = |op| run(&mut disk, op, vec![0; 512]);
        assert!(matches!(run(Op::Read { offset: 1024, len: 1 }), Err(DiskError::OutOfRange)));
        assert!(matches!(run(Op::Read { offset: u64::MAX, len: 1 }), Err(DiskError::OutOfRange)));
        assert!(matches!(run(Op::Zero { offset: 0, len: 512 }), Err(DiskError::ReadOnly)));
        file.as_file().set_len(600).unwrap();
        assert!(matches!(run(Op::Read { offset: 512, len: 512 }), Err(DiskError::Storage(_))));
    }

    #[test]
    fn a_fifo_or_a_folder_is_refused_at_once() {
        let folder = tempfile::tempdir().unwrap();
        let fifo = folder.path().join("fifo");
        rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, 0o600.into()).unwrap();
        for path in [&fifo, folder.path()] {
            let error = FileDisk::open(path, true).err().unwrap();
            assert_eq!(error.to_string(), "it is neither a file nor a block device");
        }
    }
}
