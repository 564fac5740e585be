//! A fetch that is under way. Its frames are used as they arrive, so one that breaks off loses
//! nothing.

use std::collections::VecDeque;
use std::time::Instant;

use rekindle_format::BLOCK_BYTES;

use super::frame::{Frame, Urgency};
use crate::congestion::Transfer;

pub(crate) struct PendingFetch {
    pub(crate) origin: usize,
    pub(crate) urgency: Urgency,
    /// Whether a frame of it has been right.
    pub(crate) is_of_use: bool,
    pub(super) transfer: Transfer,
    /// The origin was failing when this began.
    pub(super) is_probe: bool,
    /// Those that have not arrived whole, in order.
    pub(super) frames: VecDeque<Frame>,
    /// What has arrived of them, from `position` in the packs laid end to end.
    pub(super) buffer: Vec<u8>,
    pub(super) position: u64,
    pub(super) size: u64,
    pub(super) received: u64,
    /// When the last whole block's worth of bytes had come.
    pub(super) advanced_at: Instant,
    /// The same two for bytes before the range, from an origin that sends whole packs.
    pub(super) skipped: u64,
    pub(super) neared_at: Instant,
}

impl PendingFetch {
    pub(crate) fn skip(&mut self, now: Instant, count: u64) {
        let before = self.skipped;
        self.skipped += count;
        self.transfer.receive(now, count, false);
        if self.skipped / BLOCK_BYTES > before / BLOCK_BYTES {
            self.neared_at = now;
        }
    }

    /// Takes the reply's next bytes, and gives `take` the frames that they complete.
    pub(crate) fn receive(
        &mut self,
        now: Instant,
        bytes: &[u8],
        take: impl FnOnce(&[(Frame, &[u8])]) -> bool,
    ) {
        let before = self.received;
        self.received += bytes.len() as u64;
        self.transfer.receive(now, bytes.len() as u64, true);
        if self.received / BLOCK_BYTES > before / BLOCK_BYTES {
            self.advanced_at = now;
        }
        let mut joined = std::mem::take(&mut self.buffer);
        let bytes = if joined.is_empty() {
            bytes
        } else {
            joined.extend_from_slice(bytes);
            &joined
        };
        let start = self.position;
        let end = start + bytes.len() as u64;
        let at = |offset: u64| (offset - start) as usize;
        let mut whole = Vec::new();
        while let Some(frame) = self.frames.pop_front_if(|frame| frame.location.end() <= end) {
            whole.push((frame, &bytes[at(frame.location.offset)..at(frame.location.end())]));
        }
        self.position = self.frames.front().map_or(end, |next| next.location.offset.min(end));
        self.buffer = bytes[at(self.position)..].to_vec();
        self.is_of_use |= take(&whole);
    }
}
