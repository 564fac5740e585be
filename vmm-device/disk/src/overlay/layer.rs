//! Copies of overlays, for snapshots and checkpoints. A layer is an overlay that is never written
//! again, so any number of clones can lay their own over it.

use std::io;

use rekindle_format::overlay::layout::Placement;
use rekindle_format::{
    BLOCK_BYTES, BLOCK_SIZE, Block, BlockSet, Digest, SPAN_BYTES, Slots, is_zero,
};

use super::{Overlay, OverlayError, slots_of};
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
        let blocks = self.blocks()?;
        self.copy_blocks(&blocks, other).and_then(|()| other.flush())
    }

    /// It must hold all of `blocks`.
    pub fn copy_blocks(&mut self, blocks: &BlockSet, other: &mut Self) -> io::Result<()> {
        let mut buffer = Vec::new();
        blocks.runs().try_for_each(|run| {
            buffer.resize((run.end - run.start) as usize, [0; BLOCK_SIZE]);
            self.read(buffer.as_flattened_mut(), run.start * BLOCK_BYTES)?;
            other.put(run.start, &buffer)
        })
    }

    /// Writes blocks of one span. Those of zeros take no space.
    pub fn put(&mut self, mut first: u64, blocks: &[Block]) -> io::Result<()> {
        for alike in blocks.chunk_by(|one, next| is_zero(one) == is_zero(next)) {
            let (span, slots) = slots_of(first * BLOCK_BYTES, size_of_val(alike) as u64);
            match is_zero(&alike[0]) {
                true => self.zero_blocks(span, slots)?,
                false => self.write_blocks(first, alike)?,
            }
            first += alike.len() as u64;
        }
        Ok(())
    }

    /// All that it holds, or the layer beneath it.
    pub fn blocks(&mut self) -> io::Result<BlockSet> {
        self.select(Placement::held)
    }

    /// Those of them that may not be zeros.
    pub fn data_blocks(&mut self) -> io::Result<BlockSet> {
        self.select(|placement| placement.held() & !placement.zeros)
    }

    fn select(&mut self, choose: fn(&Placement) -> Slots) -> io::Result<BlockSet> {
        let beneath = self.beneath.as_mut().map(|layer| layer.select(choose));
        let mut all = beneath.transpose()?.unwrap_or_default();
        let spans = self.size().div_ceil(SPAN_BYTES);
        let per_group = self.header.layout.spans_per_group();
        for first in (0..spans).step_by(per_group as usize) {
            if self.map.missing_sector(first).is_none() {
                for span in first..spans.min(first + per_group) {
                    all.insert(span, choose(&self.placement(span)?));
                }
            }
        }
        // A file from elsewhere may claim blocks past its end.
        let (last, within) = slots_of((spans - 1) * SPAN_BYTES, (self.size() - 1) % SPAN_BYTES + 1);
        all.remove(last, !within);
        Ok(all)
    }

    /// The blocks that were written since the last call. The first one starts that record.
    pub fn take_changed(&mut self) -> BlockSet {
        std::mem::take(self.changed.get_or_insert_default())
    }

    /// Only for an empty overlay that is thrown away, since its file does not name the layer.
    pub fn lay_over(&mut self, layer: Self) {
        self.beneath = Some(Box::new(layer));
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
        let binding = Binding { root_hash, image_size: SIZE, name, version: 1, release: None };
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
                let unit = if rng.bool() { 512 } else { BLOCK_BYTES };
                let offset = rng.u64(..SIZE / unit) * unit;
                let room = if unit == 512 { BLOCK_BYTES } else { SPAN_BYTES };
                let len = (rng.u64(1..8) * unit).min(room - offset % room);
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
