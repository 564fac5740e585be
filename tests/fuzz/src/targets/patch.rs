//! What changes a guest's code: a live patch, the report of the guest's agent, and a plan for shuffling.

use rekindle_kernel::plan::{ABSOLUTE, Header, Piece, Plan};
use rekindle_kernel::{Relocations, Shuffle};
use rekindle_patch::orders::Report;
use rekindle_patch::resident::Resident;
use rekindle_patch::{LoadAddresses, Patch};

use crate::Parser;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: patch, seeds: || vec![[&rekindle_patch::MAGIC[..], b"\x01\0", PATCH].concat()] },
    Parser { run: report, seeds: report_seeds },
    Parser { run: plan, seeds: plan_seeds },
];

const IMAGE: usize = 256;
const PATCH: &[u8] = br#"{"target":"service","build_id":"0102030405060708","code":"e800000000c3",
"data":"00","fixups":[{"part":"code","at":1,"field":"relative32","to":{"own":"data"},"addend":-4}],
"sites":[{"function":"f","symbol":64,"skip":0,"expected":[1,2,3,4,5],"is_one_instruction":true,"entry":0}]}"#;

fn patch(data: &[u8]) -> bool {
    let Ok(patch) = Patch::parse(data) else { return false };
    assert_eq!(Patch::parse(&patch.to_bytes()).as_ref(), Ok(&patch));
    assert!(Resident { id: &[0; 32], patch: &patch }.to_preload().len().is_multiple_of(8));
    let places = LoadAddresses { code: 1 << 20, data: 2 << 20, return_thunk: 0, symbol: &|at| at };
    let Ok(linked) = patch.link(&places) else { return false };
    assert_eq!((linked.code.len(), linked.data.len()), (patch.code.len(), patch.data.len()));
    true
}

fn report(data: &[u8]) -> bool {
    let Some(report) = Report::parse(data) else { return false };
    assert!(!report.error.iter().any(|text| text.contains(char::is_control)));
    assert_eq!(Report::parse(&report.to_bytes()), Some(report));
    true
}

fn report_seeds() -> Vec<Vec<u8>> {
    vec![Report { processes: 3, error: Some("no".into()), ..Report::greeting() }.to_bytes()]
}

/// A kernel's image, and then its plan.
fn plan(data: &[u8]) -> bool {
    let Some((stored, plan)) = data.split_at_checked(IMAGE) else { return false };
    let random = Vec::from_iter(stored.iter().map(|&byte| u32::from(byte) << 24));
    let shuffle = Plan::parse(plan).and_then(|plan| Shuffle::new(plan, IMAGE, &random));
    let (Ok(mut shuffle), mut image, mut next) = (shuffle, [0; IMAGE], 0) else { return false };
    let read = |at: usize, to: &mut [u8]| {
        // A signed kernel is hashed as it is read.
        assert_eq!(std::mem::replace(&mut next, at + to.len()), at);
        to.copy_from_slice(&stored[at..next]);
        Ok::<_, ()>(())
    };
    shuffle.load(&mut image, 0..IMAGE, read).unwrap();
    assert_eq!(next, IMAGE);
    let relocations = [0, 0x8000_0008, 0].map(u32::to_le_bytes).concat();
    shuffle.finish(&mut image, &Relocations::parse(&relocations).unwrap(), 0, 2 << 20).is_ok()
}

fn plan_seeds() -> Vec<Vec<u8>> {
    let header = Header {
        pieces: 2,
        text: 0,
        orc_addresses: 64,
        orc_entries: 80,
        symbol_offsets: 96,
        symbol_names: 112,
        first_symbol: 0,
        all_symbols: 2,
        all_names: 112,
        markers: 128,
        sequence: 136,
        exceptions: 144,
        exception_count: 2,
    };
    let piece = Piece { text_units: 2, orc_entries: 1, symbols: 1, name_bytes: 2 };
    let fixups = [0, 1 | 1 << 16, 4 | 2 << 16, 200, u32::from(ABSOLUTE | 1) << 16, 1 << 16];
    vec![[vec![1; IMAGE], Plan::encode(header, &[piece; 2], &fixups)].concat()]
}
