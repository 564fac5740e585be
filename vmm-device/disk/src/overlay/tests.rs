use std::sync::Arc;

use rekindle_format::overlay::layout::{BLOCKS_PER_GROUP, MAX_DRIVE_SIZE};
use rekindle_format::{BLOCK_SIZE, Digest};

use super::*;
use crate::os::HostFile;

const SIZE: u64 = 64 << 20;
const FAR: u64 = 40 << 20;

fn binding() -> Binding {
    let name = "os".parse().unwrap();
    Binding { root_hash: Digest::of(b"root"), image_size: 1 << 20, name, version: 7 }
}

fn create(size: u64) -> (SharedStorage, Overlay) {
    let file: SharedStorage = Arc::new(HostFile::new(tempfile::tempfile().unwrap()));
    (file.clone(), Overlay::create(file, binding(), size, [9; 16], true).unwrap())
}

fn written() -> SharedStorage {
    let (file, mut overlay) = create(SIZE);
    overlay.write(&[1; BLOCK_SIZE], FAR).unwrap();
    overlay.flush().unwrap();
    file
}

fn far_block(file: &SharedStorage) -> Result<Option<u8>, OverlayError> {
    let mut overlay = Overlay::open(file.clone())?;
    let mut byte = [0];
    overlay.read(&mut byte, FAR)?;
    Ok(overlay.held(FAR / BLOCK_BYTES / FANOUT)?.contains(0).then_some(byte[0]))
}

#[test]
fn it_reopens_with_its_writes_and_grows_but_never_shrinks() {
    let file = written();
    let mut overlay = Overlay::open(file.clone()).unwrap();
    assert_eq!(overlay.binding(), &binding());
    assert!(matches!(overlay.grow(SIZE - 512), Err(OverlayError::Shrink { .. })));
    assert!(matches!(overlay.grow(MAX_DRIVE_SIZE + 1), Err(OverlayError::Size(_))));
    overlay.grow(MAX_DRIVE_SIZE).unwrap();
    assert_eq!(Overlay::open(file.clone()).unwrap().size(), MAX_DRIVE_SIZE);
    assert_eq!(far_block(&file).unwrap(), Some(1));
}

#[test]
fn no_damage_to_its_metadata_uncovers_the_image() {
    let file = written();
    let map_sector =
        layout::data_offset(FAR - FAR % (BLOCKS_PER_GROUP * BLOCK_BYTES)) - BLOCK_BYTES;
    for offset in [0, BLOCK_BYTES, map_sector] {
        let mut sector = [0; layout::SECTOR];
        file.read(&mut sector, offset).unwrap();
        file.zero(offset, sector.len() as u64).unwrap();
        assert!(far_block(&file).is_err(), "zeroed sector at {offset}");
        for at in 0..sector.len() {
            let mut flipped = sector;
            flipped[at] ^= 1;
            file.write(&flipped, offset).unwrap();
            assert!(far_block(&file).is_err(), "byte {at} of the sector at {offset}");
        }
        file.write(&sector, offset).unwrap();
    }
    assert_eq!(far_block(&file).unwrap(), Some(1));
    file.resize(file.size().unwrap() - 1).unwrap();
    assert!(matches!(far_block(&file), Err(OverlayError::CutShort(_))));
}

#[test]
fn a_map_larger_than_its_cache_loses_nothing() {
    let (file, mut overlay) = create(MAX_DRIVE_SIZE);
    let offsets = || (0..2500).map(|n| MAX_DRIVE_SIZE - BLOCK_BYTES - (n << 30));
    offsets().for_each(|offset| overlay.write(&[1; BLOCK_SIZE], offset).unwrap());
    overlay.flush().unwrap();
    let mut overlay = Overlay::open(file).unwrap();
    for offset in offsets() {
        assert_eq!(overlay.held(offset / BLOCK_BYTES / FANOUT).unwrap(), Slots::one(127));
    }
}

#[test]
fn a_file_that_is_cut_while_in_use_never_reads_as_zeros() {
    let file = written();
    let mut overlay = Overlay::open(file.clone()).unwrap();
    let cut_at = layout::data_offset(FAR);
    file.resize(cut_at).unwrap();
    let outcomes = [
        overlay.write(&[2; BLOCK_SIZE], SIZE - BLOCK_BYTES),
        overlay.read(&mut [0; 512], FAR),
        overlay.flush(),
    ];
    for outcome in outcomes {
        assert_eq!(outcome.unwrap_err().to_string(), "the overlay has been cut short");
    }
    for length in [cut_at, 100, 3, 0] {
        file.resize(length).unwrap();
        assert!(matches!(far_block(&file), Err(OverlayError::CutShort(at)) if at == length));
    }
}

#[test]
fn a_write_during_a_flush_is_left_for_the_next() {
    let (file, mut overlay) = create(SIZE);
    let stored = || Overlay::open(file.clone()).unwrap().held(0).unwrap();
    overlay.write(&[1; BLOCK_SIZE], 0).unwrap();
    let flush = overlay.begin_flush().unwrap();
    overlay.write(&[2; BLOCK_SIZE], BLOCK_BYTES).unwrap();
    flush.run().unwrap();
    overlay.end_flush();
    assert_eq!(stored(), Slots::one(0));
    overlay.flush().unwrap();
    assert_eq!(stored(), Slots::range(0..2));
}
