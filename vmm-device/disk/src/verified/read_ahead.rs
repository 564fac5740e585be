//! Guesses which blocks a guest reads next, so that they are repaired before it asks.
//!
//! It asks for nothing until damage has been seen, and stops when its guesses find none: reads of
//! a sound disk never involve the daemon.

use std::ops::Range;

use crate::protocol::MAX_BLOCKS_PER_REQUEST;

const STREAMS: usize = 4;
const MAX_WINDOW: u64 = 1024;
/// How many guesses in a row may find nothing wrong.
const CREDIT: u8 = 16;

/// Reads that each began where the last one ended.
#[derive(Clone, Default)]
struct Stream {
    read: Range<u64>,
    /// Blocks that have not been asked for yet, and should be.
    due: Range<u64>,
}

#[derive(Default)]
pub(crate) struct ReadAhead {
    /// The most recently used comes first.
    streams: [Stream; STREAMS],
    credit: u8,
}

impl ReadAhead {
    pub(crate) fn observe(&mut self, read: Range<u64>) {
        let continues = |stream: &Stream| !stream.read.is_empty() && stream.read.end == read.start;
        let found = self.streams.iter().position(continues);
        self.streams[..=found.unwrap_or(STREAMS - 1)].rotate_right(1);
        let stream = &mut self.streams[0];
        // The disk itself asks for the first part of a request.
        let requested = read.end.min(read.start + MAX_BLOCKS_PER_REQUEST as u64);
        if found.is_none() {
            *stream = Stream { due: requested..read.end, read };
            return;
        }
        stream.read.end = read.end;
        stream.due.start = stream.due.start.max(requested);
        let window = (read.end - stream.read.start).min(MAX_WINDOW);
        // Half a window at a time makes for few, large fetches.
        if stream.due.end < read.end + window / 2 {
            stream.due.end = read.end + window;
        }
    }

    pub(crate) fn saw_damage(&mut self) {
        self.credit = CREDIT;
    }

    pub(crate) fn guessed(&mut self, found_damage: bool) {
        self.credit = if found_damage { CREDIT } else { self.credit.saturating_sub(1) };
    }

    /// What is due in the stream that read `block`. The caller takes from the front of it.
    pub(crate) fn due(&mut self, block: u64) -> Option<&mut Range<u64>> {
        let stream = self.streams.iter_mut().find(|stream| stream.read.contains(&block))?;
        (self.credit > 0 && !stream.due.is_empty()).then_some(&mut stream.due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sequential_reads_of_a_damaged_disk_look_ahead() {
        let mut ahead = ReadAhead::default();
        ahead.observe(0..8);
        ahead.observe(8..16);
        assert_eq!(ahead.due(8), None);
        ahead.saw_damage();
        ahead.observe(500..501);
        assert_eq!(ahead.due(500), None);
        assert_eq!(ahead.due(8), Some(&mut (16..32)));
        (0..CREDIT).for_each(|_| ahead.guessed(false));
        assert_eq!(ahead.due(8), None);
    }

    #[test]
    fn the_window_grows_to_a_limit() {
        let mut ahead = ReadAhead::default();
        ahead.saw_damage();
        (0..1000).for_each(|n| ahead.observe(n * 32..n * 32 + 32));
        let end = ahead.due(31_999).unwrap().end;
        assert!((32_000 + MAX_WINDOW / 2..=32_000 + MAX_WINDOW).contains(&end));
    }
}
