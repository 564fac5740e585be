//! Reads all of a drive or a stream, verified, and blocks meanwhile.

use std::io;

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, FANOUT, is_zero};

use crate::drive::VerifiedDrive;
use crate::protocol::Refusal;
use crate::{Disk, IoRequest, Op};

pub(crate) const SPAN_BYTES: u64 = FANOUT * BLOCK_BYTES;

pub(crate) struct Read {
    offset: u64,
    data: Vec<u8>,
}

impl IoRequest for Read {
    fn op(&self) -> Op {
        Op::Read { offset: self.offset, len: self.data.len() as u64 }
    }

    fn put(&mut self, at: u64, data: &[u8]) -> io::Result<()> {
        self.data[at as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn get(&mut self, _at: u64, _data: &mut [u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl VerifiedDrive<Read> {
    /// Visits the runs of blocks that are not zeros among the first `size` bytes, with their offsets.
    pub(crate) fn each_run(
        &mut self,
        size: u64,
        mut visit: impl FnMut(u64, &[u8]) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        for span in 0..size.div_ceil(SPAN_BYTES) {
            if self.reader.is_zero(span) {
                continue;
            }
            let offset = span * SPAN_BYTES;
            let data = self.read(offset, (size - offset).min(SPAN_BYTES) as usize)?;
            let is_data: Vec<_> = data.chunks(BLOCK_SIZE).map(|block| !is_zero(block)).collect();
            let mut start = 0;
            for run in is_data.chunk_by(PartialEq::eq) {
                let end = data.len().min(start + run.len() * BLOCK_SIZE);
                if run[0] {
                    visit(offset + start as u64, &data[start..end])?;
                }
                start = end;
            }
        }
        Ok(())
    }

    fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, Refusal> {
        let mut done = Vec::new();
        self.submit(Read { offset, data: vec![0; len] }, &mut done);
        loop {
            if let Some((read, result)) = done.pop() {
                let failed = |why| Refusal::failed(why).about(self.link.release());
                return result.map(|()| read.data).map_err(failed);
            }
            self.link.waker.wait(None);
            self.poll(&mut done);
        }
    }
}
