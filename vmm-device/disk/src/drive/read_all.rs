//! Reads all of a drive or a stream, verified, and blocks meanwhile.

use rekindle_format::{BLOCK_SIZE, SPAN_BYTES, is_zero};

use crate::drive::VerifiedDrive;
use crate::protocol::Refusal;
use crate::{Buffered, Disk, Op};

impl VerifiedDrive<Buffered> {
    /// Visits the runs of blocks that are not zeros among the first `size` bytes, with their offsets.
    pub(crate) fn each_run(
        &mut self,
        size: u64,
        mut visit: impl FnMut(u64, &[u8]) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        for span in 0..size.div_ceil(SPAN_BYTES) {
            if self.disk.is_zero(span) {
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
        self.submit(Buffered(Op::Read { offset, len: len as u64 }, vec![0; len]), &mut done);
        loop {
            if let Some((Buffered(_, data), result)) = done.pop() {
                let failed = |why| Refusal::failed(why).about(self.session.release());
                return result.map(|()| data).map_err(failed);
            }
            self.session.poller.wait(None);
            self.poll(&mut done);
        }
    }
}
