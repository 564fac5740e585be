//! Keeps an overlay within its quota, and its file system from filling up.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use rekindle_disk::HostFile;
use rekindle_format::BLOCK_BYTES;
use rekindle_proto::ByteSize;

/// Others write to the same file system, so it is looked at again after this much.
const LOOK_EVERY: u64 = 4 << 20;

pub(crate) struct Quota {
    pub(crate) file: Arc<HostFile>,
    pub(crate) limit: Option<u64>,
    pub(crate) keep_free: Option<u64>,
}

impl Quota {
    /// Says whether the overlay's file may take a write at an offset, of a length.
    pub(crate) fn into_guard(self) -> impl FnMut(u64, u64) -> io::Result<()> + Send {
        let mut allowance = 0;
        move |offset, len| {
            let cost = len.next_multiple_of(BLOCK_BYTES);
            if allowance < cost {
                // Overwriting takes no more space, so a guest at its quota can still work.
                if self.file.is_allocated(offset, len) {
                    return Ok(());
                }
                allowance = self.room(cost)?.min(LOOK_EVERY).max(cost);
            }
            allowance -= cost;
            Ok(())
        }
    }

    fn room(&self, needed: u64) -> io::Result<u64> {
        let free = self.file.room_above(self.keep_free)?;
        if free < needed {
            let why = "No space left on device, but for what is kept free";
            return Err(io::Error::new(ErrorKind::StorageFull, why));
        }
        let Some(limit) = self.limit else { return Ok(free) };
        let left = limit.saturating_sub(self.file.allocated()?);
        if left < needed {
            let why = format!("the overlay has reached its quota of {}", ByteSize(limit));
            return Err(io::Error::new(ErrorKind::QuotaExceeded, why));
        }
        Ok(left.min(free))
    }
}
