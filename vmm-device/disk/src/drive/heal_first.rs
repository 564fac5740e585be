//! Has ranges of a drive's disk repaired ahead of the healer.

use std::ops::Range;

use rekindle_format::{BLOCK_BYTES, FANOUT, Slots};

use crate::drive::DriveHandle;
use crate::drive::session::Session;
use crate::protocol::{Refusal, Request, Response, Scope};

impl DriveHandle {
    /// Blocks until those of the drive's `bytes` that lie in the image are right in the disk file.
    pub fn heal_first(&self, bytes: Range<u64>) -> Result<(), Refusal> {
        let mut target = self.boot_image().target;
        target.request.is_drive = false;
        let mut session = Session::open(&target)?;
        let end = bytes.end.div_ceil(BLOCK_BYTES).min(session.geometry.blocks());
        let mut block = bytes.start / BLOCK_BYTES;
        while block < end {
            let span = block / FANOUT;
            let last = (end - span * FANOUT).min(FANOUT);
            let slots = Slots::range((block % FANOUT) as usize..last as usize);
            match session.call(span, Request::Repair { span, slots, scope: Scope::Ahead }) {
                Ok(Response::Repaired { failure: Some(why), .. }) | Err(why) => {
                    return Err(Refusal::failed(why).about(session.release()));
                }
                Ok(_) => block = (span + 1) * FANOUT,
            }
        }
        Ok(())
    }
}
