//! Frozen overlays, for snapshots. A layer is an overlay that is never written again, so any number of
//! clones can lay their own over it.

use std::io;
use std::ops::Range;

use rekindle_format::overlay::layout::data_offset;
use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Digest, FANOUT, SPAN_BYTES, Slots, is_zero};

use super::{Extent, Overlay, OverlayError};
use crate::SharedStorage;

impl Overlay {
    /// Tells this overlay from every other.
    pub fn identity(&self) -> Digest {
        self.header.identity()
    }

    /// Copies all that it holds to the empty `file`, durably. Returns the copy's identity.
    pub fn freeze(&mut self, file: SharedStorage, id: [u8; 16]) -> Result<Digest, OverlayError> {
        let mut layer = Self::create(file, self.binding().clone(), self.size(), id, true)?;
        self.copy_to(&mut layer)?;
        Ok(layer.identity())
    }

    /// `other` is empty, and no smaller.
    pub fn copy_to(&mut self, other: &mut Self) -> io::Result<()> {
        let mut buffer = vec![0; SPAN_BYTES as usize];
        for span in 0..self.size().div_ceil(SPAN_BYTES) {
            for run in self.held(span)?.runs() {
                let mut offset = span * SPAN_BYTES + run.start as u64 * BLOCK_BYTES;
                let data = &mut buffer[..run.len() * BLOCK_SIZE];
                self.read(data, offset)?;
                let (blocks, _) = data.as_chunks::<BLOCK_SIZE>();
                for alike in blocks.chunk_by(|one, next| is_zero(one) == is_zero(next)) {
                    let bytes = alike.as_flattened();
                    match is_zero(&alike[0]) {
                        true => other.zero(offset, bytes.len() as u64)?,
                        false => other.write(bytes, offset)?,
                    }
                    offset += bytes.len() as u64;
                }
            }
        }
        other.flush()
    }

    /// Only for an empty overlay that is thrown away, since its file does not name the layer.
    pub fn lay_over(&mut self, layer: Self) {
        self.beneath = Some(Box::new(layer));
    }

    /// Adds the extents of `bytes`, which lie in blocks of one span that the overlay holds.
    pub(crate) fn locate(&mut self, bytes: Range<u64>, found: &mut Vec<Extent>) -> io::Result<()> {
        let own =
            if self.beneath.is_some() { self.own(bytes.start / SPAN_BYTES)? } else { !Slots::NONE };
        let is_own = |at: u64| own.contains((at / BLOCK_BYTES % FANOUT) as usize);
        let mut offset = bytes.start;
        while offset < bytes.end {
            let next_block = (offset + 1).next_multiple_of(BLOCK_BYTES);
            let mut edges = (next_block..bytes.end).step_by(BLOCK_SIZE);
            let until = edges.find(|&at| is_own(at) != is_own(offset)).unwrap_or(bytes.end);
            match &mut self.beneath {
                Some(layer) if !is_own(offset) => layer.locate(offset..until, found)?,
                _ => found.push(Extent {
                    file: self.file.clone(),
                    file_offset: data_offset(offset),
                    drive_offset: offset,
                    len: (until - offset) as usize,
                }),
            }
            offset = until;
        }
        Ok(())
    }

    /// Before a part of `block` is written.
    pub(super) fn copy_up(&mut self, block: u64) -> io::Result<()> {
        if self.own(block / FANOUT)?.contains((block % FANOUT) as usize) {
            return Ok(());
        }
        let mut data = [0; BLOCK_SIZE];
        self.read(&mut data, block * BLOCK_BYTES)?;
        self.write(&data, block * BLOCK_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::os::HostFile;
    use crate::overlay::Binding;

    const SIZE: u64 = 3 * SPAN_BYTES;

    fn file() -> SharedStorage {
        Arc::new(HostFile::new(tempfile::tempfile().unwrap()))
    }

    fn empty() -> Overlay {
        let root_hash = Digest::ZERO_BLOCK;
        let name = "a".parse().unwrap();
        let binding = Binding { root_hash, image_size: SIZE, name, version: 1 };
        Overlay::create(file(), binding, SIZE, [1; 16], false).unwrap()
    }

    fn contents(overlay: &mut Overlay) -> Vec<u8> {
        let mut all = vec![0; SIZE as usize];
        for (span, bytes) in (0..).zip(all.chunks_mut(SPAN_BYTES as usize)) {
            let (first, rest) = bytes.split_at_mut(512);
            overlay.read(first, span * SPAN_BYTES).unwrap();
            overlay.read(rest, span * SPAN_BYTES + 512).unwrap();
        }
        all
    }

    #[test]
    fn clones_of_clones_see_their_own_writes_and_change_no_layer() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut overlay = empty();
        let mut model = vec![7; SIZE as usize];
        (0..3)
            .for_each(|at| overlay.write(&model[..SPAN_BYTES as usize], at * SPAN_BYTES).unwrap());
        for generation in 0..4 {
            let frozen = file();
            let at_freeze = model.clone();
            overlay.freeze(frozen.clone(), [generation; 16]).unwrap();
            overlay = empty();
            overlay.lay_over(Overlay::open(frozen.clone()).unwrap());
            for _ in 0..40 {
                let offset = rng.u64(..SIZE / 512) * 512;
                let len = (rng.u64(1..40) * 512).min(SPAN_BYTES - offset % SPAN_BYTES);
                let part = &mut model[offset as usize..][..len as usize];
                if rng.bool() {
                    rng.fill(part);
                    overlay.write(part, offset).unwrap();
                } else {
                    part.fill(0);
                    overlay.zero(offset, len).unwrap();
                }
            }
            assert!(contents(&mut overlay) == model);
            assert!(contents(&mut Overlay::open(frozen).unwrap()) == at_freeze);
        }
    }
}
