use std::sync::Arc;

use rekindle_format::overlay::layout::MAX_DRIVE_SIZE;
use rekindle_format::{BLOCK_SIZE, Digest};

use super::*;
use crate::os::HostFile;

const SIZE: u64 = 64 << 20;
const FAR: u64 = 40 << 20;

fn binding() -> Binding {
    let name = "os".parse().unwrap();
    Binding { root_hash: Digest::of(b"root"), image_size: 1 << 20, name, version: 7, release: None }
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
    let byte = first_byte(&mut overlay, FAR)?;
    Ok(overlay.held(FAR / BLOCK_BYTES / FANOUT)?.contains(0).then_some(byte))
}

fn first_byte(overlay: &mut Overlay, offset: u64) -> io::Result<u8> {
    let mut byte = [0];
    overlay.read(&mut byte, offset).map(|()| byte[0])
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
        Layout::Checked.group_offset(FAR / SPAN_BYTES / Layout::Checked.spans_per_group());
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
    let offsets = || (0..4500).map(|n| MAX_DRIVE_SIZE - BLOCK_BYTES - (n << 29));
    offsets().for_each(|offset| overlay.write(&[1; BLOCK_SIZE], offset).unwrap());
    overlay.flush().unwrap();
    let mut overlay = Overlay::open(file).unwrap();
    for offset in offsets() {
        assert_eq!(overlay.held(offset / BLOCK_BYTES / FANOUT).unwrap(), Slots::one(127));
        assert_eq!(first_byte(&mut overlay, offset).unwrap(), 1);
    }
}

#[test]
fn a_file_that_is_cut_while_in_use_never_reads_as_zeros() {
    let file = written();
    let mut overlay = Overlay::open(file.clone()).unwrap();
    let cut_at = Layout::Checked.block_offset(FAR / BLOCK_BYTES, 0);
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

#[test]
fn damage_to_a_block_or_its_digest_fails_that_block_alone_until_it_is_written() {
    let data = |block| Layout::Checked.block_offset(block, 0);
    let flip = |file: &SharedStorage, at| {
        let mut byte = [0];
        file.read(&mut byte, at).unwrap();
        file.write(&[byte[0] ^ 0x10], at).unwrap();
    };
    let harms: [&dyn Fn(&SharedStorage); 4] = [
        &|file| flip(file, data(2) - 1),
        &|file| flip(file, Layout::Checked.digests_offset(0, 0) + 4),
        &|file| file.zero(data(1), BLOCK_BYTES).unwrap(),
        &|file| file.write(&[1; BLOCK_SIZE], data(1)).unwrap(),
    ];
    for harm in harms {
        let (file, mut overlay) = create(SIZE);
        overlay.put(0, &[1, 2, 3].map(|byte| [byte; BLOCK_SIZE])).unwrap();
        overlay.flush().unwrap();
        harm(&file);
        let mut overlay = Overlay::open(file).unwrap();
        let why = first_byte(&mut overlay, BLOCK_BYTES).unwrap_err().to_string();
        assert_eq!(why, "block 1 is damaged in the overlay");
        assert!(overlay.write(&[7; 512], BLOCK_BYTES).is_err(), "a part does not launder the rest");
        overlay.write(&[7; BLOCK_SIZE], BLOCK_BYTES).unwrap();
        let found = [0, 1, 2].map(|block| first_byte(&mut overlay, block * BLOCK_BYTES).unwrap());
        assert_eq!(found, [1, 7, 3]);
    }
}

#[test]
fn a_flushed_block_stays_whole_and_checked_while_it_is_overwritten() {
    let file = written();
    let mut overlay = Overlay::open(file.clone()).unwrap();
    overlay.write(&[2; BLOCK_SIZE], FAR).unwrap();
    assert_eq!(far_block(&file).unwrap(), Some(1));
    let flush = overlay.begin_flush().unwrap();
    assert!(overlay.must_wait(FAR..FAR + 512) && !overlay.must_wait(0..512));
    flush.run().unwrap();
    overlay.write(&[3; BLOCK_SIZE], FAR).unwrap();
    assert_eq!(far_block(&file).unwrap(), Some(2));
    assert_eq!(first_byte(&mut overlay, FAR).unwrap(), 3);
}

#[test]
fn overwrites_and_discards_give_their_old_space_back() {
    let file = Arc::new(HostFile::new(tempfile::tempfile().unwrap()));
    let mut overlay = Overlay::create(file.clone(), binding(), SIZE, [9; 16], true).unwrap();
    let spans = || (0..32).map(|span| span * SPAN_BYTES);
    for byte in 1..=3 {
        spans().for_each(|at| overlay.write(&vec![byte; SPAN_BYTES as usize], at).unwrap());
        overlay.store_map().unwrap();
        assert!(file.allocated().unwrap() < 33 * SPAN_BYTES, "after round {byte}");
    }
    spans().for_each(|at| overlay.zero(at, SPAN_BYTES).unwrap());
    assert!(overlay.wants_flush());
    overlay.store_map().unwrap();
    assert!(file.allocated().unwrap() < SPAN_BYTES);
}

#[test]
fn an_overlay_of_version_1_takes_writes_in_its_own_layout() {
    let file: SharedStorage = Arc::new(HostFile::new(tempfile::tempfile().unwrap()));
    let header = Header { layout: Layout::Unchecked, binding: binding(), size: SIZE, id: [9; 16] };
    file.resize(header.file_size()).unwrap();
    Map::create(&*file, header.layout, header.id).unwrap();
    file.write(&header.encode(), 0).unwrap();
    for byte in [1, 2, 0] {
        let mut overlay = Overlay::open(file.clone()).unwrap();
        overlay.put(FAR / BLOCK_BYTES, &[[byte; BLOCK_SIZE]]).unwrap();
        overlay.flush().unwrap();
        let mut stored = [9];
        // The third group's map comes before it, as do two groups of 3,968 blocks and theirs.
        file.read(&mut stored, (64 << 10) + FAR + 3 * BLOCK_BYTES).unwrap();
        assert_eq!((stored, far_block(&file).unwrap()), ([byte], Some(byte)));
    }
}
