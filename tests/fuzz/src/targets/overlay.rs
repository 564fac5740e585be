//! The overlay file, forged outright or damaged after real use.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_disk::overlay::{Binding, Overlay};
use rekindle_disk::verified::VerifiedDisk;
use rekindle_disk::{Buffered, DiskError, ImageFiles, Op, Storage};
use rekindle_format::overlay::layout::{Layout, MAX_DRIVE_SIZE};
use rekindle_format::{Digest, Geometry};

use crate::Parser;
use crate::input::Input;
use crate::stand_ins::{SECTOR, Sparse};

pub(super) const PARSERS: &[Parser] =
    &[Parser { run: forged, seeds: forged_seeds }, Parser { run: damaged, seeds: damaged_seeds }];

const PAYLOAD: usize = 496;
const IMAGE_SIZE: u64 = 5000;

/// An overlay over an image of zeros, which needs no daemon.
struct Drive(VerifiedDisk<Buffered>);

impl Drive {
    fn over(overlay: Overlay) -> Self {
        let geometry = Geometry::new(IMAGE_SIZE).unwrap();
        let root_hash = geometry.zero_digest(geometry.root());
        let files =
            ImageFiles { disk: Arc::new(Sparse::default()), tree: Arc::new(Sparse::default()) };
        Self(VerifiedDisk::new(geometry, root_hash, files, Some(overlay), Duration::ZERO))
    }

    fn run(&mut self, op: Op, data: Vec<u8>) -> Result<Vec<u8>, DiskError> {
        let mut done = Vec::new();
        self.0.submit(Instant::now(), Buffered(op, data), &mut done);
        while let Some(task) = self.0.overlay_io.pop() {
            self.0.overlay_result(Instant::now(), task.run(), &mut done);
        }
        let (request, outcome) = done.pop().expect("nothing here has to wait");
        outcome.map(|()| request.1)
    }

    fn read(&mut self, offset: u64) -> Result<Vec<u8>, DiskError> {
        self.run(Op::Read { offset, len: SECTOR as u64 }, vec![0xee; SECTOR])
    }

    /// Fills sectors with `byte`.
    fn fill(&mut self, offset: u64, len: u64, byte: u8) -> Result<(), DiskError> {
        let op = if byte == 0 { Op::Zero { offset, len } } else { Op::Write { offset, len } };
        self.run(op, vec![byte; len as usize]).map(drop)
    }
}

fn create(size: u64) -> (Arc<Sparse>, Overlay) {
    let (name, root_hash) = ("web".parse().unwrap(), Digest::of(b""));
    let binding = Binding { root_hash, image_size: IMAGE_SIZE, name, version: 3, release: None };
    let file = Arc::new(Sparse::default());
    (file.clone(), Overlay::create(file, binding, size, [9; 16], true).unwrap())
}

/// An overlay from another host: any header, directory and first map sector, with right checksums.
fn forged(data: &[u8]) -> bool {
    let (mut input, file) = (Input(data), Arc::new(Sparse::default()));
    let (size, probe) = (input.u64(), input.u64());
    let header = input.array::<240>();
    let directory = (4096..).step_by(SECTOR).take(248).map(|offset| (offset, &[][..]));
    let layout = if header[16] == 1 { Layout::Unchecked } else { Layout::Checked };
    let map_at = layout.group_offset(0);
    let given = [(0, &header[..]), (4096, input.bytes(8)), (map_at, input.bytes(PAYLOAD))];
    for (offset, payload) in directory.chain(given) {
        let mut sector = [0; SECTOR];
        sector[..payload.len()].copy_from_slice(payload);
        let sum =
            Digest::of_parts(&[&header[24..40], &u64::to_le_bytes(offset), &sector[..PAYLOAD]]);
        sector[PAYLOAD..].copy_from_slice(&sum.0[..SECTOR - PAYLOAD]);
        file.write(&sector, offset).unwrap();
    }
    file.resize(size).unwrap();

    let Ok(overlay) = Overlay::open(file.clone()) else { return false };
    let (binding, size) = (overlay.binding().clone(), overlay.size());
    assert!((binding.image_size.max(1)..=MAX_DRIVE_SIZE).contains(&size) && size % 512 == 0);
    let (mut drive, offset) = (Drive::over(overlay), probe % size / 512 * 512);
    if drive.fill(offset, 512, 5).is_ok() {
        drop(drive);
        let mut overlay = Overlay::open(file).expect("using an overlay keeps it readable");
        overlay.grow(MAX_DRIVE_SIZE).unwrap();
        assert_eq!(overlay.binding(), &binding);
        assert_eq!(Drive::over(overlay).read(offset).unwrap(), [5; SECTOR]);
    }
    true
}

fn forged_seeds() -> Vec<Vec<u8>> {
    let seed = |size: u64| {
        let (file, _) = create(size);
        let numbers = [file.size().unwrap(), size - 1].map(u64::to_le_bytes).concat();
        [&numbers[..], &file.sector(0)[..240], &[1, 0, 0, 0, 0, 0, 0, 0], &[0x55; 32]].concat()
    };
    [IMAGE_SIZE, 1 << 25, MAX_DRIVE_SIZE].map(seed).into()
}

/// Whatever happens to the file, a read gives what was written or an error.
fn damaged(data: &[u8]) -> bool {
    let mut input = Input(data);
    let (file, overlay) = create(MAX_DRIVE_SIZE);
    let (mut drive, mut model) = (Drive::over(overlay), BTreeMap::new());
    for _ in 0..input.u8() % 16 {
        let [byte, sectors, shift, flush] = input.array();
        let (offset, len) =
            (u64::from(input.u16()) << (9 + shift % 17), 512 * (1 + u64::from(sectors % 24)));
        drive.fill(offset, len, byte).unwrap();
        model.extend((offset..offset + len).step_by(SECTOR).map(|at| (at, byte)));
        if flush & 1 == 1 {
            drive.run(Op::Flush, Vec::new()).unwrap();
        }
    }
    drop(drive);
    let sectors = Vec::from_iter(file.written_sectors().into_iter().rev());

    let mut harmed = false;
    for mut step in input.0.chunks(5).take(4).map(Input) {
        let offset = sectors[usize::from(step.u8()) % sectors.len()];
        let (mut sector, [kind, value]) = (file.sector(offset), step.array());
        match kind % 3 {
            0 => sector[usize::from(step.u16()) % SECTOR] ^= value,
            1 => sector.fill(value),
            _ => sector = file.sector(sectors[usize::from(value) % sectors.len()]),
        }
        file.write(&sector, offset).unwrap();
        harmed = true;
    }

    let Ok(overlay) = Overlay::open(file).inspect_err(|error| assert!(harmed, "{error}")) else {
        return false;
    };
    let mut drive = Drive::over(overlay);
    for (&offset, &byte) in &model {
        match drive.read(offset) {
            Ok(found) => assert_eq!(found, [byte; SECTOR], "at {offset}"),
            Err(error) => assert!(harmed, "{error}"),
        }
    }
    true
}

fn damaged_seeds() -> Vec<Vec<u8>> {
    let writes =
        [&[3][..], &[7, 9, 0, 1, 3, 0], &[0, 2, 0, 0, 4, 0], &[8, 20, 15, 0, 9, 1]].concat();
    vec![[&writes[..], &[0, 0, 1, 0, 0]].concat(), writes]
}
