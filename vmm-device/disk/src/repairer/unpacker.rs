//! Unpacks and hashes the blocks of a fetch. For a large one a helper thread does that, ahead of the
//! caller, who stores them. The helper only computes and lives within one call, so the outcome is
//! the same with or without it.

use std::sync::Mutex;
use std::sync::mpsc::sync_channel;
use std::{io, thread};

use rekindle_format::{Block, Decompressor, Digest, Slots, hash_blocks};

use crate::repairer::fetcher::Frame;
use crate::{BlockBuffer, lock};

/// Blocks are hashed and written this many at a time.
pub(super) const GROUP: usize = 64;
const BUFFERS: usize = 3;

/// A block as it arrived.
pub(super) struct Packed<'a> {
    pub(super) frame: &'a Frame,
    pub(super) digest: Digest,
    pub(super) bytes: &'a [u8],
}

pub(super) struct Unpacker([BlockBuffer; BUFFERS]);

impl Default for Unpacker {
    fn default() -> Self {
        Self(std::array::from_fn(|_| BlockBuffer::new(GROUP)))
    }
}

impl Unpacker {
    /// Gives `store` each group in order, with its blocks and the positions of those that are right.
    pub(super) fn each_group(
        &mut self,
        zstd: &Mutex<Decompressor>,
        blocks: &[Packed],
        mut store: impl FnMut(&[Packed], &[Block], Slots),
    ) {
        if blocks.len() < 2 * GROUP || self.with_helper(zstd, blocks, &mut store).is_err() {
            for group in blocks.chunks(GROUP) {
                let right = unpack(zstd, group, &mut self.0[0]);
                store(group, &self.0[0], right);
            }
        }
    }

    /// Fails, with nothing stored, if no thread can be started.
    fn with_helper(
        &mut self,
        zstd: &Mutex<Decompressor>,
        blocks: &[Packed],
        store: &mut impl FnMut(&[Packed], &[Block], Slots),
    ) -> io::Result<()> {
        thread::scope(|scope| {
            let (give_back, empty) = sync_channel(BUFFERS);
            let (hand_over, filled) = sync_channel(BUFFERS);
            let buffers = self.0.iter_mut();
            thread::Builder::new().name("unpack".to_owned()).spawn_scoped(scope, move || {
                blocks.chunks(GROUP).zip(buffers.chain(empty)).all(|(group, buffer)| {
                    hand_over.send((group, unpack(zstd, group, buffer), buffer)).is_ok()
                })
            })?;
            for (group, right, buffer) in filled {
                store(group, buffer, right);
                // After the last group, nobody takes it.
                let _ = give_back.send(buffer);
            }
            Ok(())
        })
    }
}

fn unpack(zstd: &Mutex<Decompressor>, group: &[Packed], buffer: &mut [Block]) -> Slots {
    let mut zstd = lock(zstd);
    let whole: Slots =
        (0..group.len()).filter(|&at| zstd.unpack(group[at].bytes, &mut buffer[at])).collect();
    let mut found = [Digest::ZERO_BLOCK; GROUP];
    hash_blocks(whole.iter().map(|at| (at, &buffer[at])), &mut found);
    whole.iter().filter(|&at| found[at] == group[at].digest).collect()
}

#[cfg(test)]
mod tests {
    use rekindle_format::{BLOCK_SIZE, Compressor, Location};

    use super::*;
    use crate::repairer::fetcher::Content;

    #[test]
    fn each_block_comes_once_and_in_order_and_only_right_ones_count() {
        let block =
            |number: usize| -> Block { std::array::from_fn(|at| (at / (number + 1)) as u8) };
        let mut compressor = Compressor::new(1, None).unwrap();
        let count = 2 * BUFFERS * GROUP + 1;
        let bytes = Vec::from_iter((0..count).map(|number| match number % 7 {
            0 => b"no frame".to_vec(),
            1 => compressor.frame(&[1; BLOCK_SIZE]).unwrap(),
            _ => compressor.frame(&block(number)).unwrap(),
        }));
        let location = Location { offset: 0, length: 0 };
        let frame = &Frame { location, content: Content::Block(Digest::ZERO_BLOCK) };
        let packed = Vec::from_iter(bytes.iter().enumerate().map(|(number, bytes)| Packed {
            frame,
            digest: Digest::of(&block(number)),
            bytes,
        }));
        let zstd = Mutex::new(Decompressor::new(None).unwrap());
        for count in [0, 1, 2 * GROUP - 1, 2 * GROUP, count] {
            let mut got = Vec::new();
            Unpacker::default().each_group(&zstd, &packed[..count], |group, blocks, right| {
                got.extend((0..group.len()).map(|at| right.contains(at).then_some(blocks[at])));
            });
            let expected = (0..count).map(|number| (number % 7 > 1).then(|| block(number)));
            assert!(got.into_iter().eq(expected), "{count} blocks");
        }
    }
}
